"""A digest of the files that a server runs from, which shows whether vLLM was changed in place."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.base.errors import UntestableError
from harness.runtime.process import search_path
from harness.runtime.protocol import Runtime
from harness.scenario.schema import Server

# Finds vLLM and the other installed packages without importing them.
_LOCATE = """
import glob, importlib.util, json, os, sys
spec = importlib.util.find_spec("vllm")
packages = [os.path.basename(each) for path in sys.path for each in glob.glob(os.path.join(path, "*.dist-info"))]
print(json.dumps([list(spec.submodule_search_locations or ()) if spec else [], sorted(packages)]))
"""
_LARGEST_READ = 2**20  # a larger file is compiled code, which goes by its size and its time


def digest(server: Server, runtime: Runtime) -> str:
    """Return a hash of the vLLM files that a server takes from this host, which shows if they were edited in place.

    For a process, the versions of the other installed packages count too. For an image, only the Python code that
    volumes mount into it counts, since the image has a digest of its own.
    """
    packages: list[str] = []
    if runtime.takes_image:
        roots = list(_mounted_over_the_image(server))
    else:
        roots = list(_named_by(server))
        with suppress(UntestableError, ValueError, IndexError):  # a wrapper script hides which Python to ask
            folders, packages = json.loads(runtime.python(server, ["-c", _LOCATE]).splitlines()[-1])
            roots += map(Path, folders)
    hasher = hashlib.sha256(" ".join(packages).encode())
    for root in dict.fromkeys(roots):
        for file in _files_under(root):
            with suppress(OSError):
                status = file.stat()
                # A large file is not read. Its size and its time stand in for its content.
                is_small = status.st_size <= _LARGEST_READ
                content = file.read_bytes() if is_small else f"{status.st_size} {status.st_mtime_ns}".encode()
                hasher.update(os.fsencode(file.relative_to(root)) + content)
    return hasher.hexdigest()[:16]


def _mounted_over_the_image(server: Server) -> Iterator[Path]:
    """Yield each Python file and each vLLM package that a volume brings into a container."""
    for source in (Path(volume.source) for volume in server.container.volumes if volume.is_path):
        package = source if source.name == "vllm" else source / "vllm"
        if source.suffix == ".py":
            yield source
        elif os.path.exists(package / "__init__.py"):  # noqa: PTH110 (no error on a folder that cannot be read)
            yield package


def _named_by(server: Server) -> Iterator[Path]:
    """Yield the files that a server's command names, and any vLLM on its PYTHONPATH."""
    for word in server.command:
        if found := shutil.which(word, mode=os.F_OK, path=search_path(server)):  # F_OK: executable or not
            yield Path(found)
    for folder in (os.environ | server.env).get("PYTHONPATH", "").split(os.pathsep):
        if folder:
            yield Path(folder, "vllm")


def _files_under(root: Path) -> list[Path]:
    """Return `root` if it is a file, or else the files below it, sorted, without hidden ones and `__pycache__`."""
    found = [root]
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__" and not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(filter(os.path.isfile, found))
