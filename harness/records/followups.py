"""The results of follow-ups: --diagnose, --minimize, shrinking a replay, `reduce` and `verify`."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from harness.base.errors import ExitStatus
from harness.base.terms import Likeness
from harness.records.compared import Compared
from harness.records.failure import Failure
from harness.records.looked import Looked
from harness.records.measures import Measures
from harness.records.sample import Sample

TRIALS = "trials"  # the folder, in that of a reduced run, with the journal of the steps


class Effect(StrEnum):
    """What a failing request did when it was sent again."""

    SAME_FAILURE = "same-failure"
    OTHER_FAILURE = "other-failure"
    SERVED = "served"
    REFUSED = "refused"  # rejected or cut short
    UNTESTED = "untested"


class Retest(BaseModel, frozen=True):
    """What became of a failing request under other settings."""

    effect: Effect
    served: int = 0  # how often it was served in full
    boots: int = 1  # on how many boots it was sent
    likeness: Likeness | None = None  # whether its failure is the known one, as far as the logs show
    refused_at_boot: bool = False  # vLLM declined the configuration
    refusal: int | None = None  # the HTTP status with which it was rejected
    failure: Failure | None = None
    detail: str = ""
    boot: int | None = None
    is_hint: bool = False  # its server was changed to go on after an exception
    counted: dict[str, float] = Field(default={}, exclude=True)
    fresh: bool = Field(default=True, exclude=True)  # its server had served nothing before


class Diagnosis(Retest, frozen=True):
    """What became of a failing request with blocking launches and eager mode, and then with a CUDA core dump."""

    true_frame: bool = False  # the failure is the same fault, now with the frame that caused it
    was_eager: bool = False
    conclusive: bool = True  # it was served often enough for that not to be luck
    kernel: str | None = None  # the one that faulted, if either try named it
    core_dump: Retest | None = None  # None where no core dump was needed


class Moved(Retest, frozen=True):
    """What a passing k did with the prompt that gives it the same sum as the k that fails."""

    k: int
    prompt_tokens: int


class Setting(Retest, frozen=True):
    """What became of the failure without one setting, or under one control."""

    name: str


class Minimized(BaseModel, frozen=True):
    controls: list[Setting]
    settings: list[Setting]
    scenario: str  # the smallest that still fails, as YAML
    complete: bool = True  # False if a limit ended the run first


class Generated(Retest, frozen=True):
    """What became of a replay's failing requests with generated text, and without their identifying fields."""

    requests: list[dict[str, Any]] = []  # each with its `route` and `body`

    @property
    def fails_alike(self) -> bool:
        return self.effect == Effect.SAME_FAILURE


class Shrunk(BaseModel, frozen=True):
    """The fewest requests of a replay that still cause its failure."""

    lines: list[int]
    of: int
    requests: list[dict[str, Any]]  # each with its `route` and `body`
    smallest: bool = True  # no single one can go; otherwise its boots ran out
    masked: bool = False  # something in them looked like a secret, so they are not what was sent
    generated: Generated | None = None  # None if that was not tried


class Size(BaseModel, frozen=True):
    """What it takes to run a case. A figure that is not known is None."""

    gpus: int
    ranks: int = 1  # TP times PP times DP, which are processes on the CPU
    download_bytes: int | None = None  # of the files that the server reads from its models
    layers: int | None = None
    experts: int | None = None
    prompt_tokens: int | None = None  # of the longest generated prompt
    boot_seconds: float | None = None


class Reduction(BaseModel, frozen=True):
    """How `reduce` made a run's scenario from the case of another run."""

    failure: Failure  # of that other run
    before: Size
    after: Size
    steps: list[Setting]  # all that were tried, in order. Those with the effect `same-failure` stood
    needs_options: list[str]  # the request is served without any one of these
    needs_settings: list[str]  # and without any one of these settings of the server
    boots: int  # that those took
    complete: bool  # False if the boots ran out first
    hunted: bool = False  # a hunt met the failure, and only its traffic was reduced


class Ruling(StrEnum):
    FIXED = "fixed"
    UNHARMED = "unharmed"  # of a variant that passed before
    STILL_FAILS = "still-fails"
    MOVED = "boundary-moved"
    DIFFERENT_FAILURE = "different-failure"
    REFUSED = "refused"
    REFUSED_AT_BOOT = "refused-at-boot"
    DRAFTING_COLLAPSED = "drafting-collapsed"
    NOT_REPRODUCED = "not-reproduced"
    GARBAGE = "garbage-output"
    NOTHING_CHANGED = "nothing-changed"
    NOT_TESTED = "not-tested"


