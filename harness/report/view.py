"""The public views of results, which are all that a renderer gets. Only `harness.public` makes them.

A view has the fields of what it shows, with each private value replaced. It has no folder, and brings along whatever a
renderer would otherwise read from one.
"""

from pydantic import BaseModel, Field

from harness.records.followups import Verification
from harness.records.hunt import Hunt
from harness.records.result import Result
from harness.records.suite import Entry, Suite

HOME = "/home/USER"  # stands for the user's home folder. A command gets `$HOME` in its place, and other text `~`
WITHHELD = "[private]"  # stands for the rest of a line that may quote a captured request


class PublicLog(BaseModel, frozen=True):
    """The lines of a server's log that may be posted."""

    text: str = ""
    left_out: int = 0  # lines


class PublicResult(Result, frozen=True):
    """A run."""

    references: frozenset[str] = Field(default=frozenset(), exclude=True)  # the names in each `${NAME}` that is one
    logs: dict[int, PublicLog] = Field(default={}, exclude=True)  # by boot


class PublicVerification(Verification, frozen=True):
    """A verification, with the run that it is about."""

    run: PublicResult = Field(exclude=True)


class PublicHunt(Hunt, frozen=True):
    """A hunt, with the run of each of its bugs whose folder is still there."""

    runs: dict[str, PublicResult] = Field(default={}, exclude=True)


class PublicEntry(Entry, frozen=True):
    """One scenario of a suite."""

    result: PublicResult | None = Field(default=None, exclude=True, repr=False)
    hunt: PublicHunt | None = Field(default=None, exclude=True, repr=False)


class PublicSuite(Suite, frozen=True):
    """A suite."""

    entries: list[PublicEntry]  # type: ignore[assignment]
