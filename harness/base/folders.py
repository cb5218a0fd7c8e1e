"""Chooses the output folder of a run or a suite, without overwriting earlier files."""

import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from harness.base.errors import UsageError

RESULTS = Path("results")


def slug(name: str) -> str:
    """Turn a name into one that is safe for a file or a folder."""
    return re.sub(r"[^\w.-]+", "-", name).strip(".-")[:80] or "run"


def for_run(name: str, out: str | os.PathLike[str] | None, resume: bool, marker: str, written: Sequence[str]) -> Path:
    """Return the folder for a run called `name`: `out` if given, else its latest one when resuming, else a new one.

    `marker` is the name of the file that shows that a folder holds a run, and is created here. `written` has the names
    of the run's other files. Raise UsageError if the folder holds a run that is not to be resumed, or if it holds no
    run and has one of those files.
    """
    try:
        if out is None and resume:
            return _latest(slug(name), marker)
        folder = new(name) if out is None else Path(out)
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / marker).exists():
            if not resume:
                raise UsageError(f"{folder} holds a run already", cure="add --resume to continue it, or change --out")
        elif clashing := [file for file in written if (folder / file).exists()]:
            raise UsageError(f"a run in {folder} would overwrite its {clashing[0]}", cure="change --out")
        (folder / marker).touch()
    except OSError as error:
        raise UsageError(f"cannot use {error.filename} for the run: {error.strerror}") from None
    return folder


def new(name: str, parent: Path = RESULTS) -> Path:
    """Create and return a folder under `parent`, named after `name` and the time, with a number if that is taken."""
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{slug(name)}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other suites out of a folder during the block. Raise UsageError if one is in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another crashladder is running in {folder}") from None
        yield
    finally:
        os.close(descriptor)


def _latest(stem: str, marker: str) -> Path:
    """Return the folder of the latest run called `stem`, such as `results/STEM-20260131-120000`.

    A folder holds a run if it has the file `marker`, and the latest is the one whose marker changed last. Raise
    UsageError if there is none.
    """
    markers = RESULTS.glob(f"{stem}-*/{marker}")
    markers_of_stem = [file for file in markers if re.fullmatch(r"-\d{8}-\d{6}(-\d+)?", file.parent.name[len(stem) :])]
    if not markers_of_stem:
        raise UsageError(f"there is no run of {stem} under {RESULTS}/ to resume", cure="name its folder with --out")
    return max(markers_of_stem, key=lambda file: file.stat().st_mtime).parent
