"""Finds a first failure: a predicted limit, then the rungs, then enough passes to say that there is none."""

from collections.abc import Sequence

from harness.records.problem import Purpose
from harness.search import confirm, hints, prices, shape
from harness.search.evidence import Evidence
from harness.search.model import NextProbe
from harness.search.noisy import is_open

# These cover all but an eighth of the stretch between a passing rung and one that vLLM refuses.
_TRIES_BELOW_REFUSAL = 3
# On a server axis a value gets this many passes while its server is up, and more as long as they are cheap.
_LEAST_PASSES, _MOST_PASSES, _CHEAP = 4, 12, 0.1  # the last is in boots, for all of them


def while_it_is_up(evidence: Evidence) -> NextProbe | None:
    """Where each value has its own server, collect its passes now instead of booting it again later."""
    last = evidence.last
    if not (evidence.problem.needs_boot and evidence.live and last) or evidence.per_boot or evidence.fails[last.value]:
        return None
    affordable = int(_CHEAP / prices.pass_in_boots(evidence, last.value, floor=1e-3))
    wanted = (
        0
        if evidence.certain
        else _LEAST_PASSES
        if evidence.steady
        else min(max(affordable, _LEAST_PASSES), _MOST_PASSES)
    )
    more = 0 < evidence.passes_on_live_boot(last.value) < max(wanted, evidence.problem.repeats)
    return NextProbe(last.value, Purpose.REPEAT) if more and is_open(evidence, last.value) else None


def try_limit(evidence: Evidence) -> NextProbe | None:
    """Try a predicted edge on the first server: the value below it while fresh, the lower rungs, then the edge."""
    usable = (hint for hint in hints.in_play(evidence) if not evidence.blocked & {hint.above, hint.at_most})
    hint = None if evidence.all_failures else next(usable, None)
    if hint is None:
        return None
    if not evidence.passes[hint.above]:
        return NextProbe(hint.above, Purpose.HINT)
    free = () if evidence.problem.needs_boot or evidence.problem.accumulates else evidence.problem.rungs
    lower = next((rung for rung in free if rung < hint.above and evidence.untried(rung)), None)
    if lower is not None:
        return NextProbe(lower, Purpose.RUNG)
    return confirm.before_failing(evidence, NextProbe(hint.at_most, Purpose.HINT))


def climb(evidence: Evidence) -> NextProbe | None:
    """Try rungs until one fails that has never passed. Without such a one, give every rung its repeats."""
    problem = evidence.problem
    for rung in _versions_to_try(evidence) if problem.versions else _rungs_to_try(evidence):
        if evidence.untried(rung):
            trial = NextProbe(rung, Purpose.RUNG)
            return trial if problem.scan or evidence.failures else confirm.before_failing(evidence, trial)
    if evidence.wanted and not problem.scan:
        return None
    clean = (rung for rung in problem.rungs if not evidence.fails[rung] and rung not in evidence.blocked)
    least = min(clean, key=evidence.passes.__getitem__, default=None)
    if least is not None and evidence.passes[least] < problem.repeats:
        return NextProbe(least, Purpose.REPEAT, fresh=evidence.per_boot)
    return None


def rest_of_rungs(evidence: Evidence) -> NextProbe | None:
    """Where every rung is asked for, try those that the boundary did not need. Another bug may show only there."""
    rungs = reversed(evidence.problem.rungs) if evidence.problem.every_rung else ()
    met = {failure.value for failure in evidence.all_failures}
    return next((NextProbe(rung, Purpose.RUNG) for rung in rungs if evidence.untried(rung) and rung not in met), None)


def clear_known_failure(evidence: Evidence) -> NextProbe | None:
    """Where an earlier run failed and nothing has now, pass there as often and on as many boots as its rate needs."""
    known = evidence.problem.known
    if known is None or evidence.wanted or known.value in evidence.blocked:
        return None
    here, passes = evidence.passes_on_live_boot(known.value), evidence.passes_by_value.get(known.value, [])
    wanted = 1 if evidence.problem.accumulates else known.passes
    full = {seen.boot for seen in passes if sum(each.boot == seen.boot for each in passes) >= wanted}
    if len(full) >= (known.boots if evidence.problem.can_restart else 1):
        return None
    return NextProbe(known.value, Purpose.REPEAT, fresh=here >= wanted)


def around_blocked_end(evidence: Evidence) -> NextProbe | None:
    """Try values next to an end rung that cannot answer, or all up to the next rung would stay unseen."""
    rungs, answered = evidence.problem.rungs, evidence.passing_values | evidence.failing_values
    if not answered or evidence.problem.scan or evidence.problem.versions:
        return None
    if evidence.failures:
        # All that answered has failed, and a passing value may lie just below.
        known = min(answered)
        ends = [value for value in evidence.blocked if value < known and evidence.fails[known]]
    else:
        # The longest length that a server takes is a rung already. Each of these values costs a boot.
        known = max(answered)
        tries = {seen.value for seen in evidence.observations} - set(rungs)
        worth_it = evidence.problem.needs_boot and len(tries) < _TRIES_BELOW_REFUSAL and not evidence.troubled
        ends = [value for value in evidence.blocked if value > known and worth_it]
    end = min(ends, key=lambda value: abs(value - known), default=known)
    return NextProbe((known + end) // 2, Purpose.BISECT) if abs(known - end) > 1 else None


def _rungs_to_try(evidence: Evidence) -> Sequence[int]:
    """Return every rung or, once there is one rising edge, those below it that cost no boot or lie inside it."""
    problem, solid = evidence.problem, evidence.failing_values - evidence.passing_values
    if not evidence.wanted or problem.scan or not solid:
        return problem.rungs
    if evidence.mixed:
        return problem.rungs if solid.isdisjoint(problem.rungs) else ()
    edges = shape.edges(shape.runs(evidence))
    if len(edges) == 1 and edges[0].step > 0:
        costly = problem.needs_boot or problem.accumulates
        return [
            rung for rung in problem.rungs if rung < edges[0].fails_at and (rung > edges[0].passes_at or not costly)
        ]
    return problem.rungs


def _versions_to_try(evidence: Evidence) -> Sequence[int]:
    """Return the two ends that start. If they differ, bisection takes over; if not, every version is tried."""
    usable = [rung for rung in evidence.problem.rungs if rung not in evidence.blocked]
    # One that dies at boot is stepped over, until it is known that nothing else fails.
    booting = [rung for rung in usable if not (evidence.fails[rung] and evidence.example and evidence.example.at_boot)]
    ends = [*booting[:1], *booting[-1:]]
    return ends if evidence.wanted and shape.edges(shape.runs(evidence)) else [*ends, *usable]
