"""A stand-in for vLLM's project: a real git repository around the stand-in server, and an index of its wheels.

The index has the layout that vLLM's `generate-nightly-index.py` writes. A wheel's `kernels` come from csrc/, so a
commit that changes that folder needs a wheel of its own.
"""

import json
import os
import platform
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

from tests.support import STANDIN

SERVE = f"""\
import os, runpy, sys
from vllm._version import version
def main():
    os.environ.update(STANDIN_VERSION=version, STANDIN_IMPORTS="1")
    runpy.run_path({STANDIN[-1]!r}, run_name="__main__")
"""
INIT = """\
import pathlib
from vllm.model import PYTHON
KERNELS = int(pathlib.Path(__file__).with_name("kernels.so").read_text())
NUMBER = max(PYTHON, KERNELS)
"""
WHEELS = {"runtime": "process"}  # a release or `nightly` would otherwise be an image
SERVER = {"command": ["vllm", "serve"]}


class Project:
    """Commit N has the subject `Change N (#1000+N)`, and expressions of the stand-in see N as `vllm.NUMBER`."""

    def __init__(self, folder, count, *, is_compiled=lambda number: True, missing=(), tags=(), requires=""):
        self.requires = requires and f"Requires-Dist: {requires}\n"
        self.repository, self.index = Path(folder, "vllm").absolute(), Path(folder, "wheels").absolute()
        self.index.mkdir(parents=True)
        subprocess.run(["git", "init", "-q", "-b", "main", self.repository], check=True)
        trees, tree = [], {"vllm/__init__.py": INIT, "vllm/cli.py": SERVE, "vllm/model.py": "PYTHON = 0", "csrc/k": "0"}
        for number in range(count):
            change = {"csrc/k": str(number)} if is_compiled(number) else {"vllm/model.py": f"PYTHON = {number}"}
            trees.append(tree := tree | change)
        self.trees = trees
        self.git("fast-import", "--quiet", input="".join(map(self._commit, range(count))))
        self.commits = self.git("rev-list", "--reverse", "main").split()
        for number in sorted(set(range(count)) - set(missing)):
            self.publish(number)
        for release, number in dict(tags).items():
            self.git("tag", f"v{release}", self.commits[number])
            self._wheel(number, release, self.index / "simple" / "vllm")

    def git(self, *words, input=None):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        command = ["git", "-C", self.repository, *who, *words]
        return subprocess.run(command, input=input, capture_output=True, text=True, check=True).stdout.strip()

    def _commit(self, number):
        def data(text):
            return f"data {len(text)}\n{text}\n"

        files = "".join(f"M 644 inline {path}\n{data(text)}" for path, text in self.trees[number].items())
        head = f"commit refs/heads/main\ncommitter t <t@example.invalid> {1_700_000_000 + number} +0000\n"
        return head + data(f"Change {number} (#{1000 + number})") + files

    def publish(self, number, name=None, more=()):
        """Put a commit's wheel in the index, and list it under that commit or under `name`."""
        commit = self.commits[number]
        file = self._wheel(number, f"0.33.1.dev{number}+g{commit[:9]}", self.index / commit, more)
        listing = self.index / (name or commit) / "vllm"
        listing.mkdir(parents=True, exist_ok=True)
        own = {"filename": file.name, "path": quote(os.path.relpath(file, listing))}
        other = {"filename": "other.whl", "path": "../other.whl", "platform_tag": "manylinux_2_28_s390x"}
        wheels = [other, own | {"platform_tag": f"linux_{platform.machine()}"}]
        (listing / "metadata.json").write_text(json.dumps([{"package_name": "vllm"} | each for each in wheels]))

    def _wheel(self, number, version, folder, more=()):
        folder.mkdir(parents=True, exist_ok=True)
        tree, info, tag = self.trees[number], f"vllm-{version}.dist-info", f"py3-none-linux_{platform.machine()}"
        files = {path: text for path, text in tree.items() if path.startswith("vllm/")} | {
            "vllm/kernels.so": tree["csrc/k"],
            "vllm/_version.py": f"version = {version!r}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n{self.requires}",
            f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
            f"{info}/entry_points.txt": "[console_scripts]\nvllm = vllm.cli:main\n",
            f"{info}/RECORD": "",
        }
        return _write_wheel(folder / f"vllm-{version}-{tag}.whl", files | dict(more))

    def publish_dependency(self, version, name="dep"):
        """Put a release of the package `dep` in the index. Expressions see it as `__import__('dep').VERSION`."""
        (folder := self.index / "simple" / name).mkdir(parents=True, exist_ok=True)
        info = f"{name}-{version}.dist-info"
        files = {
            f"{name}.py": f"VERSION = {version}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        _write_wheel(folder / f"{name}-{version}-py3-none-any.whl", files)

    def use(self, monkeypatch, **keys):
        """Write a site file that names this project for everything, so that nothing else is asked."""
        own = {"checkout": str(self.repository), "repository": self.repository.as_uri(), "wheels": str(self.index)}
        own |= {"packages": (self.index / "simple").as_uri()}
        Path("site.yaml").write_text(json.dumps({"vllm": own | keys}))
        monkeypatch.setenv("CRASHLADDER_SITE", str(Path("site.yaml").absolute()))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return self

    def between(self, first, last):
        return {"vllm": f"{self.commits[first]}..{self.commits[last]}"}

    @contextmanager
    def served(self):
        """Serve the index on loopback. Yield its URL, and the list of the wheels that are downloaded."""
        downloads = []

        class Handler(SimpleHTTPRequestHandler):
            def log_request(self, code="-", size="-"):
                if self.path.endswith(".whl") and self.path not in downloads:
                    downloads.append(self.path)

            def log_error(self, *arguments):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=self.index)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}", downloads
            finally:
                server.shutdown()


def _write_wheel(file, files):
    with zipfile.ZipFile(file, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    links = (f'<a href="{quote(each.name)}">{each.name}</a>' for each in file.parent.glob("*.whl"))
    file.with_name("index.html").write_text("".join(links))
    return file


def installed():
    """Return the environments in the cache that came from a wheel, and those that were laid over one."""
    marks = list(Path(os.environ["CRASHLADDER_CACHE"]).glob("builds/*/.complete-*"))
    return [[mark.parent for mark in marks if bool(mark.read_text()) == laid] for laid in (False, True)]
