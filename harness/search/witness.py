"""Probes that only check on the server, so that a failure which shows late is blamed on the right probe."""

from harness.records.problem import Purpose
from harness.search import prices
from harness.search.answer import best_answer
from harness.search.blame import MOST_LAG, NEXT_PROBE, Reach, Timeline, is_one_edge
from harness.search.evidence import Evidence
from harness.search.model import NextProbe, Score, Verdict
from harness.search.shape import Edge

_CHEAP = 0.2  # boots, for one pass
_LUCK = 0.03
_UNLIKELY_RUN = 50  # passes alone narrow a true bracket by this factor once in as many times


def owed(evidence: Evidence) -> NextProbe | None:
    """Return the next witness of a pass that is still within a longer reach, before anything else is decided."""
    timeline = evidence.timeline
    if not evidence.live or evidence.last is None or evidence.last.outcome != Score.PASS:
        return None
    if timeline.reach != NEXT_PROBE:
        return _witness(evidence, idle=timeline.reach.seconds) if timeline.waiting else None
    return _witness(evidence) if _tests_lag(evidence) else None


def before(evidence: Evidence, step: NextProbe | Verdict) -> NextProbe | None:
    """Return the witness that must follow the last pass before this step is taken, if one must.

    Until something has failed, a server is also left idle for a while before it is given up, since an engine can die
    some seconds after its last reply.
    """
    last, problem = evidence.last, evidence.problem
    if not evidence.live or last is None or last.outcome != Score.PASS:
        return None
    leaves = isinstance(step, Verdict) or step.fresh or not evidence.is_live_at(step.value)
    if leaves and problem.linger and not evidence.all_failures and not last.idle:
        return _witness(evidence, idle=problem.linger)
    if last.purpose == Purpose.WITNESS:
        return None
    if isinstance(step, NextProbe) and not leaves:
        same = (step.value, step.span) == (last.value, last.span)
        # Where a failure shows in its own probe, any next probe does for a witness.
        if same or step.replay is not None or evidence.kills_at_once:
            return None
    return _witness(evidence)


def recheck(evidence: Evidence, edge: Edge, trial: NextProbe | None) -> NextProbe | None:
    """Try a side of an open edge again before `trial` narrows it, where there is reason to doubt that side.

    An edge that moves, a lucky pass, a stray failure or an error that surfaces late then shows before more boots are
    spent on a wrong bracket.
    """
    problem = evidence.problem
    if (
        trial is None
        or trial.purpose != Purpose.BISECT
        or problem.midpoint
        or problem.needs_boot
        or problem.accumulates
    ):
        return trial
    on_this_boot = [
        seen for seen in evidence.observations if evidence.live and seen.boot == evidence.observations[-1].boot
    ]
    bisected = [seen.value for seen in on_this_boot if seen.purpose == Purpose.BISECT]
    if bisected:
        shrunk = abs(edge.fails_at - bisected[0]) / abs(edge.fails_at - edge.passes_at)
        unlikely = shrunk > _UNLIKELY_RUN and evidence.fails[edge.fails_at] == 1 and not evidence.steady
        return NextProbe(edge.fails_at, Purpose.RECHECK) if unlikely else trial
    if prices.pass_in_boots(evidence, edge.passes_at) > _CHEAP:
        return trial
    is_first = not (on_this_boot or evidence.steady or evidence.passed_fresh(edge.passes_at))
    answer = best_answer(evidence)
    maybe_luck = answer.passes_at == edge.passes_at and answer.posterior.of_luck(edge.passes_at) > _LUCK
    return NextProbe(edge.passes_at, Purpose.RECHECK) if is_first or maybe_luck else trial


def _tests_lag(evidence: Evidence) -> bool:
    """Return True while a rechecked value could be the late cause of every failure so far."""
    seen = evidence.observations
    recent = [each for each in seen[-MOST_LAG:] if each.boot == seen[-1].boot]
    if not any(each.purpose == Purpose.RECHECK for each in recent):
        return False
    return is_one_edge(Timeline(evidence.problem, seen, Reach(MOST_LAG)), evidence.failures)


def _witness(evidence: Evidence, idle: float = 0) -> NextProbe:
    assert evidence.last is not None
    anchor = None if evidence.problem.needs_boot else evidence.anchor
    return NextProbe(evidence.last.value if anchor is None else anchor, Purpose.WITNESS, idle=idle)
