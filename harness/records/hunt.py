"""What a hunt found and covered. `hunt.json` is a `Hunt`."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from harness.base.errors import ExitStatus
from harness.base.terms import Symptom
from harness.records.compared import Compared
from harness.records.failure import Failure
from harness.records.followups import Reduction
from harness.records.looked import Looked
from harness.records.sample import Sample

HUNT_FILE = "hunt.json"
BUGS = "bugs"  # the folder that has a run folder for each bug
UNCONFIRMED = "not-reproduced"  # the folder for the runs that did not show their failure


class Span(BaseModel, frozen=True):
    """The values of one number at which a bug comes."""

    low: int
    high: int | None = None  # None if every larger value is taken to fail
    seen: tuple[int, ...] = ()  # further values at which it came
    period: int | None = None  # of those, if they have one

    def holds(self, value: int) -> bool:
        in_series = self.period and (value - self.seen[0]) % self.period == 0
        return bool(not self.distance(value) or value in self.seen or in_series)

    def distance(self, value: int) -> int:
        """Return how far a value lies outside the range."""
        return max(self.low - value, 0 if self.high is None else value - self.high, 0)


class Trigger(BaseModel, frozen=True):
    """The traffic that sets off a bug."""

    options: list[list[str]] = Field(min_length=1)  # of each request that it takes
    sizes: dict[str, Span] = {}  # of the first of those: prompt_tokens, max_tokens, length (their sum) or concurrency


class Fate(StrEnum):
    """What became of a failure."""

    REDUCED = "reduced"  # it has a scenario, which has not been run to its end
    BUG = "bug"
    REPEAT = "repeat"  # of an earlier bug
    NOT_REPRODUCED = "not-reproduced"
    NOT_TRIED = "not-tried"  # the hunt ended first, or repeating it could reset the host
    REOPENED = "reopened"  # it waits for another triage


class Find(BaseModel, frozen=True):
    """One failure that a hunt met."""

    number: int  # counted from 1
    variant: dict[str, Any]
    boot: int | None
    first: bool = False  # it came in its server's first request
    requests: int  # that the hunt had sent by then, this probe's included
    probing_seconds: float  # that those took
    traffic: dict[str, Any]  # the `request` and `workload` of its probe
    failure: Failure
    fate: Fate = Fate.NOT_TRIED
    bug: str | None = None  # the name of its folder under `bugs`
    trigger: Trigger | None = None
    like: str | None = None  # another bug that the logs cannot tell it from
    known: bool = False  # the scenario's `known` names this one bug, so it does not fail a night
    met_before: bool = False  # an earlier night met it too
    retried_on: int = 0  # of one that was not reproduced: how many new servers it was sent to
    scenario: dict[str, Any] | None = None
    reduction: Reduction | None = None
    is_hint: bool = False  # so far it has come only on a server that was changed to go on after an exception
    by_shortcut: bool = False  # it was reduced on such a server, or on a used one that lives through it
    was_misled: bool = False  # stock has disagreed with that, so it is reduced on new stock servers
    # What the changed server has shown, until a stock one has been asked:
    hinted_options: list[str] = []  # that it needs
    hinted_largest: dict[str, int] = {}  # of each number whose larger values fail too
    run_is_due: bool = False  # of a bug: its run is to be resumed
    can_wait: bool = False  # its run would tell the hunt nothing more about what to keep out
    boots: int = 0  # of its runs
    seconds: float = 0
    boots_before: int = 0  # of those runs that have been set aside
    seconds_before: float = 0

    @property
    def puts_recovery_in_doubt(self) -> bool:
        """True if stock vLLM has disagreed with what a changed server showed of it."""
        return (self.was_misled and self.failure.fatal) or (self.is_hint and self.fate == Fate.NOT_REPRODUCED)

    @property
    def is_hinted_repeat(self) -> bool:
        """True for a repeat that only a changed server has shown. No run will ever check it."""
        return self.is_hint and self.fate == Fate.REPEAT

    @property
    def came_once(self) -> bool:
        """True if it was tried on new servers, and failed on none."""
        return self.fate == Fate.NOT_REPRODUCED and (not self.boots or self.failure.symptom == Symptom.BOOT)


class Coverage(BaseModel, frozen=True):
    """What became of the goals of one server. A goal is an option or an edge, alone or in a pair."""

    variant: dict[str, Any]
    covered: int = 0
    rejected: int = 0
    kept_out: int = 0
    not_reached: int = 0
    options: list[str] = []  # that were served
    edges: list[str] = []
    rejected_features: dict[str, str] = {}  # each with the server's reason
    unreached_features: list[str] = []  # those with a goal that was not reached
    unserved: dict[str, str] = {}  # the features that fit the server, and were refused or cut short, each with how
    first: list[str] = []  # the edges that were a server's first request
    looked: Looked | None = None  # what the sanitizer checked
    compared: Compared | None = None  # of the output
    sample: Sample | None = None
    gpu_paths: bool = False  # a GPU was only imitated
    trouble: str | None = None  # why the server could not be hunted on


class Hunt(BaseModel, frozen=True):
    """The result of `crashladder hunt`."""

    format: int = 1
    scenario: str
    seed: int
    started: str
    requests: int
    boots: int  # with those of the bugs' own runs
    wall_seconds: float
    vllm: str | None
    finds: list[Find]
    coverage: list[Coverage]
    notes: list[str]
    stopped_because: str | None
    skipped: bool = False
    exit_status: ExitStatus
    folder: Path = Field(exclude=True)

    @property
    def bugs(self) -> list[Find]:
        """One find for each distinct bug."""
        return [find for find in self.finds if find.fate == Fate.BUG]

    @property
    def strays(self) -> list[Find]:
        """The failures that were not shown to be a bug."""
        return [find for find in self.finds if find.fate not in {Fate.BUG, Fate.REPEAT}]
