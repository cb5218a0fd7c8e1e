"""Finds the models and files on this host that a container needs mounted, with all that their links lead to."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.models.sources import sources
from harness.scenario import serve
from harness.scenario.schema import Server

_MOST_HOPS = 8  # of one link; a cached file has three at most, and a loop has no end


def to_mount(server: Server) -> list[Path]:
    """Return the host's paths that a container needs mounted, each at the same path, beside the scenario's volumes.

    They are the models and files that the launch names, and what their links lead to. A path inside another is left
    out.
    """
    needed = [path for named in _named_paths(server) for path in _with_link_targets(named)]
    uncovered = dict.fromkeys(path for path in needed if not server.container.volume_for(str(path)))
    return [path for path in uncovered if not any(parent in uncovered for parent in path.parents)]


def _named_paths(server: Server) -> Iterator[Path]:
    """Yield the models and files of this host that the launch names by absolute paths, and that no volume covers."""
    models = [source.name for source in sources(server)]
    files = [word for word in (*server.command[1:], *serve.flags(server)) if _is_file(word)]
    for text in (*models, *files):
        if text.startswith("/") and not server.container.volume_for(text) and os.path.exists(text):  # noqa: PTH110
            yield Path(text)


def _with_link_targets(path: Path) -> Iterator[Path]:
    """Yield what must be mounted for a container to read `path`: itself, and what each link directly in it leads to.

    A chain of links is followed step by step. A path in a Hugging Face cache is replaced by that whole cache.
    """
    yield _whole_cache(path)
    with suppress(OSError):  # `path` is a file. If that is a link, Docker follows it by itself
        for link in sorted(path.iterdir()):
            for _ in range(_MOST_HOPS):
                if not (link.is_symlink() and link.exists()):
                    break
                link = Path(os.path.normpath(link.parent / link.readlink()))
                if link.exists():  # the engine would create what is missing, as root
                    yield _whole_cache(link)


def _whole_cache(path: Path) -> Path:
    """Return the Hugging Face cache that holds a path, or else the path itself.

    The whole cache is needed because a snapshot (`CACHE/models--NAME/snapshots/COMMIT`) has only links to files
    elsewhere in it, which models may share.
    """
    for folder in path.parents:
        if folder.name == "snapshots":
            # A model's folder with another name is in no cache, so only that folder is needed.
            return folder.parent.parent if folder.parent.name.startswith("models--") else folder.parent
    return path


def _is_file(word: str) -> bool:
    """Return True if a word of the command names a file on this host that should be mounted."""
    system = word.startswith(("/usr/", "/bin/", "/dev/", "/proc/"))  # the image has its own
    return not system and os.path.isfile(word)  # noqa: PTH113 (no error on long text)
