"""Phase 2: close the gap between the passing and the failing values.

While each value has only passed or only failed, this is bisection, led by hints and prices. Once one has done both, no
single outcome can be trusted, and each probe is the one that best tells the possible answers apart.
"""

from harness.records.problem import Hint, Purpose
from harness.search import hints, prices
from harness.search.confidence import rules
from harness.search.confidence.answer import best_answer
from harness.search.evidence.tally import Evidence
from harness.search.evidence.values import Edge
from harness.search.phases import cumulative, extent, luck, noisy
from harness.search.probes import NextProbe
from harness.search.verdicts import Verdict

# The passing side is tried again if that costs under this many boots, and it is more likely than this to be luck.
_CHEAP, _LUCK = 0.2, 0.03
_UNLIKELY_RUN = 50  # passes alone narrow a true bracket by this factor once in as many times


def next_probe(evidence: Evidence) -> NextProbe | Verdict | None:
    """Return the next probe that narrows the answer, or None once it is as narrow as it can be.

    Where a value has both passed and failed, it may return a verdict: that the failure needs earlier traffic.
    """
    if not evidence.failures:
        return None
    if evidence.values.mixed:
        return _weigh(evidence)
    # Passes above a failure come first: if they were luck, their edges are not worth a bisection.
    probe = extent.repeat_surprising_passes(evidence) or _as_explored(evidence) or _bisect_first_open_edge(evidence)
    if probe and hints.explains(evidence, probe.value):  # a prediction says that this probe will fail
        return luck.repeat_before(evidence, probe.value) or probe
    return probe


def _weigh(evidence: Evidence) -> NextProbe | Verdict | None:
    """Narrow the answer where some value has both passed and failed. Return the next probe, a verdict, or None.

    In order: see the failure a second time; test whether it needs earlier traffic, which is the only verdict; send the
    most telling probe until the answer is narrow and probable; and check the passing side of an edge that moves.
    """
    if noisy.is_only_another_bug(evidence):
        return None
    if probe := noisy.second_failure(evidence):
        return probe
    answer = best_answer(evidence)
    # The model has no place for a failure that builds up, so that is ruled out before the model is believed.
    if decision := cumulative.check(evidence, answer):
        return decision
    is_narrow = rules.is_closed(evidence, answer) and rules.is_probable(evidence, answer)
    if not is_narrow and (probe := noisy.most_telling(evidence, answer)):
        return probe
    return noisy.foot_of_band(evidence, answer)


def _as_explored(evidence: Evidence) -> NextProbe | None:
    """Return an untried side of an edge that a recovering server has shown, the passing side first.

    Between the two come the values that would show a period, which cost no boot then.
    Return None if there is none, or if stock servers have disagreed with any of those edges.
    """
    values, edges = evidence.values, evidence.goal.explored or ()
    if any(edge.above in values.failing or edge.at_most in values.passing for edge in edges):
        return None
    for edge in edges:
        periods = evidence.axis.may_fail_before(Edge((edge.above,), (edge.at_most,))) if len(edges) == 1 else []
        tries = {edge.above: Purpose.HINT, **dict.fromkeys(periods, Purpose.BEYOND), edge.at_most: Purpose.HINT}
        if (value := next(filter(values.is_untried, tries), None)) is not None:
            return NextProbe(value, tries[value])
    return None


def _bisect_first_open_edge(evidence: Evidence) -> NextProbe | None:
    """Return a probe for the lowest edge that has an untried value between its two sides, or None if none has.

    A hint is followed first, then a doubtful side is tried again. Otherwise it bisects, nearer to the passing side
    where a failure costs more than a pass.
    """
    for edge in evidence.values.edges:
        risk = prices.risk(evidence, edge.passes_at)
        value = evidence.axis.value_between(evidence.values, edge.passes_at, edge.fails_at, risk)
        if value is not None:
            return _by_hint(evidence, edge) or _recheck(evidence, edge) or NextProbe(value, Purpose.BISECT)
    return None


def _by_hint(evidence: Evidence, edge: Edge) -> NextProbe | None:
    """Return a probe that tests the best guess at where between its two sides an edge lies, or None.

    Without a guess it may be a sweep: one request that generates across the gap, to see where it dies. Guesses are not
    used where small values fail, or where untestable values lie in the gap.
    """
    if edge.direction < 0 or evidence.values.blocked_between(edge.passes_at, edge.fails_at):
        return None
    if inside := hints.in_play(evidence, edge.passes_at, edge.fails_at):
        return _follow(evidence, edge, inside[0])
    return hints.sweep(evidence, edge.passes_at, edge.fails_at)


def _follow(evidence: Evidence, edge: Edge, hint: Hint) -> NextProbe | None:
    """Return a probe that tests a hint, a range in which the edge should lie, or None if no value is left in it.

    A wide range is swept by one long generation, if that is affordable. Otherwise its passing end goes first, since
    that costs no boot if the hint is right, and then the range is bisected.
    """
    start, end = max(hint.above, edge.passes_at), min(hint.at_most, edge.fails_at)
    if sweep := hints.sweep(evidence, start, end):
        return sweep
    if edge.passes_at < start:
        return NextProbe(start, Purpose.HINT)
    distance = evidence.axis.distance(end - start, prices.risk(evidence, start))
    value = min(start + distance, end, edge.fails_at - 1)
    return NextProbe(value, Purpose.HINT) if value > start else None


def _recheck(evidence: Evidence, edge: Edge) -> NextProbe | None:
    """Return a repeat of one side of an edge that is still being bisected, if there is reason to doubt it.

    Before a boot's first bisection, that is the passing side. Later it is the failing side, if it failed only once and
    passes alone have since narrowed the gap more than is likely. A moving edge, a lucky pass, a stray crash or a late
    error then shows before more boots are spent on a wrong gap.
    """
    if not evidence.axis.prefers_passes():
        return None
    boot = evidence.live_boot
    bisected_here = [probe.value for probe in evidence.probes if probe.boot == boot and probe.purpose == Purpose.BISECT]
    if not bisected_here:
        return NextProbe(edge.passes_at, Purpose.RECHECK) if _doubts_passing_side(evidence, edge) else None
    narrowed_by = abs(edge.fails_at - bisected_here[0]) / edge.width
    may_be_stray = evidence.fails[edge.fails_at] == 1 and not evidence.steady
    return NextProbe(edge.fails_at, Purpose.RECHECK) if may_be_stray and narrowed_by > _UNLIKELY_RUN else None


def _doubts_passing_side(evidence: Evidence, edge: Edge) -> bool:
    """Return True if a cheap repeat of the passing value should come before this boot's first bisection."""
    value = edge.passes_at
    if prices.pass_in_boots(evidence, value) > _CHEAP:
        return False
    if not (evidence.live or evidence.steady or evidence.passed_fresh(value)):
        return True  # a device fault may come sooner on a fresh server, and the next one is fresh anyway
    answer = best_answer(evidence)
    return answer.passes_at == value and answer.posterior.of_luck(value) > _LUCK