class Why(StrEnum):
    """What stands in the way of a claim. The comments name the fields of `Reason` that each has."""

    OBSTACLE = "obstacle"  # detail
    BEFORE = "before"  # tried: the request without the change
    NOT_SERVED = "not-served"  # at, role, tried
    NOT_SENT = "not-sent"  # at
    OTHER_TRAFFIC = "other-traffic"
    EAGER_MODE = "eager-mode"
    OTHER_PATHS = "other-paths"
    NOTHING_SERVED = "nothing-served"
    TOO_FEW_PASSES = "too-few-passes"  # numbers: passes, boots, and as many `needed_`
    TOO_RARE = "too-rare"
    LOWER_LIMIT = "lower-limit"  # numbers: before, after
    NOTHING_DIFFERS = "nothing-differs"
    GARBAGE = "garbage"  # at, detail: the flaw; numbers: replies, beside, alike
    SPECULATION_OFF = "speculation-off"
    NO_COUNTERS = "no-counters"
    NOTHING_DRAFTED = "nothing-drafted"  # at
    FEWER_DRAFTS = "fewer-drafts"  # at; numbers: found, expected, generated
    FEWER_ACCEPTED = "fewer-accepted"  # the same
    DEATH = "death"  # detail; numbers: deaths
    UNSEEN_RESTARTS = "unseen-restarts"
    UNTESTED_VALUES = "untested-values"  # values, detail
    REJECTED_LINES = "rejected-lines"  # numbers: lines
    RETURNED = "returned"
    ANOTHER_BUG = "another-bug"  # tried: the failure that is the known one
    WORSE = "worse"  # at: where the known bug began
    SAMPLE_TROUBLE = "sample-trouble"  # detail: how the sample's own request failed
    SAMPLE_DIFFERS = "sample-differs"  # tried: its failure; numbers: tokens
    RAN_BEFORE = "ran-before"  # detail: why it is skipped


class Role(StrEnum):
    """Why a request is sent after a change."""

    FAILING = "failing"  # it failed before
    OTHER_PROMPTS = "other-prompts"  # of the failing request's shape
    FIRST = "first"  # as a fresh server's first request: where the failure may have moved to, or also was
    LADDER = "ladder"  # a rung, or the passing side
    NEAR = "near"  # past the edge, and between the rungs
    FITS = "fits"  # the longest under a lowered limit, or a plain request, where rejections are accepted
    LONGER_REPLY = "longer-reply"  # to see the drafting
    REPLY = "reply"  # to see the output. The run may never have sent such a request, so only the same bug counts
    AFTER_A_WAIT = "after-a-wait"  # to see a late death
    NEXT = "next"  # the first length past the edge, if it is past the rungs too. Only another bug may keep it unserved
    BEYOND = "beyond"  # past the rungs, where only the same bug counts


class Reason(BaseModel, frozen=True):
    """Why something is not shown, as data. `report/reasons.py` words it."""

    why: Why
    ruling: Ruling = Ruling.NOT_TESTED  # where the claim is that of a fix
    at: dict[str, Any] = {}  # the settings of the request that shows it
    role: Role | None = None
    tried: Retest | None = None
    values: list[Any] = []
    numbers: dict[str, float] = {}
    detail: str = ""


class ProofRow(BaseModel, frozen=True):
    """One value of the axis, before and after a change."""

    value: Any
    before: Retest | None
    after: Retest | None
    measures: Measures = Measures()  # after
    role: Role = Role.LADDER
    at: dict[str, Any] = {}  # the axis with its value, and whatever else differs from the scenario's request
    may_be_rejected: bool = False  # a clear 4xx counts as served here


class Proof(BaseModel, frozen=True):
    """Whether a change fixes one finding. The first row is its failing request."""

    variant: dict[str, Any]
    axis: str | None
    ruling: Ruling
    reason: str
    rows: list[ProofRow]
    note: str = ""
    objection: Reason | None = None  # `reason`, as data
    looked: Looked | None = None  # what the sanitizer checked after the change
    compared: Compared | None = None  # of the output after the change
    sample: Sample | None = None
    gpu_paths: bool = False  # a GPU was only imitated
    differences: list[str] = []  # what is known to have changed


class Verification(BaseModel, frozen=True):
    """The result of `crashladder verify`, saved as `verify.json`."""

    format: int = 1
    scenario: str
    changes: dict[str, Any]
    replaced: dict[str, Any]  # what each of those was in the run
    files: dict[str, str]  # the SHA-256 of each patch
    proofs: list[Proof]
    warnings: list[str]
    boots: int
    unused_spares: int = 0
    wall_seconds: float
    exit_status: ExitStatus
    folder: Path = Field(exclude=True)
