"""Compile caches, kept between boots but apart for each server configuration.

vLLM leaves k out of its cache key, so a shared cache can run k 9 on the graph that was compiled for k 7,
and fake a boundary.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath

from harness.paths import cache_root
from harness.redact import is_secret
from harness.scenario.launch import flags
from harness.scenario.schema import Server

_MODEL_CLASSES = "vllm/modelinfos"
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}


def cache_folder(server: Server, build: str) -> Path:
    """`build` names the vLLM that runs: an image's id, or a program's path."""
    env = sorted((name, value) for name, value in server.env.items() if not is_secret(name, value))
    return cache_root() / "compile" / _digest(build) / _digest([server.command, server.model, flags(server), env])


def make_cache(folder: Path, *, for_anyone: bool = False) -> None:
    """A new configuration starts empty, but for what vLLM has learnt of its own model classes.

    That is checked against their source and holds nothing compiled, and learning it again can double a boot.
    """
    if not folder.exists():
        for known in folder.parent.glob(f"*/{_MODEL_CLASSES}/*.json"):
            with suppress(OSError):  # a container may have written it as root
                content = known.read_bytes()
                (folder / _MODEL_CLASSES).mkdir(parents=True, exist_ok=True)
                (folder / _MODEL_CLASSES / known.name).write_bytes(content)
    folder.mkdir(parents=True, exist_ok=True)
    # A container that does not run as root must be able to write here.
    for made in (folder / _MODEL_CLASSES, (folder / _MODEL_CLASSES).parent, folder) if for_anyone else ():
        with suppress(OSError):
            made.chmod(0o1777)


def made_once(kind: str, identity: object, build: Callable[[Path], None]) -> Path:
    """A folder in the cache, which `build` fills if it is not there. It appears whole, or not at all."""
    folder = cache_root() / kind / _digest(identity)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, folder.name)).mkdir()
            build(partial)
            with suppress(OSError):  # another run has made the same meanwhile
                partial.rename(folder)
    return folder


def _digest(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def cache_variables(server: Server, folder: Path, seen_as: PurePath) -> dict[str, str]:
    """Where the scenario chooses a cache's place, each configuration gets a folder under that."""
    return {
        name: str(PurePath(server.env[name], folder.parent.name, folder.name) if name in server.env else seen_as / part)
        for name, part in _FOLDERS.items()
    }
