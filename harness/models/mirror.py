"""A model cache of crashladder's own, for when the user's cache cannot be written.

`docker run -v ~/.cache/huggingface:...` leaves folders that root owns, and a site's cache is often read-only. The
mirror links to every file that such a cache has, and takes the downloads that it lacks. The original is never changed.
"""

import os
from contextlib import suppress
from pathlib import Path

from harness.base.files import cache_root, short_hash, write_file

KIND = "mirrors"  # the folder of all mirrors, in crashladder's cache


def repo_folder(repo: str) -> str:
    """Return the name of the folder in which a Hugging Face cache keeps a model."""
    return f"models--{repo.replace('/', '--')}"


def mirror_of(cache: Path) -> Path:
    """Return the path of a cache's mirror, which may not exist yet."""
    return cache_root() / KIND / short_hash(str(cache))


def can_write(cache: Path, repo: str = "not/cached") -> bool:
    """Return True if this user can download any file of the model `repo` into a Hugging Face `cache`.

    That needs write access to the model's folders and lock files. For a folder that does not exist yet, the nearest one
    above it counts. The default `repo` stands for any model that is not cached yet.
    """
    locks = cache / ".locks" / repo_folder(repo)
    model_folder = cache / repo_folder(repo)
    needed_folders = [locks]
    for name in ("blobs", "refs", "snapshots"):
        needed_folders += [model_folder / name, *_list(model_folder / name, "*/")]
    folders = {nearest_existing(folder) for folder in needed_folders}
    can_add_files = all(folder.is_dir() and os.access(folder, os.W_OK | os.X_OK) for folder in folders)
    return can_add_files and all(os.access(lock, os.W_OK) for lock in _list(locks, "*"))


def writable_cache(cache: Path, repo: str) -> Path:
    """Return `cache` if a model can be downloaded into it, and otherwise its mirror, with that model linked."""
    return cache if can_write(cache, repo) else update(cache, repo_folder(repo))


def update(cache: Path, repos: str = "models--*") -> Path:
    """Bring the mirror of a Hugging Face cache up to date, and return its path.

    The mirror is a writable cache of crashladder's own, with a link to each readable file of the real one. Only the
    models whose folders match the glob `repos` are updated.
    """
    mirror = mirror_of(cache)
    mirror.mkdir(parents=True, exist_ok=True)
    mirror.touch()  # its time says when it was last used
    for link in _list(mirror, f"{repos}/snapshots/**/*"):
        if not os.access(link, os.R_OK):  # the original has been deleted
            link.unlink(missing_ok=True)
    for file in _readable_files(cache, f"{repos}/snapshots/**/*"):
        link = mirror / file.relative_to(cache)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(file)
    # A ref names the commit that a branch was at when it was last fetched, so the later of two is right.
    for ref in _readable_files(cache, f"{repos}/refs/**/*"):
        copy = mirror / ref.relative_to(cache)
        if not copy.exists() or copy.stat().st_mtime < ref.stat().st_mtime:
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_file(copy, ref.read_bytes())
    return mirror


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and otherwise the closest thing above it that does."""
    # Not Path.exists, which raises where a folder may not be looked into.
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110


def _readable_files(folder: Path, pattern: str) -> list[Path]:
    return [path for path in _list(folder, pattern) if os.access(path, os.R_OK) and path.is_file()]


def _list(folder: Path, pattern: str) -> list[Path]:
    """Return the paths in a folder that match a pattern, or none if the folder cannot be read."""
    try:
        return list(folder.glob(pattern))
    except OSError:
        return []
