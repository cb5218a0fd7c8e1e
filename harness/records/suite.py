"""The result of a suite. `suite.json` holds a `Suite`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from harness.base.errors import ExitStatus
from harness.base.terms import Conclusion
from harness.records.build import Build
from harness.records.followups import Reason
from harness.records.hunt import Hunt
from harness.records.result import RESULT_FORMAT, Comparison, Finding, Result, Turn


class Fall(BaseModel, frozen=True):
    """A figure that is far worse than in each of the last few runs."""

    figure: Literal["acceptance_rate", "tokens_per_second", "ttft_seconds"]
    value: Any  # of the axis, at which it was measured
    before: float  # in the last of those runs
    now: float | None  # None if nothing is drafted any more

    @property
    def change(self) -> Comparison:
        return Comparison.ACCEPTANCE_FELL if self.figure == "acceptance_rate" else Comparison.SLOWER


class Streak(BaseModel, frozen=True):
    """The runs in a row that have had one failure."""

    since: str  # when the first of them started
    runs: int = 1
    first_bad: Build
    last_good: Build | None = None
    suspects: tuple[Build, Build] | None = None  # between these, the value that fails now stopped passing
    folders: tuple[Path, ...] = Field(default=(), exclude=True)  # of the runs since then


class Trend(BaseModel, frozen=True):
    """One finding, in the light of those before it."""

    change: Comparison | None = None  # since the last run that gave an answer, if there was one
    is_answer: bool = False
    lost_answer: bool = False  # the run before it gave one
    falls: list[Fall] = []
    still_low: list[Fall] = []  # these fell in an earlier run
    streak: Streak | None = None  # also for a run without an answer, in the midst of one
    edits: list[str] = []  # what differs in the scenario since the last run that gave an answer
    reason: Reason | None = None  # why the night is red, where its own run does not show that
    scenarios: tuple[dict[str, Any], dict[str, Any]] | None = Field(
        default=None, exclude=True, repr=False
    )  # of `edits`
    before: Finding | None = Field(default=None, exclude=True, repr=False)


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

    format: int = RESULT_FORMAT
    started: str
    pins: dict[str, str]  # the digest or id that each image's tag was pinned to
    entries: list[Entry]
    exit_status: ExitStatus
    notes: list[str] = []
    folder: Path = Field(exclude=True)
