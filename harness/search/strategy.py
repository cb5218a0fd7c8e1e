"""The search from start to end: climb the ladder, close each edge, look beyond it, confirm it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from harness.base.terms import Conclusion
from harness.search import bisection, chance, cumulative, hints, shape, verdicts
from harness.search.bisection import value_beyond
from harness.search.evidence import Evidence
from harness.search.model import MOST_WASTED, Failed, Observation, Problem, Purpose, Score, Trial, Verdict

# Each try at confirming costs a boot. Ten find a failure that comes 3 times in 10, 97% of the time.
_MOST_CONFIRMATIONS = 10
# These cover all but an eighth of the stretch between a passing rung and one that vLLM refuses.
_TRIES_BELOW_REFUSAL = 3
# Trouble that comes and goes is counted over this many observations.
_RECENT = 20


def decide(problem: Problem, observations: Sequence[Observation], live: bool) -> Trial | Verdict:
    """The next trial, or the verdict. `live` says that the last observation's server is still up."""
    evidence = Evidence(problem, observations, live)
    step = (
        _enough(evidence)
        or _give_up(evidence)
        or cumulative.check(evidence)
        or _while_it_is_up(evidence)
        or _try_limit(evidence)
        or _climb(evidence)
        or _around_blocked_end(evidence)
        or _pin_down(evidence)
        or verdicts.conclude(evidence)
    )
    if problem.accumulates and isinstance(step, Trial):
        return replace(step, fresh=True)
    return _witness(evidence, step) or step


def _witness(evidence: Evidence, step: Trial | Verdict) -> Trial | None:
    """A value known to pass follows each new pass, so that a stuck engine is blamed on the right probe."""
    last = evidence.last
    if last is None or not evidence.unwitnessed:
        return None
    same = isinstance(step, Trial) and (step.value, step.span) == (last.value, last.span)
    if isinstance(step, Trial) and not step.fresh and (same or step.replay is not None):
        return None
    anchor = None if evidence.problem.needs_boot else evidence.anchor
    return Trial(last.value if anchor is None else anchor, Purpose.WITNESS)


def _enough(evidence: Evidence) -> Verdict | None:
    if evidence.problem.first_failure and evidence.wanted:
        return verdicts.cut_short(evidence, "it was asked to stop at the first failure")
    return None


def _give_up(evidence: Evidence) -> Verdict | None:
    """Stops where more boots would only repeat trouble that has nothing to do with the axis."""
    shared = not evidence.problem.needs_boot
    observations = evidence.observations

    def is_trouble(seen: Observation) -> bool:
        return seen.outcome == Score.LOST or (shared and seen.at_boot)

    troubles = list(takewhile(is_trouble, reversed(observations)))
    if troubles and all(seen.at_boot for seen in observations) and shared:
        last = troubles[0]
        if last.outcome == Score.SKIP:
            return Verdict(Conclusion.INCONCLUSIVE, reason="the server could not be started", blocked=True)
        if last.outcome == Score.FAIL and sum(seen.signature == last.signature for seen in troubles) > 1:
            if not last.wanted:
                return Verdict(Conclusion.INCONCLUSIVE, reason="a different failure stops the server at boot")
            failure = Failed(last.value, len(observations) - 1, last.signature, fresh=True, seed=last.seed)
            return Verdict(Conclusion.ALWAYS_FAILS, confirmed=True, failure=failure, failures=2, trials=2)
    lost = sum(map(is_trouble, observations[-_RECENT:]))
    if len(troubles) >= MOST_WASTED or (troubles and lost >= 2 * MOST_WASTED):
        return replace(verdicts.cut_short(evidence, "the server kept being lost"), blocked=True)
    return None


def _streak(evidence: Evidence) -> int:
    """The passes that clear a value. Any failure will be seen at least twice before the end."""
    if evidence.per_boot or (evidence.example and evidence.example.certain):
        return evidence.problem.repeats
    lucky = evidence.doubtful_passes + sum(evidence.passes[value] for value in evidence.failing_values)
    return max(evidence.problem.repeats, chance.streak_needed(max(len(evidence.failures), 2), lucky))


def _while_it_is_up(evidence: Evidence) -> Trial | None:
    """Where each value has its own server, collects its passes now instead of booting it again later."""
    last = evidence.last
    if not (evidence.problem.needs_boot and evidence.live and last) or evidence.per_boot:
        return None
    if evidence.fails[last.value] or not 0 < evidence.passes[last.value] < _streak(evidence):
        return None
    return bisection.repeat(evidence, last.value)


