"""A boot's first request is a test of its own. These rules spend it, and show whether a failure must come first."""

from collections.abc import Iterator
from dataclasses import replace

from harness.records.problem import Purpose
from harness.search import verdicts
from harness.search.evidence.first import USED_BOOTS, USED_PASSES
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe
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
    if value in values.blocked or evidence.passed_fresh(value):
        return None
    boots = {probe.boot for probe in passes}
    if evidence.axis.counts_only_first:
        is_wanted = len(passes) < USED_PASSES or (len(boots) < USED_BOOTS and evidence.live_boot not in boots)
    else:
        is_wanted = len(passes) < USED_PASSES and (bool(passes) or value == evidence.goal.suspect)
    return NextProbe(value, Purpose.USED) if is_wanted else None


def try_neighbours(evidence: Evidence) -> NextProbe | None:
    """Return a probe next to the suspect, if only that has failed and each value costs a boot. Otherwise None."""
    suspect = evidence.goal.suspect
    if evidence.axis.shares_server or evidence.values.failing != {suspect} or evidence.values.mixed:
        return None
    return next(_untried_neighbours(evidence, min(evidence.values.failing)), None) if evidence.wanted else None


def _untried_neighbours(evidence: Evidence, value: int) -> Iterator[NextProbe]:
    for neighbour in (value - 1, value + 1):
        if evidence.values.is_untried(neighbour) and evidence.can_probe(neighbour):
            yield NextProbe(neighbour, Purpose.HINT)


def _settle_lone_value(evidence: Evidence) -> NextProbe | Verdict | None:
    """Show that the only value to have failed as a first request is the only one that does. Return None for others.

    It must fail on some boots, and as many must pass on each side of it, with its neighbours among them. A failure
    elsewhere ends this, and the other phases go on.
    """
    values = evidence.values
    if not (evidence.axis.counts_only_first and evidence.is_disarmed) or len(values.failing) != 1 or values.mixed:
        return None
    (value,) = values.failing
    if evidence.fails[value] < evidence.boots_to_pass:  # first, since the rest is wasted if it came by chance
        return NextProbe(value, Purpose.CONFIRM) if evidence.can_probe(value) else None
    if probe := next(_untried_neighbours(evidence, value), None):
        return probe
    for direction, end in ((-1, evidence.axis.lowest), (1, evidence.axis.highest)):
        if end == value:
            continue
        neighbour = value + direction
        if not (evidence.passes[neighbour] and evidence.can_probe(neighbour)):
            return None
        # Only a value that was suspected beforehand is unlikely to lie beside one that passed by luck.
        side = [each for each in values.passing if (each - value) * direction > 0]
        counted = side if value == evidence.goal.suspect else [neighbour]
        if sum(map(evidence.boots_passed, counted)) < max(evidence.boots_to_pass, evidence.goal.repeats):
            return NextProbe(end, Purpose.BEYOND) if values.is_untried(end) else NextProbe(neighbour, Purpose.CONFIRM)
    return replace(verdicts.conclude(evidence), confirmed=True, confidence=None)
