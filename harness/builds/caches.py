"""Lists and prunes the parts of crashladder's cache that grow: builds of vLLM, compiled code, and mirrors of models."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.base.errors import UntestableError
from harness.base.files import cache_root, short_hash
from harness.builds import inside, repository, venvs
from harness.models import mirror
from harness.runtime import compile_cache

# The cache may be a folder that holds other things, so only the names that crashladder makes are listed.
_HASH = "[0-9a-f]" * 16
_PLACES = {
    f"{compile_cache.KIND}/{_HASH}/*{_HASH}": "compiled code",
    f"{mirror.KIND}/{_HASH}": "models",
    f"{venvs.KIND}/*-{_HASH}": "vLLM",
    "cpu/venv": "vLLM",
    "cpu/venv-0.*": "vLLM",
    f"{venvs.DOWNLOADS}/{_HASH}": "packages",
    f"{inside.KIND}/{_HASH}": "sanitizer",
    f"{repository.KIND}/{_HASH}": "git history",
}


@dataclass(frozen=True)
class Entry:
    """A folder of the cache that can be deleted by itself."""

    kind: str
    path: Path
    size: int  # bytes, without what this user may not read. Folders that link to one file share its size
    used: float  # when a run last used it, in seconds since the epoch


def entries() -> list[Entry]:
    """Return this user's folders in the cache, least recently used first."""
    found = []
    for pattern, kind in _PLACES.items():
        with suppress(OSError):
            for path in cache_root().glob(pattern):
                if (stat := path.lstat()).st_uid == os.geteuid() and path.is_dir() and not path.is_symlink():
                    found.append(Entry(kind, path, _size(path), stat.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


@contextmanager
def in_use() -> Iterator[None]:
    """Hold a shared lock on crashladder's cache during the block, which keeps `prune` from deleting anything."""
    with ExitStack() as held:
        with suppress(OSError):  # a cache that cannot be written is reported by whatever needs it
            fcntl.flock(held.enter_context(_lock_file()), fcntl.LOCK_SH)
        yield


def prune(unwanted: Sequence[Entry], image: str | None) -> None:
    """Delete these entries. Raises UntestableError if a run is using the cache, or if anything is left.

    Files that root owns are taken over through a container of `image`, or else of a vLLM image on this machine.
    """
    with ExitStack() as held:
        try:
            fcntl.flock(held.enter_context(_lock_file()), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UntestableError(f"a run is using {cache_root()}", cure="prune it when the run has ended") from None
        except OSError as error:
            raise UntestableError(f"cannot lock {cache_root()}: {error.strerror}") from None
        if undeleted := _delete([entry.path for entry in unwanted]):
            _take_over(undeleted, image)
        if undeleted := _delete(undeleted):
            raise UntestableError(f"{undeleted[0]} has files of another user", cure="delete it as root")


def _delete(folders: list[Path]) -> list[Path]:
    """Delete what this user may of these folders, and any parent that is then empty. Return the folders left."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.parent.rmdir()
    return [folder for folder in folders if folder.exists()]


def _take_over(folders: list[Path], image: str | None) -> None:
    """Give root's files in these cache folders to this user, through a short-lived container. Raises UntestableError.

    Without `image`, a local image is used: one that has vLLM in its name, or whose compiled code is in these folders.
    """
    from harness.runtime.docker import containers, daemon  # the Docker SDK is slow to import
    from harness.runtime.docker.ownership import Written

    client = daemon.connect()
    # The folders of an image's compiled code lie in one that is named by a hash of its id.
    hashes = {folder.parent.name for folder in folders}
    with daemon.explained("list its images"):
        suitable = (each for each in client.images.list() if short_hash(each.id) in hashes or "vllm" in str(each.tags))
        image = image or next((each.id for each in suitable), None)
    if image is None:
        raise UntestableError(
            f"{folders[0]} has files of another user", cure="name any image that has a shell with --image"
        )
    containers.hand_over(client, Written(folders=tuple(folders)), image, user="0")


@contextmanager
def _lock_file() -> Iterator[int]:
    """Open the cache's lock file, and yield its descriptor. Runs share the lock, and `prune` takes it exclusively."""
    cache_root().mkdir(parents=True, exist_ok=True)
    path = cache_root() / "in-use.lock"
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # on NFS, an exclusive lock needs write access
    except PermissionError:  # another user of the cache made it
        descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _size(folder: Path) -> int:
    """Return the bytes of the files below a folder. A file with several hard links counts for its share only."""
    total = 0
    for parent, _, names in os.walk(folder):
        with suppress(OSError):  # a live server has renamed a file
            total += sum((stat := Path(parent, name).lstat()).st_size // stat.st_nlink for name in names)
    return total
