"""Atomic writing of files, and the cache folder that runs share."""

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
OWNER_ONLY = 0o600


def write_file(path: Path, content: str | bytes, *, executable: bool = False, owner_only: bool = False) -> None:
    """Write a file atomically, so that no reader sees only a part of it. Raise UntestableError if that fails."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.touch(OWNER_ONLY if owner_only else 0o666)
        partial.write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
        if executable:
            partial.chmod(partial.stat().st_mode | 0o111)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UntestableError(f"cannot write {path}: {error.strerror}") from None


def cache_root() -> Path:
    """Return the cache folder: $CRASHLADDER_CACHE, or else crashladder's folder in the user's cache."""
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_path("crashladder")).absolute()


def cpu_rig() -> Path:
    """Return the folder in which `crashladder demo` keeps the CPU build of vLLM and the tiny models."""
    return cache_root() / "cpu"


def require_path(path: str, what: str) -> None:
    """Raise UntestableError if `path` is absolute and does not exist. `what` names it in the message."""
    if path.startswith("/") and not Path(path).exists():
        in_rig = Path(path).is_relative_to(cpu_rig())
        advice = "; `crashladder demo --setup-only` makes it" if in_rig else ""
        raise UntestableError(f"{what} {path} does not exist{advice}")


def made_once(kind: str, identity: object, build: Callable[[Path], None]) -> Path:
    """Return the cache folder `KIND/HASH` for `identity`, which is JSON-like data that describes its contents.

    If the folder does not exist, `build` first fills a temporary one, which is then renamed. So no run sees a folder
    that is half built.
    """
    folder = cache_root() / kind / short_hash(identity)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, folder.name)
            partial.mkdir()
            build(partial)
            with suppress(OSError):  # another run has built the same folder meanwhile
                partial.rename(folder)
    return folder


def short_hash(identity: object) -> str:
    """Return 16 hexadecimal digits that identify JSON-like data."""
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