def _try_limit(evidence: Evidence) -> Trial | None:
    """If a config predicts the boundary, the first server can both pass just below it and die at it."""
    hint = hints.ahead_of_ladder(evidence)
    if hint is None:
        return None
    if not evidence.passes[hint.above]:
        return Trial(hint.above, Purpose.HINT)
    return _toward_failure(evidence, Trial(hint.at_most, Purpose.HINT))


def _toward_failure(evidence: Evidence, trial: Trial) -> Trial:
    """A step up before anything has failed."""
    below = tuple(sorted((value for value in evidence.passing_values if value < trial.value), reverse=True))
    return bisection.advance(evidence, shape.Edge(below, (trial.value,)), trial) if below else trial


def _climb(evidence: Evidence) -> Trial | None:
    """Tries rungs until a failing one follows a passing one. Without that, every rung gets its repeats."""
    problem = evidence.problem
    rungs: Sequence[int] = problem.rungs
    if problem.versions:
        rungs = _versions_to_try(evidence)
    elif evidence.wanted and not problem.scan and len(edges := shape.edges(shape.runs(evidence))) == 1:
        (edge,) = edges
        rungs = [rung for rung in rungs if edge.step < 0 or edge.passes_at < rung < edge.fails_at]
    for rung in rungs:
        if evidence.untried(rung):
            trial = Trial(rung, Purpose.RUNG)
            return trial if problem.scan or evidence.failures else _toward_failure(evidence, trial)
    if evidence.wanted and not problem.scan:
        return None
    clean = (rung for rung in problem.rungs if not evidence.fails[rung] and rung not in evidence.blocked)
    least = min(clean, key=evidence.passes.__getitem__, default=None)
    if least is not None and evidence.passes[least] < problem.repeats:
        return bisection.repeat(evidence, least)
    return None


def _versions_to_try(evidence: Evidence) -> Sequence[int]:
    """The two ends that start. If they differ, bisection takes over; if not, every version is tried."""
    usable = [rung for rung in evidence.problem.rungs if rung not in evidence.blocked]
    # One that dies at boot is stepped over, until it is known that nothing else fails.
    booting = [rung for rung in usable if not (evidence.fails[rung] and evidence.example and evidence.example.at_boot)]
    ends = [*booting[:1], *booting[-1:]]
    return ends if evidence.wanted and shape.edges(shape.runs(evidence)) else [*ends, *usable]


def _around_blocked_end(evidence: Evidence) -> Trial | None:
    """An end rung that cannot answer would leave all the values up to the next rung unseen."""
    rungs, answered = evidence.problem.rungs, evidence.passing_values | evidence.failing_values
    if not answered or evidence.problem.scan:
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
    return Trial((known + end) // 2, Purpose.BISECT) if abs(known - end) > 1 else None


def _pin_down(evidence: Evidence) -> Trial | None:
    if not evidence.failures:
        return None
    first = evidence.failures[0]
    if evidence.mixed and len(evidence.failures) == 1:
        # One failure among passes gives no rate to weigh anything by.
        return bisection.repeat(evidence, first.value)

    runs = shape.runs(evidence)
    # Passes above a failure are a window or small values failing, unless they were luck.
    for run in runs[1:]:
        doubtful = not run.failing and sum(evidence.passes[v] for v in run.values) < _streak(evidence)
        if doubtful and (trial := bisection.repeat(evidence, run.values[-1])):
            return trial
    edges = shape.edges(runs)
    for edge in edges:
        if trial := bisection.close(evidence, edge):
            return trial
    if not evidence.wanted:
        return None
    if edges and (value := value_beyond(evidence, edges[-1])) is not None:
        return Trial(value, Purpose.BEYOND)
    return _confirm(evidence, edges[0].fails_at if edges else None)


def _confirm(evidence: Evidence, value: int | None) -> Trial | None:
    if verdicts.reproduced(evidence, value):
        return None
    value = min(evidence.failing_values) if value is None else value
    tries = sum(seen.purpose == Purpose.CONFIRM and seen.value == value for seen in evidence.observations)
    if tries >= _MOST_CONFIRMATIONS or value in evidence.blocked:
        return None
    seed = next(failure.seed for failure in evidence.failures if failure.value == value)
    return Trial(value, Purpose.CONFIRM, fresh=True, seed=seed)
