"""What the follow-ups of a finding come to."""

from enum import StrEnum

from pydantic import BaseModel

from harness.diagnosis.failure import Failure


class Effect(StrEnum):
    SAME_FAILURE = "same-failure"
    OTHER_FAILURE = "other-failure"
    SERVED = "served"
    REFUSED = "refused"  # rejected or cut short
    UNTESTED = "untested"


class Retrial(BaseModel, frozen=True):
    """What became of a failing request under other settings."""

    effect: Effect
    served: int = 0  # how often it was served in full
    failure: Failure | None = None
    detail: str = ""
    boot: int | None = None


class Diagnosis(Retrial, frozen=True):
    """The same, with blocking launches and eager mode."""

    true_frame: bool = False  # the failure is the same fault, now with the frame that caused it
    was_eager: bool = False
    conclusive: bool = True  # it was served often enough for that not to be luck
