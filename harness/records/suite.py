"""What a suite came to. `suite.json` is a `Suite`."""

from pathlib import Path

from pydantic import BaseModel, Field

from harness.base.errors import ExitStatus
from harness.records.events import FORMAT
from harness.records.result import Comparison, Result

_WORST_FIRST = (
    ExitStatus.INTERRUPTED,
    ExitStatus.INTERNAL_ERROR,
    ExitStatus.FAILED,
    ExitStatus.USAGE,
    ExitStatus.UNTESTABLE,
    ExitStatus.OK,
)


class Entry(BaseModel, frozen=True):
    """One scenario."""

    scenario: str
    folder: str | None  # within the suite's; None if it never ran
    exit_status: ExitStatus
    outcomes: list[Comparison]  # against `expect`, for each variant
    changes: list[Comparison | None]  # since the last run, where there was one
    trouble: str = ""  # what kept it from running, or from finishing
    note: str = ""
    result: Result | None = Field(default=None, exclude=True, repr=False)


class Suite(BaseModel, frozen=True):
    format: int = FORMAT
    started: str
    pins: dict[str, str]  # each image's tag, and what it stood for throughout
    entries: list[Entry]
    exit_status: ExitStatus
    notes: list[str] = []
    folder: Path = Field(exclude=True)


def worst(statuses: list[ExitStatus]) -> ExitStatus:
    return min(statuses, key=_WORST_FIRST.index, default=ExitStatus.OK)


def status_of(entries: list[Entry]) -> ExitStatus:
    """A scenario for other hardware is no trouble, but a night on which all were is not green."""
    counted = [entry for entry in entries if entry.trouble or set(entry.outcomes) != {Comparison.SKIPPED}]
    return worst([entry.exit_status for entry in counted or entries])
