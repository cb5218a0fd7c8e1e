"""A patched vLLM that leaves the original untouched: a tree of links to it, in which only the patched files are real.

The links point to vLLM's path as the server sees it. If that is inside an image, they are broken on the host.
"""

import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from harness.base.errors import UntestableError
from harness.base.files import made_once
from harness.runtime.protocol import Runtime
from harness.scenario.schema import Server

_PACKAGE = "vllm"
_COMPILED = ("csrc/", "cmake/", "rust/", "CMakeLists.txt")
# Run by the server's Python, on the paths that the patch touches. It does not import vLLM.
_INSPECT_SCRIPT = """
import importlib.util, json, os, pathlib, sys
spec = importlib.util.find_spec("vllm") or sys.exit("it has no vllm")
root, paths = pathlib.Path(spec.submodule_search_locations[0]).parent, list(map(pathlib.Path, sys.argv[1:]))
folders = {str(folder): os.listdir(root / folder) for p in paths for folder in p.parents if (root / folder).is_dir()}
folders["."] = [name for name in folders.get(".", []) if name.startswith("vllm") and name.endswith(".libs")]
files = {str(path): (root / path).read_bytes().decode("latin-1") for path in paths if (root / path).is_file()}
print(json.dumps({"root": str(root), "folders": folders, "files": files, "path": os.environ.get("PYTHONPATH")}))
"""


def patched(server: Server, runtime: Runtime) -> tuple[Path, str]:
    """Make a patched vLLM for a server. Return the folder that holds it, and a PYTHONPATH that puts it first.

    The original is not changed: the folder has patched copies of the files that the patches touch, and links to all the
    others. Raises UntestableError if a patch cannot be read or applied.
    """
    diffs = [_read_diff(file) for file in server.patch]
    touched = sorted(
        {path for file, diff in zip(server.patch, diffs, strict=True) for path in _touched_paths(file, diff)}
    )
    original = look(server, runtime, touched)

    def build(folder: Path) -> None:
        """Copy the touched files into `folder`, patch them, and link to everything else in the original vLLM."""
        for name, content in original["files"].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode("latin-1"))  # `look` gives each byte as one character
        for file, diff in zip(server.patch, diffs, strict=True):
            _git_apply(file, diff, folder, f"--include={_PACKAGE}/*")
        for subfolder, names in original["folders"].items():
            (folder / subfolder).mkdir(parents=True, exist_ok=True)
            for path in (PurePosixPath(subfolder, name) for name in names if name != "__pycache__"):
                if str(path) not in (*touched, *original["folders"]):
                    (folder / path).symlink_to(PurePosixPath(original["root"], path))

    folder = made_once("patched", [original, [hashlib.sha256(diff).hexdigest() for diff in diffs]], build)
    original_pythonpath = original["path"]
    return folder, os.pathsep.join(filter(None, [str(folder), original_pythonpath]))


def texts(server: Server) -> dict[str, str]:
    """Return the text of each of a server's patches that can still be read."""
    found = {}
    for file in server.patch:
        with suppress(UntestableError):
            found[file] = _read_diff(file).decode(errors="replace")
    return found


def look(server: Server, runtime: Runtime, paths: Sequence[str] = ()) -> dict[str, Any]:
    """Ask the server's Python where its vLLM is, and what it has at `paths`.

    The result has `root`, the folder that holds the package; `files`, the content of each path; `folders`, the names in
    each folder above those; and `path`, the server's PYTHONPATH.
    """
    try:
        found: dict[str, Any] = json.loads(runtime.python(server, ["-c", _INSPECT_SCRIPT, *paths]).splitlines()[-1])
    except (UntestableError, ValueError, IndexError) as error:
        raise UntestableError(f"cannot find the vLLM to patch with the server's Python: {error}") from None
    return found


def _read_diff(file: str) -> bytes:
    """Read a patch file, with its line ends changed to LF."""
    try:
        diff = Path(file).read_bytes()
    except OSError as error:
        raise UntestableError(f"the patch {file} cannot be read: {error.strerror}") from None
    # A browser or a Windows editor may add a byte-order mark and CRLF. vLLM's own files end their lines with LF.
    return diff.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"


def _touched_paths(file: str, diff: bytes) -> list[str]:
    """Return the paths under vllm/ that a patch changes. Its tests and docs are left out.

    Raises UntestableError if there are none, or if the patch changes compiled code.
    """
    with tempfile.TemporaryDirectory() as empty_folder:
        # The reversed patch lists the old name of a file that is renamed.
        listed = "".join(
            _git_apply(file, diff, Path(empty_folder), "--numstat", "-z", *direction)
            for direction in ([], ["--reverse"])
        )
    paths = [entry.rpartition("\t")[2] for entry in listed.split("\0") if entry]
    if compiled := [path for path in paths if path.startswith(_COMPILED)]:
        raise UntestableError(
            f"the patch {file} changes {compiled[0]}, which needs a build", cure="use a built image or venv"
        )
    in_package = [path for path in paths if path.startswith(f"{_PACKAGE}/") and ".." not in path.split("/")]
    if not in_package:
        raise UntestableError(
            f"the patch {file} changes nothing under vllm/", cure="make it with `git diff` in vLLM's root"
        )
    return in_package


def _git_apply(file: str, diff: bytes, folder: Path, *options: str) -> str:
    """Run `git apply` on a diff in `folder`, and return its output. `file` names the patch in errors."""
    # Inside some other repository, git would skip every path and report no error.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.resolve().parent)
    command = ["git", "apply", *options]
    try:
        done = subprocess.run(command, input=diff, cwd=folder, env=env, capture_output=True, check=False)
    except OSError:
        raise UntestableError("applying a patch needs git, which is not installed") from None
    if done.returncode:
        errors = [line.removeprefix("error: ") for line in done.stderr.decode(errors="replace").splitlines()]
        raise UntestableError(f"the patch {file} does not apply: {'; '.join(errors[:3])}")
    return os.fsdecode(done.stdout)
