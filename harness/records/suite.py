"""The result of a suite. `suite.json` holds a `Suite`."""

from pathlib import Path

from pydantic import BaseModel, Field

from harness.base.errors import ExitStatus
from harness.base.terms import Conclusion
from harness.records.events import FORMAT
from harness.records.hunt import Hunt
from harness.records.result import Comparison, Result, Turn
from harness.records.trends import Trend

_WORST_FIRST = (
    ExitStatus.INTERRUPTED,
    ExitStatus.INTERNAL_ERROR,
    ExitStatus.FAILED,
    ExitStatus.USAGE,
    ExitStatus.UNTESTABLE,
    ExitStatus.OK,
)


class Bisection(BaseModel, frozen=True):
    """The search for the commit behind one of a suite's failures."""

    command: str  # runs it, or goes on with it
    folder: str | None = None  # of its run, from the suite's; None if it has not begun
    verdict: str = ""  # or why it could not run
    conclusion: Conclusion | None = None
    turn: Turn | None = None
    confirmed: bool = False
    finished: bool = False


class Entry(BaseModel, frozen=True):
    """The result of one scenario of a suite."""

    scenario: str
    folder: str | None  # within the suite's; None if it never ran
    exit_status: ExitStatus
    outcomes: list[Comparison]  # against `expect`, for each variant. A hunt has one
    changes: list[Comparison | None]  # since the last run, where there was one
    trends: list[Trend] = []  # for each variant
    bisections: dict[int, Bisection] = {}  # by variant, for each failure that two builds bracket
    trouble: str = ""  # what kept it from running, or from finishing
    note: str = ""
    hunts: bool = False  # its folder then has a hunt, and no run
    result: Result | None = Field(default=None, exclude=True, repr=False)
    hunt: Hunt | None = Field(default=None, exclude=True, repr=False)


class Suite(BaseModel, frozen=True):
    """The result of a suite: an entry for each scenario, and the exit status of the whole."""

    format: int = FORMAT
    started: str
    pins: dict[str, str]  # the digest or id that each image's tag was pinned to
    entries: list[Entry]
    exit_status: ExitStatus
    notes: list[str] = []
    folder: Path = Field(exclude=True)


def worst(statuses: list[ExitStatus]) -> ExitStatus:
    """Return the most serious of the exit statuses."""
    return min(statuses, key=_WORST_FIRST.index, default=ExitStatus.OK)


def status_of(entries: list[Entry]) -> ExitStatus:
    """Return a suite's exit status. Skipped scenarios are ignored, unless all of them were skipped."""
    counted = [entry for entry in entries if entry.trouble or set(entry.outcomes) != {Comparison.SKIPPED}]
    return worst([entry.exit_status for entry in counted or entries])
