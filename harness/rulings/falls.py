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
    """Return each figure that is far worse now than in the last few runs: acceptance, speed or time to first token.

    Figures are compared at each value of the axis that passed both then and now. Each figure is returned once, at the
    largest value where it is worse.
    """
    earlier_passing_rows = [row for finding in earlier[-RECENT:] for row in finding.tested if row.passes]
    fall_by_figure: dict[str, Fall] = {}
    for row in now.tested:
        before = [old for old in earlier_passing_rows if old.value == row.value]
        if row.passes and before:
            for fall in (*_acceptance(before, row), *_speed(before, row), *_first_token(before, row)):
                fall_by_figure[fall.figure] = fall
    return sorted(fall_by_figure.values(), key=lambda fall: fall.figure)


def _acceptance(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    """Yield a fall if speculation's acceptance rate in `row` is far below that in each of the rows `before`.

    All the rows are for one value of the axis, and those `before` come from earlier runs, the latest last.
    """
    rates = [old.measures.acceptance_rate or 0 for old in before]
    rate = row.measures.acceptance_rate
    # A server that has generated tokens and has no rate has stopped drafting, which counts as a rate of 0.
    has_generated = row.measures.tokens_per_second is not None
    is_measured = has_generated if rate is None else _has_enough_drafts(row)
    threshold = min(min(rates) * _ACCEPTANCE_KEPT, min(rates) - _ACCEPTANCE_LOST)
    if is_measured and _has_enough_drafts(before[-1]) and (rate or 0) <= threshold:
        yield Fall(figure="acceptance_rate", value=row.value, before=rates[-1], now=rate)


def _has_enough_drafts(row: ValueRow) -> bool:
    return row.drafts is None or row.drafts >= _FEWEST_DRAFTS


def _speed(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    """Yield a fall if `row` has far fewer tokens per second than each earlier run's row for that value (`before`)."""
    speeds = [old.measures.tokens_per_second for old in before if old.measures.tokens_per_second]
    speed = row.measures.tokens_per_second
    is_long_enough_to_time = (row.seconds or 0) - (row.measures.ttft_seconds or 0) >= _SHORTEST_TIMED
    if speeds and speed and is_long_enough_to_time and speed <= min(speeds) * _SPEED_KEPT:
        yield Fall(figure="tokens_per_second", value=row.value, before=speeds[-1], now=speed)


def _first_token(before: list[ValueRow], row: ValueRow) -> Iterator[Fall]:
    """Yield a fall if `row` waits far longer for the first token than each earlier run's row for that value."""
    waits = [old.measures.ttft_seconds for old in before if old.measures.ttft_seconds]
    wait = row.measures.ttft_seconds
    if waits and wait and wait >= max(max(waits) * _FIRST_TOKEN_TIMES, max(waits) + _FIRST_TOKEN_SECONDS):
        yield Fall(figure="ttft_seconds", value=row.value, before=waits[-1], now=wait)
