"""A boundary claims that all smaller values pass and all larger ones fail. These probes test that claim."""

from itertools import pairwise

from harness.records.problem import Purpose
from harness.search import hints
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe

_STRETCH_PASSES = 4  # a failure that has come twice in two tries gives this many passes in a row under 1% of the time


def try_exception(evidence: Evidence) -> NextProbe | None:
    """Return a probe that may disprove the single edge: a failure on its passing side, or a pass on its failing side.

    Those would show a periodic failure, or a window of failing values. Return None if all such values were tried. It
    can cost a boot, so an edge that lies where it was predicted gets no such probe, unless exploring showed more edges.
    """
    axis, values = evidence.axis, evidence.values
    if len(values.edges) != 1:
        return None
    edge = values.edges[0]
    if hints.explains(evidence, edge.fails_at) and len(evidence.goal.explored or ()) <= 1:
        return None
    untried = filter(values.is_untried, [*axis.may_fail_before(edge), *axis.may_pass_beyond(edge)])
    return next((NextProbe(value, Purpose.BEYOND) for value in untried), None)


def repeat_surprising_passes(evidence: Evidence) -> NextProbe | None:
    """Return a repeat of a value that passed above a failing one, or None once such passes are too many to be luck.

    Where each value has its own server, the stretch of passing values must also pass on several boots, since one boot
    may be immune to the fault.
    """
    axis, passes_needed = evidence.axis, evidence.goal.repeats
    if not (evidence.per_boot or evidence.certain):
        passes_needed = max(passes_needed, _STRETCH_PASSES)
    # Immune boots would not come at even distances, so the passes between periodic failures need no more boots.
    may_be_immune = not axis.shares_server and evidence.values.period is None
    for stretch in axis.surprising_stretches(evidence.values):
        value = stretch.values[-1]
        if not evidence.can_probe(value):
            continue
        if may_be_immune and sum(map(evidence.boots_passed, stretch.values)) < evidence.boots_to_pass:
            return NextProbe(value, Purpose.REPEAT, fresh=True)
        if sum(evidence.passes[each] for each in stretch.values) < passes_needed:
            return NextProbe(value, Purpose.REPEAT, fresh=evidence.per_boot)
    return None


def fail_where_it_passed(evidence: Evidence) -> NextProbe | None:
    """Return a probe that checks that passes above a failure were not all on boots which are immune to it, or None.

    One boot must show both. If the live server gave such a pass, it is sent the failing value below. Otherwise it is
    first sent the passing value. This needs an axis on which one server takes any value.
    """
    if evidence.per_boot or not evidence.axis.shares_server:
        return None
    failing_boots = evidence.boots_of(evidence.failures)
    for below, stretch in pairwise(evidence.values.stretches):
        if stretch.failing:
            continue
        passing_boots = {probe.boot for value in stretch.values for probe in evidence.passes_by_value[value]}
        value = below.values[-1] if evidence.live_boot in passing_boots else stretch.values[0]
        if passing_boots.isdisjoint(failing_boots) and evidence.can_probe(value):
            return NextProbe(value, Purpose.REPEAT)
    return None
