"""Changes the `-v` options of a `docker run`, for a reader who has none of the author's caches."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from harness.records.launch import Launch
from harness.report.repro import shell
from harness.scenario.container import Volume

Options = tuple[tuple[str, ...], ...]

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
    given = (option[1] for launch in launches for option in launch.options if option[0] == "-v")
    found = Sources([], [])
    for mount in dict.fromkeys(shell.portable(list(given), names)):
        source, target, *mode = [*mount.split(":"), "rw"]
        volume = Volume.model_construct(source=source, target=target, mode=mode[0] if mode else "rw")
        if volume.is_path and not source.startswith(shell.variable("WORK")):
            (found.caches if volume.is_cache else found.needed).append(shell.quoted(source))
    return found


def without_unused(options: Options, replaced: Sequence[str], named: Sequence[str]) -> Options:
    """Drop the mounts that hold the `replaced` paths and Hub models, unless a `named` word needs them."""

    def is_unused(target: str) -> bool:
        repo = re.search(r"/models--([^/]+)/", target)
        was_needed = (repo and repo[1].replace("--", "/") in replaced) or any(_holds(target, path) for path in replaced)
        return bool(was_needed) and not any(target in word for word in named)

    return tuple(option for option in options if not is_unused(_target(option)))


def with_folders(options: Options, folders: Sequence[str], mode: str = "") -> Options:
    """Mount each folder at its own path, unless a mount holds it already."""
    for folder in folders:
        if not any(_holds(_target(option), folder) for option in options):
            options = (*options, ("-v", f"{folder}:{folder}{mode}"))
    return options


def with_writable_cache(options: Options) -> Options:
    """Let the container download models into a Hub cache of the host."""
    options = tuple(each for each in options if not (_CACHE.fullmatch(_target(each)) and each[-1].endswith(":ro")))
    if any(_CACHE.fullmatch(_target(each)) or _holds(_target(each), _ROOTS_CACHE) for each in options):
        return options
    return (*options, ("-v", f"{_READERS_CACHE}:{_ROOTS_CACHE}"))


def _target(option: tuple[str, ...]) -> str:
    """Return the path in the container of a `-v` option, and "" for any other option."""
    return (option[-1].partition(":")[2].partition(":")[0] or option[-1]) if option[0] == "-v" else ""


def _holds(folder: str, path: str) -> bool:
    return bool(folder) and PurePosixPath(path).is_relative_to(folder)
