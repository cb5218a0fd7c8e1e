"""A boot's first request is a test of its own. These rules spend it, and show whether a failure must come first."""

from collections.abc import Iterator

from harness.base.terms import Conclusion, Variation
from harness.records.problem import Purpose
from harness.search.evidence.first import USED_BOOTS, USED_PASSES
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe, Score
from harness.search.verdicts import Verdict


def next_probe(evidence: Evidence) -> NextProbe | Verdict | None:
    """Return a probe that one of these rules needs, or the verdict that one value fails and only as a first request."""
    return _on_used_server(evidence) or _try_suspect(evidence) or _settle_lone_value(evidence)


def _try_suspect(evidence: Evidence) -> NextProbe | None:
    """Return a probe of the value that is the likeliest to fail as a first request, unless it has been tried."""
    suspect = evidence.goal.suspect
    if suspect is None or not evidence.values.is_untried(suspect) or evidence.all_failures:
        return None
    return NextProbe(suspect, Purpose.FIRST, fresh=evidence.axis.can_restart)


def _on_used_server(evidence: Evidence) -> NextProbe | None:
    """Return a value that has failed only as a first request, for a live server that has had another request.

    That costs no boot if it passes, and shows that an earlier request disarms the failure. If it fails it costs one.
    So where any request counts, it is sent only if it is the suspect, or has been seen to pass.
    """
    passes, values = evidence.used_passes, evidence.values
    if passes is None or not (evidence.live and evidence.wanted and evidence.axis.can_restart):
        return None
    value = min(values.failing)
    on_this_boot = [probe for probe in evidence.probes if probe.boot == evidence.live_boot]
    if value in values.blocked or (on_this_boot[0].value in values.failing and on_this_boot[0].outcome == Score.PASS):
        return None  # this boot may be one that is spared
    if values.mixed and evidence.axis.counts_only_first:  # chance or immune boots are then the likelier reading
        is_wanted = sum(probe.purpose == Purpose.USED for probe in on_this_boot) < USED_PASSES
    elif evidence.axis.counts_only_first:
        boots = {probe.boot for probe in passes}
        is_wanted = len(passes) < USED_PASSES or (len(boots) < USED_BOOTS and evidence.live_boot not in boots)
    else:
        is_wanted = len(passes) < USED_PASSES and (bool(passes) or value == evidence.goal.suspect)
    return NextProbe(value, Purpose.USED) if is_wanted else None


def try_neighbours(evidence: Evidence) -> NextProbe | None:
    """Return a probe next to the suspect, if only that has failed and each value costs a boot. Otherwise None."""
    suspect = evidence.goal.suspect
    if evidence.axis.shares_server or evidence.values.failing != {suspect} or evidence.values.mixed:
        return None
    if suspect == evidence.axis.lowest:  # then every value may fail, which the next rung shows sooner
        return None
    return next(_untried_neighbours(evidence, min(evidence.values.failing)), None) if evidence.wanted else None


def _untried_neighbours(evidence: Evidence, value: int) -> Iterator[NextProbe]:
    for neighbour in (value - 1, value + 1):
        if evidence.values.is_untried(neighbour) and evidence.can_probe(neighbour):
            yield NextProbe(neighbour, Purpose.HINT)


def _settle_lone_value(evidence: Evidence) -> NextProbe | Verdict | None:
    """Show that the only value to have failed as a first request is the only one that does. Return None for others.

    It must fail on some boots, and as many must pass on each side of it, with its neighbours among them. Each boot that
    it has passed on asks for one more. A failure elsewhere ends this, and the other phases go on.
    """
    values, axis = evidence.values, evidence.axis
    if not (axis.counts_only_first and evidence.is_disarmed) or len(values.failing) != 1:
        return None
    (value,) = values.failing
    if evidence.fails[value] < evidence.boots_to_pass:  # first, since the rest is wasted if it came by chance
        return NextProbe(value, Purpose.CONFIRM) if evidence.can_probe(value) else None
    if probe := next(_untried_neighbours(evidence, value), None):
        return probe
    ends = {value + direction: end for direction, end in ((-1, axis.lowest), (1, axis.highest)) if end != value}
    if not ends or not all(evidence.passes[neighbour] and evidence.can_probe(neighbour) for neighbour in ends):
        return None
    needed = max(evidence.boots_to_pass, evidence.goal.repeats) + evidence.passes[value]
    for neighbour, end in ends.items():
        # Only a value that was suspected beforehand is unlikely to lie beside one that passed by luck.
        side = [each for each in values.passing if (each - value) * (neighbour - value) > 0]
        if sum(map(evidence.boots_passed, side if value == evidence.goal.suspect else [neighbour])) < needed:
            return NextProbe(end, Purpose.BEYOND) if values.is_untried(end) else NextProbe(neighbour, Purpose.CONFIRM)
    return _lone_verdict(evidence, value, list(ends))


def _lone_verdict(evidence: Evidence, value: int, neighbours: list[int]) -> Verdict:
    """Return the verdict that a value fails as a first request. At an end of the ladder, that is a boundary."""
    failures, tries = evidence.fails[value], evidence.fails[value] + evidence.passes[value]
    is_inside = len(neighbours) > 1
    return Verdict(
        Conclusion.SCATTERED if is_inside else Conclusion.BOUNDARY,
        passes_at=neighbours[0],
        fails_at=value,
        confirmed=True,
        failure=evidence.failures[0],
        failures=failures,
        tries=tries,
        boots=(failures, tries),
        passing_boots=evidence.boots_passed(neighbours[0]),
        variation=Variation.FIRST_REQUEST,
        failing_ranges=((value, value),) if is_inside else (),
    )
