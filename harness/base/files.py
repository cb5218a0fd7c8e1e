"""Where crashladder keeps what outlives a run."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from harness.base.errors import UntestableError

CACHE_VARIABLE = "CRASHLADDER_CACHE"


def cache_root() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_path("crashladder")).absolute()


def cpu_rig() -> Path:
    """The CPU build of vLLM and the tiny models, which `crashladder demo` sets up."""
    return cache_root() / "cpu"


def write_file(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
        if executable:
            partial.chmod(partial.stat().st_mode | 0o111)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UntestableError(f"cannot write {path}: {error.strerror}") from None


def made_once(kind: str, identity: object, build: Callable[[Path], None]) -> Path:
    """A folder in the cache, which `build` fills if it is not there. It appears whole, or not at all."""
    folder = cache_root() / kind / short_hash(identity)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, folder.name)).mkdir()
            build(partial)
            with suppress(OSError):  # another run has made the same meanwhile
                partial.rename(folder)
    return folder


def short_hash(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
