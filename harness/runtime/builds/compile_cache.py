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
    """Return the cache folder of one configuration. `build` identifies the vLLM: an image's id or a program's path."""
    env = sorted((name, value) for name, value in server.env.items() if not is_secret(name, value))
    return cache_root() / "compile" / short_hash(build) / short_hash([server.command, server.model, flags(server), env])


def make_cache(folder: Path, *, for_anyone: bool = False) -> None:
    """Create a cache folder. With `for_anyone`, a container that does not run as root can write to it.

    A new folder is empty, except for vLLM's notes on its model classes, which are copied from the build's other
    folders. vLLM checks them against its source, they hold nothing compiled, and making them again can double a boot's
    time.
    """
    if not folder.exists():
        for known in folder.parent.glob(f"*/{_MODEL_CLASSES}/*.json"):
            with suppress(OSError):  # a container may have written it as root
                content = known.read_bytes()
                (folder / _MODEL_CLASSES).mkdir(parents=True, exist_ok=True)
                (folder / _MODEL_CLASSES / known.name).write_bytes(content)
    folder.mkdir(parents=True, exist_ok=True)
    if for_anyone:
        for made in (folder / _MODEL_CLASSES, (folder / _MODEL_CLASSES).parent, folder):
            with suppress(OSError):
                made.chmod(0o1777)


def cache_variables(server: Server, folder: Path, seen_as: PurePath) -> dict[str, str]:
    """Return the variables that point each cache into `folder`, which the server sees at the path `seen_as`.

    If the scenario sets one of them itself, each configuration gets its own folder under that path.
    """
    return {
        name: str(PurePath(server.env[name], folder.parent.name, folder.name) if name in server.env else seen_as / part)
        for name, part in _FOLDERS.items()
    }
