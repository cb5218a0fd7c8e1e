"""Compile caches, kept between boots but apart for each server configuration.

vLLM leaves k out of its cache key, so a shared cache can run k 9 on the graph that was compiled for k 7,
and fake a boundary.
"""

from contextlib import suppress
from pathlib import Path, PurePath

from harness.base.files import cache_root, short_hash
from harness.base.redact import is_secret
from harness.scenario.schema import Server
from harness.scenario.serve import flags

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
    return cache_root() / "compile" / short_hash(build) / short_hash([server.command, server.model, flags(server), env])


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


def cache_variables(server: Server, folder: Path, seen_as: PurePath) -> dict[str, str]:
    """Where the scenario chooses a cache's place, each configuration gets a folder under that."""
    return {
        name: str(PurePath(server.env[name], folder.parent.name, folder.name) if name in server.env else seen_as / part)
        for name, part in _FOLDERS.items()
    }
