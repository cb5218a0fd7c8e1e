"""Finds a marked fall in acceptance or speed, between runs on like hardware.

A figure has fallen if it is far worse than in each of the last few runs. So one noisy night is no baseline.
"""

from collections.abc import Iterator, Sequence

from harness.records.result import Finding, ValueRow
from harness.records.suite import Fall

RECENT = 3  # runs
_FEWEST_DRAFTS = 8  # fewer could all be rejected by chance
_ACCEPTANCE_KEPT, _ACCEPTANCE_LOST = 2 / 3, 0.1  # it must fall below this share, and by this much
_SPEED_KEPT = 0.7
_FIRST_TOKEN_TIMES, _FIRST_TOKEN_SECONDS = 2, 1  # it must grow by this factor, and by this much
_SHORTEST_TIMED = 0.1  # seconds of a probe; the speed of a shorter one is mostly noise


def falls(earlier: Sequence[Finding], now: Finding) -> list[Fall]:
    """Return each figure that has fallen since the earlier findings, at the largest value where it has."""
    passed = [row for finding in earlier[-RECENT:] for row in finding.tested if row.passes]
    found: dict[str, Fall] = {}
    for row in now.tested:
        before = [old for old in passed if old.value == row.value]
        if row.passes and before:
            for fall in (*_acceptance(before, row), *_speed(before, row), *_first_token(before, row)):
                found[fall.figure] = fall
    return sorted(found.values(), key=lambda fall: fall.figure)


def _acceptance(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    """Yield a fall if far fewer drafts are accepted at a value than in any of the earlier runs' rows for it."""
    rates = [old.measures.acceptance_rate or 0 for old in before]
    rate = row.measures.acceptance_rate
    # With no rate, a server that has generated tokens has stopped drafting.
    is_measured = row.measures.tokens_per_second is not None if rate is None else _has_enough_drafts(row)
    fallen = min(min(rates) * _ACCEPTANCE_KEPT, min(rates) - _ACCEPTANCE_LOST)
    if is_measured and _has_enough_drafts(before[-1]) and (rate or 0) <= fallen:
        yield Fall(figure="acceptance_rate", value=row.value, before=rates[-1], now=rate)


def _has_enough_drafts(row: ValueRow) -> bool:
    return row.drafts is None or row.drafts >= _FEWEST_DRAFTS


def _speed(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    """Yield a fall if tokens come much more slowly at a value than in any of the earlier runs' rows for it."""
    speeds = [old.measures.tokens_per_second for old in before if old.measures.tokens_per_second]
    speed = row.measures.tokens_per_second
    is_timed = (row.seconds or 0) - (row.measures.ttft_seconds or 0) >= _SHORTEST_TIMED
    if speeds and speed and is_timed and speed <= min(speeds) * _SPEED_KEPT:
        yield Fall(figure="tokens_per_second", value=row.value, before=speeds[-1], now=speed)


def _first_token(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    """Yield a fall if the first token takes much longer at a value than in any of the earlier runs' rows for it."""
    waits = [old.measures.ttft_seconds for old in before if old.measures.ttft_seconds]
    wait = row.measures.ttft_seconds
    if waits and wait and wait >= max(max(waits) * _FIRST_TOKEN_TIMES, max(waits) + _FIRST_TOKEN_SECONDS):
        yield Fall(figure="ttft_seconds", value=row.value, before=waits[-1], now=wait)
