"""The search from start to end. This is the only place that knows the order of the phases.

Nothing remembers which phase a search is in. Each time, the first phase that still needs a probe gets it, so one
surprising outcome sends the search back to an earlier phase by itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.records.problem import Problem, Purpose
from harness.search import verdicts
from harness.search.evidence.tally import Evidence, read_evidence
from harness.search.phases import confirm, find, first, narrow, stop, witness
from harness.search.probes import NextProbe, ScoredProbe
from harness.search.verdicts import Verdict

Phase = Callable[[Evidence], NextProbe | Verdict | None]

PHASES: tuple[Phase, ...] = (
    stop.early,  # comes first, since every other phase would ask again for a server that cannot be had
    first.next_probe,  # before any other request can disarm a fresh server, or replace a used one
    find.next_probe,  # a first failure, or enough passes to say that there is none
    narrow.next_probe,  # the two neighbouring values between which the failure starts
    confirm.next_probe,  # costs the most boots for one value, so it waits until the values no longer move
    find.rest_of_rungs,  # comes last, since what they show should not take boots from the boundary
)


def decide(problem: Problem, probes: Sequence[ScoredProbe], live: bool) -> NextProbe | Verdict:
    """Return the next probe, or the verdict. `live` says that the server of the last probe is still up.

    A witness may come first: a probe of a known good value, which checks that the last pass left the server working.
    """
    evidence = read_evidence(problem, probes, live)
    # While a pass may still turn out to have killed the server, no phase can build on it.
    if owed := witness.owed(evidence):
        return owed
    decision = _ask_phases(evidence)
    if isinstance(decision, NextProbe):
        if evidence.axis.is_always_fresh or (evidence.axis.counts_only_first and decision.purpose != Purpose.USED):
            decision = replace(decision, fresh=True)
        decision = stop.out_of_boots(evidence, decision) or decision
    # Whether the last pass needs a witness depends on what is to follow it.
    return witness.before(evidence, decision) or decision


def _ask_phases(evidence: Evidence) -> NextProbe | Verdict:
    """Return what the first unfinished phase asks for, or the verdict if all are finished."""
    for phase in PHASES:
        if decision := phase(evidence):
            return decision
    return verdicts.conclude(evidence)
