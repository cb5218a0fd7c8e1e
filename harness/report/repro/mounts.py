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
    """Return what these launches mount, apart from the copies that are made for them."""
    given = [mount for launch in launches for mount in launch.wrapper.mounts()]
    found = Sources([], [])
    for mount in dict.fromkeys(shell.portable(given, names)):
        source, target, *mode = [*mount.split(":"), "rw"]
        volume = Volume.model_construct(source=source, target=target, mode=mode[0] if mode else "rw")
        if volume.is_path and not source.startswith(shell.variable("WORK")):
            (found.caches if volume.is_cache else found.needed).append(shell.quoted(source))
    return found


def without_unused(mounts: Sequence[str], replaced: Sequence[str], named: Sequence[str]) -> list[str]:
    """Drop the mounts that hold the `replaced` paths and Hub models, unless a `named` word needs them."""

    def is_unused(target: str) -> bool:
        repo = re.search(r"/models--([^/]+)/", target)
        held_a_model = repo is not None and repo[1].replace("--", "/") in replaced
        held_a_path = any(_holds(target, path) for path in replaced)
        return (held_a_model or held_a_path) and not any(target in word for word in named)

    return [mount for mount in mounts if not is_unused(_target(mount))]


def with_folders(mounts: Sequence[str], folders: Sequence[str], mode: str = "") -> list[str]:
    """Mount each folder at its own path, unless a mount holds it already."""
    found = list(mounts)
    for folder in folders:
        if not any(_holds(_target(mount), folder) for mount in found):
            found.append(f"{folder}:{folder}{mode}")
    return found


def with_writable_cache(mounts: Sequence[str]) -> list[str]:
    """Let the container download models into a Hub cache of the host."""
    kept = [mount for mount in mounts if not (_CACHE.fullmatch(_target(mount)) and mount.endswith(":ro"))]
    if any(_CACHE.fullmatch(target) or _holds(target, _ROOTS_CACHE) for target in map(_target, kept)):
        return kept
    return [*kept, f"{_READERS_CACHE}:{_ROOTS_CACHE}"]


def _target(mount: str) -> str:
    """Return the path of a mount in the container."""
    return mount.partition(":")[2].partition(":")[0] or mount


def _holds(folder: str, path: str) -> bool:
    return bool(folder) and PurePosixPath(path).is_relative_to(folder)
