"""A boundary claims that all smaller values pass and all larger ones fail. This tries the likeliest exceptions."""

from itertools import pairwise
from math import gcd

from harness.records.problem import Purpose
from harness.search import confirm, hints, shape
from harness.search.evidence import Evidence
from harness.search.model import NextProbe
from harness.search.noisy import is_open

_SMALLEST_BLOCK = 4  # vLLM's block, tile and chunk sizes are all multiples of this
_SHORTEST_PERIOD, _COMMON_PERIOD = 16, 256
_RUN_PASSES = 4  # a failure that has come twice in two tries gives this many passes in a row under 1% of the time


def one_period_away(evidence: Evidence, edge: shape.Edge) -> NextProbe | None:
    """Return a probe a whole period into the passing side of a lone edge. It fails only if the failure is periodic."""
    problem = evidence.problem
    room = abs(edge.fails_at - problem.rungs[0 if edge.step > 0 else -1])
    if not _is_lone(evidence, edge) or problem.needs_boot or problem.scan or room < _SHORTEST_PERIOD:
        return None
    # Periods are block sizes, and any power of two divides a larger one. The periods may not start at the first rung.
    longest = 2 ** (room.bit_length() - 1)
    values = (edge.fails_at - edge.step * period for period in (longest, min(longest, _COMMON_PERIOD)))
    outside_bracket = (value for value in values if (edge.passes_at - value) * edge.step > 0)
    return next((NextProbe(value, Purpose.BEYOND) for value in outside_bracket if evidence.untried(value)), None)


def beyond(evidence: Evidence, edge: shape.Edge) -> NextProbe | None:
    """Return the next probe above a lone edge, if any. Each costs a boot, so a predicted edge gets none."""
    first, top = edge.fails_at, evidence.problem.rungs[-1]
    if not _is_lone(evidence, edge) or edge.step < 0 or first >= top:
        return None
    values = [first + 1, top] if _may_be_narrow(evidence, first) else [top]
    return next((NextProbe(value, Purpose.BEYOND) for value in values if evidence.untried(value)), None)


def passes_above_failures(evidence: Evidence, runs: list[shape.Run]) -> NextProbe | None:
    """Repeat the passes above a failure. They show a window, or that small values fail, unless they were luck."""
    problem = evidence.problem
    if problem.versions and len(runs) == 2:  # a fix; bisection and confirmation give its passes their boots
        return None
    own_boots = (problem.needs_boot or problem.accumulates) and shape.period(runs) is None
    for run in (run for run in runs[1:] if not run.failing and is_open(evidence, run.values[-1])):
        value = run.values[-1]
        if own_boots and sum(map(evidence.boots_passed, run.values)) < confirm.boots_to_pass(evidence):
            return NextProbe(value, Purpose.REPEAT, fresh=True)
        needed = problem.repeats if evidence.per_boot or evidence.certain else max(problem.repeats, _RUN_PASSES)
        if sum(evidence.passes[each] for each in run.values) < needed:
            return NextProbe(value, Purpose.REPEAT, fresh=evidence.per_boot)
    return None


def on_a_boot_that_fails(evidence: Evidence, runs: list[shape.Run]) -> NextProbe | None:
    """Check that the passes above a failure were not all on immune boots, by failing on a boot that gave one."""
    seen = evidence.observations
    failing_boots = {seen[failure.index].boot for failure in evidence.failures}
    if evidence.problem.needs_boot or evidence.per_boot:
        return None
    for failing, run in pairwise(runs):
        if run.failing or any(p.boot in failing_boots for v in run.values for p in evidence.passes_by_value[v]):
            continue
        value = failing.values[-1] if any(map(evidence.passes_on_live_boot, run.values)) else run.values[0]
        if is_open(evidence, value):
            return NextProbe(value, Purpose.REPEAT)
    return None


def _is_lone(evidence: Evidence, edge: shape.Edge) -> bool:
    """Return True for the only edge of a wanted failure, if nothing predicted it."""
    problem = evidence.problem
    unordered = problem.versions or problem.accumulates or len(shape.runs(evidence)) > 2
    return evidence.wanted and not unordered and not hints.explains(evidence, edge.fails_at)


def _may_be_narrow(evidence: Evidence, first: int) -> bool:
    """Bisection that only ever passed suggests a window that a rung hit by luck; failures on a grid, a period."""
    rungs = evidence.problem.rungs
    on_a_rung = first in rungs and first - 1 not in rungs
    grid = gcd(*(value - first for value in evidence.failing_values if value > first))
    return evidence.problem.tolerance == 1 and (on_a_rung or (grid > 0 and grid % _SMALLEST_BLOCK == 0))
