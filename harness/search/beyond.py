"""A boundary claims that larger values fail too. This picks the ones that are likeliest not to."""

from math import gcd

from harness.search import hints, shape
from harness.search.evidence import Evidence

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
    grid = gcd(*(value - first for value in +evidence.fails if value > first))
    return evidence.problem.tolerance == 1 and (on_a_rung or (grid > 0 and grid % _SMALLEST_BLOCK == 0))
