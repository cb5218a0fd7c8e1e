"""Plans the rest of a scan at once, since deciding each of its thousands of probes afresh would take ever longer."""

from harness.records.problem import Purpose
from harness.search.evidence.blame import NEXT_PROBE
from harness.search.evidence.tally import Evidence
from harness.search.phases.find import clean_rungs
from harness.search.probes import NextProbe


def following(evidence: Evidence, probe: NextProbe) -> list[NextProbe]:
    """Return the probes that a scan would ask for after this one, for as long as each passes."""
    on_one_server = evidence.axis.shares_server and not evidence.needs_boot(probe)
    if not (evidence.goal.every_value and on_one_server) or evidence.timeline.reach != NEXT_PROBE:
        return []
    values, anchor = _round_of(evidence, probe), evidence.anchor
    if values[:1] != [probe.value] or anchor is None or anchor in values:
        return []
    probes = []
    for value in values[1:]:
        if not evidence.kills_at_once:
            probes.append(NextProbe(anchor, Purpose.WITNESS))
        probes.append(NextProbe(value, probe.purpose))
    return probes


def _round_of(evidence: Evidence, probe: NextProbe) -> list[int]:
    """Return the values that are left in this probe's round. The first round tries each, and later ones repeat them."""
    untried = list(filter(evidence.values.is_untried, evidence.axis.rungs))
    if probe.purpose == Purpose.RUNG:
        return untried
    passes = evidence.passes[probe.value]
    if probe.purpose != Purpose.REPEAT or untried or passes >= evidence.goal.repeats:
        return []
    return [rung for rung in clean_rungs(evidence) if evidence.passes[rung] == passes]
