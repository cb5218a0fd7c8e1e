"""The search from start to end: find a failure, close in on its edge, and confirm both sides.

While each value has only passed or only failed, the search bisects. Once one has done both, it weighs every way in
which a fault can vary (`explanations.py`), and sends the probes that tell them apart (`noisy.py`).
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from harness.base.terms import Conclusion
from harness.records.problem import Problem, Purpose
from harness.search import bisection, confirm, cumulative, ends, extent, hints, ladder, noisy, shape, verdicts, witness
from harness.search.answer import Answer, best_answer
from harness.search.evidence import Evidence
from harness.search.model import MOST_WASTED, Failed, NextProbe, Score, ScoredProbe, Verdict

# Trouble that comes and goes is counted over this many observations.
_RECENT = 20
_PROBES_A_BOOT = 40  # bounds a search whose probes never cost a boot


def decide(problem: Problem, observations: Sequence[ScoredProbe], live: bool) -> NextProbe | Verdict:
    """Return the next trial, or the verdict. `live` says that the last observation's server is still up."""
    evidence = Evidence(problem, observations, live)
    if trial := witness.owed(evidence):
        return trial
    step = (
        _stop_at_first_failure(evidence)
        or _give_up(evidence)
        or ladder.while_it_is_up(evidence)
        or ladder.try_limit(evidence)
        or ladder.climb(evidence)
        or ends.find(evidence)
        or ladder.around_blocked_end(evidence)
        or ladder.clear_known_failure(evidence)
        or _pin_down(evidence)
        or ladder.rest_of_rungs(evidence)
        or verdicts.conclude(evidence)
    )
    if isinstance(step, NextProbe):
        step = _out_of_budget(evidence, step) or replace(step, fresh=step.fresh or problem.accumulates)
    return witness.before(evidence, step) or step


def _stop_at_first_failure(evidence: Evidence) -> Verdict | None:
    if evidence.problem.first_failure and evidence.wanted:
        return verdicts.cut_short(evidence, "it was asked to stop at the first failure")
    return None


def _give_up(evidence: Evidence) -> Verdict | None:
    """Stop where more boots would only repeat trouble that has nothing to do with the axis."""
    shared = not evidence.problem.needs_boot
    observations = evidence.observations

    def is_trouble(seen: ScoredProbe) -> bool:
        return seen.outcome == Score.LOST or (shared and seen.at_boot)

    troubles = list(takewhile(is_trouble, reversed(observations)))
    if troubles and all(seen.at_boot for seen in observations) and shared:
        last, index = troubles[0], len(observations) - 1
        if last.outcome == Score.SKIP:
            return Verdict(Conclusion.INCONCLUSIVE, reason="the server could not be started", blocked=True)
        if last.outcome == Score.FAIL and sum(seen.signature == last.signature for seen in troubles) > 1:
            if not last.wanted:
                return Verdict(Conclusion.INCONCLUSIVE, reason="a different failure stops the server at boot")
            failure = Failed(last.value, index, last.signature, fresh=True, seed=last.seed, cause=index)
            return Verdict(Conclusion.ALWAYS_FAILS, confirmed=True, failure=failure, failures=2, trials=2, boots=(2, 2))
    if troubles and not evidence.problem.can_restart and troubles[0].trouble:  # another wait would end as that one did
        return replace(verdicts.cut_short(evidence, "the server did not come back"), blocked=True)
    lost = sum(map(is_trouble, observations[-_RECENT:]))
    if len(troubles) >= MOST_WASTED or (troubles and lost >= 2 * MOST_WASTED):
        return replace(verdicts.cut_short(evidence, "the server was lost too often"), blocked=True)
    return None


def _out_of_budget(evidence: Evidence, trial: NextProbe) -> Verdict | None:
    """Stop once the search has spent its spare boots, which are those that its rungs did not need."""
    problem = evidence.problem
    if not evidence.failures or trial.purpose == Purpose.RUNG:
        return None
    if trial.fresh or not evidence.is_live_at(trial.value):
        spent = spare_boots_used(problem, evidence.observations) >= problem.spare_boots
    else:
        repeats = 2 * len(problem.rungs) * problem.repeats
        spent = len(evidence.observations) >= repeats + _PROBES_A_BOOT * problem.spare_boots
    reason = "the search reached its limit of boots and probes; --resume gives it as many again"
    return verdicts.cut_short(evidence, reason) if spent else None


def spare_boots_used(problem: Problem, observations: Sequence[ScoredProbe]) -> int:
    """Return how many boots a search has used beyond those that its rungs needed."""
    own_boot = problem.needs_boot or problem.accumulates
    rungs = {
        seen.boot for seen in observations if seen.purpose == Purpose.RUNG and (own_boot or seen.outcome == Score.FAIL)
    }
    return len({seen.boot for seen in observations} - rungs)


def _pin_down(evidence: Evidence) -> NextProbe | Verdict | None:
    if not evidence.failures:
        return None
    return _weigh_noise(evidence) if evidence.mixed else _close_edges(evidence)


def _close_edges(evidence: Evidence) -> NextProbe | None:
    """Bisect every edge, check how far the failing values reach, and confirm the first edge."""
    runs = shape.runs(evidence)
    edges = shape.edges(runs)
    narrowing = (witness.recheck(evidence, edge, bisection.narrow(evidence, edge)) for edge in edges)
    if trial := extent.passes_above_failures(evidence, runs) or next(filter(None, narrowing), None):
        return confirm.before_failing(evidence, trial) if hints.explains(evidence, trial.value) else trial
    if not evidence.wanted:
        return None
    answer = best_answer(evidence)
    expected = confirm.once_reproduced(evidence, answer)
    further = (extent.one_period_away(evidence, edges[-1]) or extent.beyond(evidence, edges[-1])) if edges else None
    passing = _for_passing_side(evidence, answer)
    if passing and passing.fresh and evidence.live and not evidence.problem.needs_boot:
        # This server is about to be stopped anyway, so a failure on it costs nothing.
        passing = further or (
            NextProbe(answer.fails_at, Purpose.REPEAT) if evidence.example and evidence.example.fatal else passing
        )
    trial = (
        extent.on_a_boot_that_fails(evidence, runs)
        or passing
        or confirm.repeat_on_live_server(evidence, expected)
        or further
        or (None if confirm.is_probable(evidence, expected) else noisy.most_telling(evidence, answer))
        or _for_failing_side(evidence, answer)
    )
    is_leaving = trial is None or trial.fresh
    return (confirm.whole_edge(evidence, answer) if is_leaving else None) or trial


def _weigh_noise(evidence: Evidence) -> NextProbe | Verdict | None:
    """Tell the explanations apart until one answer is probable, and then confirm it."""
    if not evidence.wanted and len(evidence.failures) > 1:
        return None
    if trial := noisy.second_failure(evidence):
        return trial
    answer = best_answer(evidence)
    if step := cumulative.check(evidence, answer):
        return step
    settled = confirm.is_closed(evidence, answer) and confirm.is_probable(evidence, answer)
    return (
        (None if settled else noisy.most_telling(evidence, answer))
        or noisy.foot_of_band(evidence, answer)
        or _for_passing_side(evidence, answer)
        or noisy.same_prompt(evidence, answer)
        or _for_failing_side(evidence, answer)
    )


def _for_passing_side(evidence: Evidence, answer: Answer) -> NextProbe | None:
    return confirm.sendable(evidence, answer, confirm.passing_side(evidence, answer))


def _for_failing_side(evidence: Evidence, answer: Answer) -> NextProbe | None:
    return confirm.sendable(evidence, answer, confirm.failing_side(evidence, answer))
