"""Closes the gap of one edge, for as long as each value has only passed or only failed."""

from collections.abc import Iterable
from itertools import pairwise

from harness.records.problem import Hint, Purpose
from harness.search import hints, prices
from harness.search.evidence import Evidence
from harness.search.model import NextProbe
from harness.search.shape import Edge

# Between two values that cannot be tested, others are tried only while few have been lost this way, or
# the whole stretch is short (a draft may take only the multiples of some k).
_FEW_BLOCKED = 8
_SHORT_STRETCH = 16


def narrow(evidence: Evidence, edge: Edge) -> NextProbe | None:
    """Return the next trial between the two sides of an edge, or None if it is closed."""
    value = value_between(evidence, edge.passes_at, edge.fails_at)
    if value is None:
        return None
    if edge.step > 0 and not _blocked_between(evidence, edge.passes_at, edge.fails_at):
        hint = next(iter(hints.in_play(evidence, edge.passes_at, edge.fails_at)), None)
        if trial := _follow(evidence, edge, hint) if hint else hints.sweep(evidence, edge.passes_at, edge.fails_at):
            return trial
    return NextProbe(value, Purpose.BISECT)


def value_between(evidence: Evidence, passes_at: int, fails_at: int) -> int | None:
    """Return the best value to try between two, stepping around untestable ones, or None if none is left."""
    blocked = [value for value in _blocked_between(evidence, passes_at, fails_at) if value not in evidence.absent]
    gaps = list(pairwise([passes_at, *blocked, fails_at]))
    if len(blocked) >= _FEW_BLOCKED and abs(blocked[-1] - blocked[0]) > _SHORT_STRETCH:
        gaps = [gaps[0], gaps[-1]]
    if abs(fails_at - passes_at) <= evidence.problem.tolerance:
        return None
    if evidence.absent:
        return middle_build(evidence, gaps)
    near, far = max(gaps, key=lambda gap: abs(gap[1] - gap[0]))
    if (width := abs(far - near)) == 1:
        return None
    step = min(width // 2 if blocked else _step(evidence, passes_at, width), width - 1)
    return near + step if fails_at > passes_at else near - step


def middle_build(evidence: Evidence, gaps: Iterable[tuple[int, int]]) -> int | None:
    """Return the middle one of the builds in the gap that has the most, without those known to be absent."""
    inside = ([value for value in range(min(gap) + 1, max(gap)) if value not in evidence.absent] for gap in gaps)
    builds = max(inside, key=len, default=[])
    return builds[len(builds) // 2] if builds else None


def _follow(evidence: Evidence, edge: Edge, hint: Hint) -> NextProbe | None:
    """Try a hint's passing end first, since that costs nothing if it is right, and then the stretch that it names."""
    start, end = max(hint.above, edge.passes_at), min(hint.at_most, edge.fails_at)
    if trial := hints.sweep(evidence, start, end):
        return trial
    if edge.passes_at < start:
        return NextProbe(start, Purpose.HINT)
    value = min(start + _step(evidence, start, end - start), end, edge.fails_at - 1)
    return NextProbe(value, Purpose.HINT) if value > start else None


def _step(evidence: Evidence, start: int, width: int) -> int:
    return max(round(width * prices.risk(evidence, start)), evidence.problem.tolerance)


def _blocked_between(evidence: Evidence, passes_at: int, fails_at: int) -> list[int]:
    """Return the values between two that cannot be tested, from the passing side."""
    low, high = sorted((passes_at, fails_at))
    return sorted((value for value in evidence.blocked if low < value < high), reverse=fails_at < passes_at)
