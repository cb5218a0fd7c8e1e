"""Closes one edge, and repeats its passing side until that can be believed."""

from itertools import pairwise
from math import gcd

from harness.search import chance, hints, prices, probability, shape
from harness.search.evidence import Evidence
from harness.search.model import Hint, Purpose, Trial
from harness.search.shape import Edge

# Between two values that cannot be tested, others are tried only while few have been lost this way, or
# the whole stretch is short (a draft may take only the multiples of some k).
_FEW_BLOCKED = 8
_SHORT_STRETCH = 16


def close(evidence: Evidence, edge: Edge) -> Trial | None:
    """The next trial that this edge needs, if any."""
    value = _inside(evidence, edge)
    if value is None and not (evidence.mixed and probability.confidence(evidence, edge) < chance.CONFIDENCE_BY_CHANCE):
        return _top_up(evidence, edge, free=evidence.is_live_at(edge.passes_at) or _boot_to_come(evidence, edge))
    if edge.step > 0 and not evidence.mixed and not _blocked_inside(evidence, edge):
        hint = next(iter(hints.in_play(evidence)), None)
        if trial := _follow(evidence, edge, hint) if hint else hints.sweep(evidence, edge.passes_at, edge.fails_at):
            return trial

    if trial := _by_belief(evidence, edge):
        return trial
    if value is None:
        return repeat(evidence, edge.passes_at)
    return advance(evidence, edge, Trial(value, Purpose.BISECT))


def _by_belief(evidence: Evidence, edge: Edge) -> Trial | None:
    """Any pass may have been luck, so the best value to try may lie among those that have passed.

    Until luck has been seen, the search goes back only where that is free of boots and likelier than not.
    """
    if not evidence.mixed and (
        evidence.problem.needs_boot or evidence.problem.midpoint or evidence.problem.accumulates
    ):
        return None
    stretches = probability.stretches(evidence, edge)
    best = probability.quantile(stretches, prices.risk(evidence, edge.passes_at))
    likely = best if evidence.mixed else probability.quantile(stretches, 0.5)
    if (likely - edge.passes_at) * edge.step <= 0:
        return None if best in evidence.blocked else _again_or_new(evidence, best)
    usable = evidence.mixed and best != edge.fails_at and not _blocked_inside(evidence, edge)
    return Trial(best, Purpose.BISECT) if usable else None


def _follow(evidence: Evidence, edge: Edge, hint: Hint) -> Trial | None:
    """The hint's passing end first, since that costs nothing if it is right; then the stretch that it names."""
    start, end = max(hint.above, edge.passes_at), min(hint.at_most, edge.fails_at)
    if trial := hints.sweep(evidence, start, end):
        return trial
    if edge.passes_at < start:
        return Trial(start, Purpose.HINT)
    value = min(start + _step(evidence, start, end - start), end, edge.fails_at - 1)
    return advance(evidence, edge, Trial(value, Purpose.HINT)) if value > start else None


def advance(evidence: Evidence, edge: Edge, trial: Trial) -> Trial:
    """If this trial fails it may end the search, and coming back for more passes would then cost a boot."""
    between = range(edge.passes_at + edge.step * evidence.problem.tolerance, trial.value, edge.step)
    if evidence.mixed or evidence.problem.needs_boot or not all(value in evidence.blocked for value in between):
        return trial
    would_be = Edge(edge.passing, (trial.value, *(value for value in edge.failing if value != trial.value)))
    return trial if _boot_to_come(evidence, would_be) else _top_up(evidence, would_be, free=True) or trial


def _boot_to_come(evidence: Evidence, edge: Edge) -> bool:
    """Whether a server that the passing side can share will be booted anyway, to look beyond the edge."""
    return not evidence.problem.needs_boot and value_beyond(evidence, edge) is not None


def _step(evidence: Evidence, start: int, width: int) -> int:
    return max(round(width * prices.risk(evidence, start)), evidence.problem.tolerance)


def is_closed(evidence: Evidence, edge: Edge) -> bool:
    return _inside(evidence, edge) is None


def repeat(evidence: Evidence, value: int) -> Trial | None:
    if value in evidence.blocked or evidence.passes[value] >= max(chance.MOST_PASSES, evidence.problem.repeats):
        return None
    return Trial(value, Purpose.REPEAT, fresh=evidence.per_boot)


def _top_up(evidence: Evidence, edge: Edge, free: bool) -> Trial | None:
    """Passes beyond `repeats` are bought only where they are free of boots."""
    if evidence.passes[edge.passes_at] < evidence.problem.repeats:
        return repeat(evidence, edge.passes_at)
    if not free or evidence.per_boot or (evidence.example and evidence.example.certain):
        return None
    to_come = max(0, 2 - evidence.fails[edge.fails_at])
    sure = probability.confidence(evidence, edge, to_come) >= chance.CONFIDENCE
    return None if sure else repeat(evidence, edge.passes_at)


def _again_or_new(evidence: Evidence, value: int) -> Trial | None:
    return Trial(value, Purpose.BISECT) if evidence.untried(value) else repeat(evidence, value)


def _blocked_inside(evidence: Evidence, edge: Edge) -> list[int]:
    low, high = sorted((edge.passes_at, edge.fails_at))
    return sorted((value for value in evidence.blocked if low < value < high), reverse=edge.step < 0)


def _inside(evidence: Evidence, edge: Edge) -> int | None:
    """The best value to try between the two sides, stepping around those that cannot be tested."""
    start, end = edge.passes_at, edge.fails_at
    blocked = _blocked_inside(evidence, edge)
    gaps = list(pairwise([start, *blocked, end]))
    if len(blocked) >= _FEW_BLOCKED and abs(blocked[-1] - blocked[0]) > _SHORT_STRETCH:
        gaps = [gaps[0], gaps[-1]]
    near, far = max(gaps, key=lambda gap: abs(gap[1] - gap[0]))
    width = abs(far - near)
    if width == 1 or abs(end - start) <= evidence.problem.tolerance:
        return None
    return near + edge.step * min(width // 2 if blocked else _step(evidence, start, width), width - 1)


_SMALLEST_BLOCK = 4  # vLLM's block, tile and chunk sizes are all multiples of this


def value_beyond(evidence: Evidence, edge: shape.Edge) -> int | None:
    """The next value to try past an edge, if any."""
    unwanted = bool(evidence.failures) and not evidence.wanted
    # Once it is known to be scattered there is no more to learn, and a period has no end of further edges.
    if edge.step < 0 or evidence.mixed or unwanted or evidence.problem.versions or len(shape.runs(evidence)) > 2:
        return None
    first, top = edge.fails_at, evidence.problem.rungs[-1]
    if first >= top or evidence.problem.accumulates or hints.explains(evidence, first):
        return None
    candidates = [first + 1, top] if _may_be_narrow(evidence, first) else [top]
    return next(filter(evidence.untried, candidates), None)


def _may_be_narrow(evidence: Evidence, first: int) -> bool:
    """Bisection that only ever passed suggests a window that a rung hit by luck; failures on a grid, a period."""
    rungs = evidence.problem.rungs
    on_a_rung = first in rungs and first - 1 not in rungs
    grid = gcd(*(value - first for value in evidence.failing_values if value > first))
    return evidence.problem.tolerance == 1 and (on_a_rung or (grid > 0 and grid % _SMALLEST_BLOCK == 0))
