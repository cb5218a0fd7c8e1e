"""Plans the rest of a scan at once, since deciding each of its thousands of probes afresh would take ever longer."""

from harness.records.problem import Purpose
from harness.search.evidence.blame import NEXT_PROBE
from harness.search.evidence.tally import Evidence
from harness.search.phases.find import clean_rungs
from harness.search.probes import NextProbe


def following(evidence: Evidence, probe: NextProbe) -> list[NextProbe]:
    """Return the probes that a scan would ask for after this one, for as long as each passes.

    Return none unless this is a scan that can go on with the server that is up, and whose failures show by the next
    probe. Unless failures are known to show in their own probe, a witness goes before each value: a probe of the
    `anchor`, a value that is known to pass, which checks that the server still works.
    """
    on_one_server = evidence.axis.shares_server and not evidence.needs_boot(probe)
    if not (evidence.goal.every_value and on_one_server) or evidence.timeline.reach != NEXT_PROBE:
        return []
    round_values, anchor = _round_of(evidence, probe), evidence.anchor
    if round_values[:1] != [probe.value] or anchor is None or anchor in round_values:
        return []
    probes = []
    for value in round_values[1:]:
        if not evidence.kills_at_once:
            probes.append(NextProbe(anchor, Purpose.WITNESS))
        probes.append(NextProbe(value, probe.purpose))
    return probes


def _round_of(evidence: Evidence, probe: NextProbe) -> list[int]:
    """Return the rungs that are left in this probe's round of a scan, or none if the probe is no part of a round.

    The first round tries each rung once. Each later round gives one more pass to each rung that has never failed.
    """
    untried = list(filter(evidence.values.is_untried, evidence.axis.rungs))
    if probe.purpose == Purpose.RUNG:
        return untried
    passes = evidence.passes[probe.value]
    if probe.purpose != Purpose.REPEAT or untried or passes >= evidence.goal.repeats:
        return []
    return [rung for rung in clean_rungs(evidence) if evidence.passes[rung] == passes]
