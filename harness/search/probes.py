"""What the search asks for, and what it is told.

Values are whole numbers. An axis of anything else is searched by position in its list.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

from harness.records.problem import Hint, Purpose

# A value that has given no usable answer this many times is left alone.
MOST_WASTED = 3
_OnABoot = TypeVar("_OnABoot", bound=Any)


@dataclass(frozen=True)
class NextProbe:
    """The search's request for one probe."""

    value: int
    purpose: Purpose
    fresh: bool = False  # on a server that has run nothing else
    seed: int | None = None  # that of an earlier probe, to send the same request again
    replay: int | None = None  # the seed of the failed probe whose history this repeats
    span: int = 0  # of a sweep: how many more tokens it generates
    idle: float = 0  # seconds to leave the server alone first


class Score(StrEnum):
    """How a probe counts in the search."""

    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"  # this value cannot be exercised
    LOST = "lost"  # something else got in the way; another try may work


@dataclass(frozen=True)
class ScoredProbe:
    """One probe, or one failed boot, as the search sees it."""

    value: int
    purpose: Purpose
    outcome: Score
    boot: int
    fresh: bool
    seed: int
    replay: int | None = None
    span: int = 0
    idle: float = 0
    at: float = 0  # when it ended, in seconds of the run
    seconds: float = 0
    token_seconds: float = 0  # for each generated token after the first
    boot_seconds: float = 0
    trouble: bool = False  # of a skip: the host or the harness stood in the way
    absent: bool = False  # of a skip: its build does not exist, which says nothing of the builds beside it
    at_boot: bool = False  # the server never came up
    # Of a failure:
    signature: str = ""
    wanted: bool = True  # it is what the scenario looks for, or the scenario does not say
    served: bool = False  # the server generated something first
    fatal: bool = True
    recoverable: bool = False  # a server can be changed to go on after it
    certain: bool = False  # a refusal, which does not happen by chance
    steady: bool = False  # of a kind that rarely differs from boot to boot, such as a Python exception
    pointer: Hint | None = None  # from the step that the engine died in


def by_boot(items: Iterable[_OnABoot]) -> list[list[_OnABoot]]:
    """Group items by their `boot`, keeping their order."""
    groups: dict[int, list[_OnABoot]] = {}
    for item in items:
        groups.setdefault(item.boot, []).append(item)
    return list(groups.values())
