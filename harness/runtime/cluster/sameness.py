"""Checks that a node has the head's build and weights, and gives it what crashladder has made for a server.

Every path is the same on each node. Most checks run one command on both, and compare what it prints.
"""

import base64
import io
import json
import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.base.errors import UntestableError
from harness.base.files import cache_root
from harness.models import hub, mirror
from harness.models.downloads import hub_sources
from harness.models.sources import Source, needed_files, sources
from harness.runtime.cluster.roster import Node
from harness.runtime.process import ProcessRuntime
from harness.scenario.schema import Server

# Run by the server's Python. It does not import vLLM. A version would not do, since a checkout keeps its version.
_DESCRIBE_BUILD = """
import hashlib, importlib.metadata, importlib.util, pathlib
digest, spec = hashlib.sha256(), importlib.util.find_spec("vllm")
root = pathlib.Path(spec.submodule_search_locations[0]) if spec else None
for file in sorted(root.rglob("*")) if root else ():
    if file.suffix in (".py", ".so"):
        digest.update(file.read_bytes() if file.suffix == ".py" else b"%d" % file.stat().st_size)
torch = next((each.version for each in importlib.metadata.distributions(name="torch")), "no")
print(f"vLLM's files hash to {digest.hexdigest()[:12]}, with {torch} torch")
"""


def require_same_python(head: Node, node: Node, server: Server, runtime: ProcessRuntime) -> None:
    """Raise UntestableError unless a node has the head's program, and the same vLLM behind it."""
    program, server = runtime.program(server), runtime.on_host(server)
    if node.shell.run("missing", program).strip():
        raise UntestableError(f"{node.shell.name} has no {program}; install the same vLLM at the same path there")
    try:
        words = runtime.wrapped(server, [runtime.interpreter(server), "-c", _DESCRIBE_BUILD], server.env)
    except UntestableError:  # a wrapper hides the Python, so only the wrapper can be compared
        command = ["describe_files", "/", program]
    else:
        command = ["env", "--chdir=/", f"PYTHONPATH={(os.environ | server.env).get('PYTHONPATH', '')}", *words]
    ours, theirs = (each.shell.run(*command, seconds=None).strip().rpartition("\n")[2] for each in (head, node))
    if ours != theirs:
        raise UntestableError(f"{node.shell.name} has another build: there {theirs}, and here {ours}")


def same_image(head: Node, node: Node, image: str) -> tuple[str, str]:
    """Return the id and the user of an image on a node. Raise UntestableError unless it has the head's layers."""
    copy = f"copy it with `docker save {image} | ssh {node.shell.name} docker load`"
    try:
        ours = _inspected(head, image)
        # An image's id means nothing to a registry, and two kinds of image store give one image different ids.
        theirs = _inspected(node, image, *(ours.get("RepoDigests") or ())[:1])
    except UntestableError as error:
        raise UntestableError(f"cannot get {image} {error}; {copy}") from None
    if ours["RootFS"]["Layers"] != theirs["RootFS"]["Layers"]:
        raise UntestableError(f"{image} is another image on {node.shell.name} than here; {copy}")
    return theirs["Id"], theirs["Config"].get("User") or ""


def _inspected(node: Node, *names: str) -> dict[str, Any]:
    """Return what a node's Docker says of an image. Raises UntestableError if it cannot get it."""
    printed = node.shell.run("describe_image", *names, seconds=None)
    try:
        return dict(json.loads(printed)[0])
    except (ValueError, LookupError):
        raise UntestableError(f"on {node.shell.name}: its docker did not describe the image") from None


def require_weights(head: Node, node: Node, server: Server, cache: Path | None) -> None:
    """Raise UntestableError unless a node has each file that the server loads. `cache` is the Hub's, on the host."""
    for source, ours, theirs, names in _loaded(server, cache):
        here, there = (
            each.shell.run("describe_files", str(folder), *names).splitlines()
            for each, folder in ((head, ours), (node, theirs))
        )
        if wrong := [(name, b) for name, a, b in zip(names, here, there, strict=True) if a != b]:
            name, state = wrong[0]
            fetch = f"hf download {source.repo} --revision {source.revision or 'main'} --cache-dir {cache}"
            cure = f"run `{fetch}` there" if source.repo else "copy it there, to the same path"
            has = "lacks" if state == "missing" else "has another"
            raise UntestableError(f"{node.shell.name} {has} {theirs / name} of {source.name}; {cure}")


def _loaded(server: Server, cache: Path | None) -> Iterator[tuple[Source, Path, Path, list[str]]]:
    """Yield each source that this host has, its folder here and on other nodes, and the files that vLLM reads."""
    for source in (each for each in sources(server) if each.name.startswith("/")):
        path = server.container.host_path(source.name) or Path(source.name)
        if path.exists():
            folder, names = (path, _files_in(path)) if path.is_dir() else (path.parent, [path.name])
            yield source, folder, folder, needed_files(server, source, names)
    if cache is None:
        return
    for source in hub_sources(server):
        assert source.repo
        ours, repo = mirror.writable_cache(cache, source.repo), mirror.repo_folder(source.repo)
        if snapshot := hub.cached_snapshot(server, source.repo, source.revision, ours):
            names = [f"snapshots/{snapshot.name}/{name}" for name in needed_files(server, source, _files_in(snapshot))]
            branch = f"refs/{source.revision or 'main'}"  # a node that is offline goes by this
            yield source, ours / repo, cache / repo, [*names, *[branch] * (ours / repo / branch).exists()]


def _files_in(folder: Path) -> list[str]:
    names = (str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if "/." not in f"/{name}")


def is_made(path: Path) -> bool:
    """Return True for a patched vLLM or a changed model. Each is a few small files among links."""
    return any(path.is_relative_to(cache_root() / kind) for kind in ("patched", "models"))


def supply(node: Node, paths: Sequence[str], caches: Sequence[Path]) -> None:
    """Give a node those of the paths that crashladder made, and empty `caches`. Raise UntestableError on another."""
    if caches:
        node.shell.run("mkdir", "-p", "--", *map(str, caches))  # or Docker would make them, as root
    for path in map(Path, node.shell.run("missing", *paths).splitlines() if paths else ()):
        if not is_made(path):
            raise UntestableError(f"{node.shell.name} has no {path}; copy it there, to the same path")
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
            tar.add(path, ".")
        node.shell.run("unpack", str(path), base64.b64encode(archive.getvalue()).decode())
