"""Checks that a node has the head's build and weights, and gives it what crashladder has made for a server.

Every path is the same on each node. Most checks make one call on both, and compare its results.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.base.errors import UntestableError
from harness.base.files import cache_root
from harness.models import hub, mirror
from harness.models.downloads import hub_sources
from harness.models.sources import Source, needed_files, sources
from harness.runtime.cluster.roster import Node
from harness.runtime.process import ProcessRuntime
from harness.scenario.schema import Server
from harness.standalone.supervisor import containers, files
from harness.standalone.supervisor.errors import output_of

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


class _Model(NamedTuple):
    """The files of one model that vLLM reads."""

    source: Source
    on_head: Path  # its folder
    on_others: Path
    names: list[str]


def require_same_python(head: Node, node: Node, server: Server, runtime: ProcessRuntime) -> None:
    """Raise UntestableError unless a node has the server's program at the same path as the head, and the same vLLM.

    The server's Python on each of them prints a hash of vLLM's files and PyTorch's version, and the two are compared.
    """
    program, server = runtime.program(server), runtime.on_host(server)
    if node.host.call(files.missing, [program]):
        raise UntestableError(f"{node.host.name} has no {program}", cure="install the same vLLM at the same path there")
    try:
        words = runtime.wrapped(server, [runtime.interpreter(server), "-c", _DESCRIBE_BUILD], server.env)
    except UntestableError:  # the program is a wrapper whose Python is not known, so compare its own file
        ours, theirs = (each.host.call(files.fingerprints, "/", [program])[0] for each in (head, node))
    else:
        # Both run in / with the same PYTHONPATH, so that neither a working folder nor a shell decides which vLLM loads.
        command = ["env", "--chdir=/", f"PYTHONPATH={(os.environ | server.env).get('PYTHONPATH', '')}", *words]
        ours, theirs = (_last_line_of(command, each) for each in (head, node))
    if ours != theirs:
        raise UntestableError(f"{node.host.name} has another build: there {theirs}, and here {ours}")


def _last_line_of(command: list[str], node: Node) -> str:
    """Run a command on a node, and return the last line of its output. A launcher may print something first."""
    return node.host.call(output_of, command, seconds=None).strip().rpartition("\n")[2]


def same_image(head: Node, node: Node, image: str) -> tuple[str, str]:
    """Return the id that an image has on a node, and the user that it runs as. The node pulls it if it lacks it.

    Raises UntestableError unless it has the same layers there as on the head.
    """
    how_to_copy = f"copy it with `docker save {image} | ssh {node.host.name} docker load`"
    try:
        on_head = head.host.call(containers.describe_image, [image], seconds=None)
        # Also try its digest: no registry knows an id, and two kinds of image store give one image different ids.
        digests = on_head.get("RepoDigests") or []
        on_node = node.host.call(containers.describe_image, [image, *digests[:1]], seconds=None)
    except UntestableError as error:
        raise UntestableError(f"cannot get {image} {error}", cure=how_to_copy) from None
    if on_head["RootFS"]["Layers"] != on_node["RootFS"]["Layers"]:
        raise UntestableError(f"{image} is another image on {node.host.name} than here", cure=how_to_copy)
    return on_node["Id"], on_node["Config"].get("User") or ""


def require_weights(head: Node, node: Node, server: Server, cache: Path | None) -> None:
    """Raise UntestableError unless a node has the same model files as the head, going by a fingerprint of each.

    `cache` is the host's folder for models from the Hugging Face Hub.
    """
    for source, folder_on_head, folder_on_node, names in (*_local_models(server), *_hub_models(server, cache)):
        here = head.host.call(files.fingerprints, str(folder_on_head), names)
        there = node.host.call(files.fingerprints, str(folder_on_node), names)
        for name, wanted, found in zip(names, here, there, strict=True):
            if found != wanted:
                has = "lacks" if found is None else "has another"
                problem = f"{node.host.name} {has} {folder_on_node / name} of {source.name}"
                raise UntestableError(problem, cure=_how_to_get(source, cache))


def _how_to_get(source: Source, cache: Path | None) -> str:
    """Say how a model gets onto another node."""
    if source.repo:
        return f"run `hf download {source.repo} --revision {source.revision or 'main'} --cache-dir {cache}` there"
    return "copy it there, to the same path"


def _local_models(server: Server) -> Iterator[_Model]:
    """Yield each model that the server loads from a path of this host, with the files of it that vLLM reads.

    Other nodes must have it at the same path.
    """
    for source in (each for each in sources(server) if each.name.startswith("/")):
        path = server.container.host_path(source.name) or Path(source.name)
        if path.exists():
            folder, names = (path, _files_in(path)) if path.is_dir() else (path.parent, [path.name])
            yield _Model(source, on_head=folder, on_others=folder, names=needed_files(server, source, names))


def _hub_models(server: Server, cache: Path | None) -> Iterator[_Model]:
    """Yield each model that the server loads from the Hugging Face `cache`, with the files of it that vLLM reads.

    If this machine cannot write to the cache, its copy is in crashladder's mirror. Other nodes need theirs in the
    cache.
    """
    if cache is None:
        return
    for source in hub_sources(server):
        assert source.repo
        head_cache, repo_folder = mirror.writable_cache(cache, source.repo), mirror.repo_folder(source.repo)
        if snapshot := hub.cached_snapshot(server, source.repo, source.revision, head_cache):
            names = [f"snapshots/{snapshot.name}/{name}" for name in needed_files(server, source, _files_in(snapshot))]
            branch = f"refs/{source.revision or 'main'}"  # an offline node finds the snapshot through this file
            if (head_cache / repo_folder / branch).exists():
                names.append(branch)
            yield _Model(source, on_head=head_cache / repo_folder, on_others=cache / repo_folder, names=names)


def _files_in(folder: Path) -> list[str]:
    """Return the relative path of each file below a folder, without hidden files and those in hidden folders."""
    names = (str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if "/." not in f"/{name}")


def is_made(path: Path) -> bool:
    """Return True for a patched vLLM or a changed model. Each is a few small files among links."""
    return any(path.is_relative_to(cache_root() / kind) for kind in ("patched", "models"))


def supply(node: Node, paths: Sequence[str], caches: Sequence[Path]) -> None:
    """Make sure that a node has all these `paths`, and create the folders `caches` there if it lacks them.

    A missing path that crashladder made, such as a patched vLLM, is copied over. Any other raises UntestableError.
    """
    if caches:
        node.host.call(files.make_folders, list(map(str, caches)))  # or Docker would make them, as root
    for path in node.host.call(files.missing, list(paths)) if paths else ():
        if not is_made(Path(path)):
            raise UntestableError(f"{node.host.name} has no {path}", cure="copy it there, to the same path")
        node.host.call(files.unpack, path, files.pack(Path(path)))
