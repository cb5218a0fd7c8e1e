"""Changes a launch's mounts, for a reader who has none of the author's caches."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from harness.records.launch import Launch
from harness.report.repro import shell
from harness.scenario.container import Volume

_CACHE = re.compile(r"/(?:root|home/[^/]+)/\.cache/huggingface(?:/hub)?/?")
_READERS_CACHE = f"{shell.variable('HOME')}/.cache/huggingface/hub"
_ROOTS_CACHE = "/root/.cache/huggingface/hub"


@dataclass(frozen=True)
class Sources:
    """The paths of the host that some launches mount, quoted for the shell. Docker would make any of them, as root."""

    needed: list[str]  # the reader must supply these
    caches: list[str]  # these may start empty


def sources(launches: Iterable[Launch], names: shell.Names) -> Sources:
    """Return the host paths that these launches mount, split into those the reader must supply and caches.

    Named volumes are left out, and so are the copies that are made in `$WORK`. `names` are the variables that stand for
    hidden values.
    """
    all_mounts = [mount for launch in launches for mount in launch.wrapper.mounts()]
    host_paths = Sources(needed=[], caches=[])
    for mount in dict.fromkeys(shell.portable(all_mounts, names)):
        # A mount is SOURCE:TARGET[:MODE]. With the added word, one that has no colon still unpacks, and leaves no mode.
        source, target, *mode = [*mount.split(":"), "rw"]
        volume = Volume.model_construct(source=source, target=target, mode=mode[0] if mode else "rw")
        if volume.is_path and not source.startswith(shell.variable("WORK")):
            group = host_paths.caches if volume.is_cache else host_paths.needed
            group.append(shell.quoted(source))
    return host_paths


def without_unused(mounts: Sequence[str], replaced: Sequence[str], words_in_use: Sequence[str]) -> list[str]:
    """Return the mounts without those that only served something which the launch no longer uses.

    `replaced` has the author's paths that are gone, and the Hub models that are now downloaded. A mount that held one
    of those still stays if its target is in one of `words_in_use`, which are the launch's remaining words and values.
    """

    def is_unused(target: str) -> bool:
        """Return True if the mount at this path in the container held something replaced, and no word names it."""
        repo = re.search(r"/models--([^/]+)/", target)  # a Hub cache keeps org/name in models--org--name
        held_a_model = repo is not None and repo[1].replace("--", "/") in replaced
        held_a_path = any(_holds(target, path) for path in replaced)
        return (held_a_model or held_a_path) and not any(target in word for word in words_in_use)

    return [mount for mount in mounts if not is_unused(_target(mount))]


def with_folders(mounts: Sequence[str], folders: Sequence[str], mode: str = "") -> list[str]:
    """Return the mounts, with each folder added at its own path unless one holds it already. `mode` may be ":ro"."""
    extended = list(mounts)
    for folder in folders:
        if not any(_holds(_target(mount), folder) for mount in extended):
            extended.append(f"{folder}:{folder}{mode}")
    return extended


def with_writable_cache(mounts: Sequence[str]) -> list[str]:
    """Return the mounts with a Hub cache that the container can download models into.

    Read-only mounts of the cache are dropped. Unless a writable one is left, the reader's own cache is mounted.
    """
    kept = [mount for mount in mounts if not (_CACHE.fullmatch(_target(mount)) and mount.endswith(":ro"))]
    if any(_CACHE.fullmatch(target) or _holds(target, _ROOTS_CACHE) for target in map(_target, kept)):
        return kept
    return [*kept, f"{_READERS_CACHE}:{_ROOTS_CACHE}"]


def _target(mount: str) -> str:
    """Return the path of a mount in the container."""
    return mount.partition(":")[2].partition(":")[0] or mount


def _holds(folder: str, path: str) -> bool:
    return bool(folder) and PurePosixPath(path).is_relative_to(folder)
