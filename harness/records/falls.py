"""Finds a marked fall in acceptance or speed, between runs on like hardware.

A figure has fallen if it is far worse than in each of the last few runs. So one noisy night is no baseline.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from harness.records.result import Comparison, Finding, ValueRow

RECENT = 3  # runs
_FEWEST_DRAFTS = 8  # fewer could all be rejected by chance
_ACCEPTANCE_KEPT, _ACCEPTANCE_LOST = 2 / 3, 0.1  # it must fall below this share, and by this much
_SPEED_KEPT = 0.7
_FIRST_TOKEN_TIMES, _FIRST_TOKEN_SECONDS = 2, 1  # it must grow by this factor, and by this much
_SHORTEST_TIMED = 0.1  # seconds of a probe; the speed of a shorter one is mostly noise


class Fall(BaseModel, frozen=True):
    figure: Literal["acceptance_rate", "tokens_per_second", "ttft_seconds"]
    value: Any  # of the axis, at which it was measured
    before: float  # in the last of those runs
    now: float | None  # None if nothing is drafted any more

    @property
    def change(self) -> Comparison:
        return Comparison.ACCEPTANCE_FELL if self.figure == "acceptance_rate" else Comparison.SLOWER


def falls(earlier: Sequence[Finding], now: Finding) -> list[Fall]:
    """Return each figure that has fallen since the earlier findings, at the largest value where it has."""
    passed = [[row for row in finding.tested if row.passes] for finding in earlier[-RECENT:]]
    found: dict[str, Fall] = {}
    for row in (row for row in now.tested if row.passes):
        if before := [old for rows in passed for old in rows if old.value == row.value]:
            found |= {fall.figure: fall for fall in (*_acceptance(before, row), *_speed(before, row))}
    return sorted(found.values(), key=lambda fall: fall.figure)


def _acceptance(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    rates, rate = [old.measures.acceptance_rate or 0 for old in before], row.measures.acceptance_rate
    stopped_drafting = rate is None and row.measures.tokens_per_second is not None
    is_telling = _has_enough_drafts(before[-1]) and (stopped_drafting or (rate is not None and _has_enough_drafts(row)))
    if is_telling and (rate or 0) <= min(min(rates) * _ACCEPTANCE_KEPT, min(rates) - _ACCEPTANCE_LOST):
        yield Fall(figure="acceptance_rate", value=row.value, before=rates[-1], now=rate)


def _has_enough_drafts(row: ValueRow) -> bool:
    return row.drafts is None or row.drafts >= _FEWEST_DRAFTS


def _speed(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    speeds, speed = [each for old in before if (each := old.measures.tokens_per_second)], row.measures.tokens_per_second
    waits, wait = [each for old in before if (each := old.measures.ttft_seconds)], row.measures.ttft_seconds
    is_timed = (row.seconds or 0) - (wait or 0) >= _SHORTEST_TIMED
    if speeds and speed and is_timed and speed <= min(speeds) * _SPEED_KEPT:
        yield Fall(figure="tokens_per_second", value=row.value, before=speeds[-1], now=speed)
    if waits and wait and wait >= max(max(waits) * _FIRST_TOKEN_TIMES, max(waits) + _FIRST_TOKEN_SECONDS):
        yield Fall(figure="ttft_seconds", value=row.value, before=waits[-1], now=wait)
