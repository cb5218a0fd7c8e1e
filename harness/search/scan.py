"""Plans the rest of a scan at once, since deciding each of its thousands of probes afresh would take ever longer."""

from harness.records.problem import Purpose
from harness.search.blame import NEXT_PROBE
from harness.search.evidence import Evidence
from harness.search.model import NextProbe


def following(evidence: Evidence, trial: NextProbe) -> list[NextProbe]:
    """Return the trials that the search would ask for after this one, for as long as each passes."""
    problem, anchor = evidence.problem, evidence.anchor
    on_one_server = problem.scan and evidence.is_live_at(trial.value) and not (problem.needs_boot or trial.fresh)
    if not on_one_server or anchor is None or evidence.timeline.reach != NEXT_PROBE:
        return []
    untried = [rung for rung in problem.rungs if evidence.untried(rung)]
    if trial.purpose == Purpose.RUNG:
        values = untried
    elif trial.purpose == Purpose.REPEAT and not untried and evidence.passes[trial.value] < problem.repeats:
        clean = (rung for rung in problem.rungs if not evidence.fails[rung] and rung not in evidence.blocked)
        values = [rung for rung in clean if evidence.passes[rung] == evidence.passes[trial.value]]
    else:
        return []
    if values[:1] != [trial.value] or anchor in values:
        return []
    witness = [] if evidence.kills_at_once else [NextProbe(anchor, Purpose.WITNESS)]
    return [each for value in values[1:] for each in (*witness, NextProbe(value, trial.purpose))]
