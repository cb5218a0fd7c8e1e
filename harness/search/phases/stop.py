"""The reasons to end a search before its phases are done."""

from dataclasses import replace
from itertools import takewhile

from harness.base.terms import Conclusion
from harness.records.problem import Purpose
from harness.search.evidence.blame import Failed
from harness.search.evidence.tally import Evidence
from harness.search.probes import MOST_WASTED, NextProbe, Score, ScoredProbe
from harness.search.verdicts import Verdict, cut_short

_RECENT = 20  # trouble that comes and goes is counted over this many probes
_PROBES_A_BOOT = 40  # bounds a search whose probes never cost a boot


def early(evidence: Evidence) -> Verdict | None:
    """Return a verdict if one failure was all that was asked for, or if there is no server to probe."""
    if evidence.goal.first_failure and evidence.wanted:
        return cut_short(evidence, "it was asked to stop at the first failure")
    return _never_starts(evidence) or _keeps_getting_lost(evidence)


def _never_starts(evidence: Evidence) -> Verdict | None:
    """Return a verdict if all values need the same server, and it has never come up. Otherwise return None.

    If it could not be started (SKIP), the search is inconclusive. If it has twice died in the same way, every value
    fails, unless that is not the failure in `look_for`.
    """
    probes, last = evidence.probes, evidence.last
    if last is None or evidence.axis.sets_up_server or not all(probe.at_boot for probe in probes):
        return None
    if last.outcome == Score.SKIP:
        return Verdict(Conclusion.INCONCLUSIVE, reason="the server could not be started", blocked=True)
    if last.outcome != Score.FAIL or sum(probe.signature == last.signature for probe in probes) < 2:
        return None
    if not last.wanted:
        return Verdict(Conclusion.INCONCLUSIVE, reason="a different failure stops the server at boot")
    index = len(probes) - 1
    failure = Failed(last.value, index, last.signature, fresh=True, seed=last.seed, cause=index)
    return Verdict(Conclusion.ALWAYS_FAILS, confirmed=True, failure=failure, failures=2, tries=2, boots=(2, 2))


def _keeps_getting_lost(evidence: Evidence) -> Verdict | None:
    """Return an inconclusive verdict if trouble that has nothing to do with the axis keeps wasting probes, or None.

    A probe is lost if something else got in its way, or if a server that all values share did not come up. The search
    ends after several in a row or many lately, or after one if a server that it cannot restart stays away.
    """

    def is_lost(probe: ScoredProbe) -> bool:
        return probe.outcome == Score.LOST or (probe.at_boot and not evidence.axis.sets_up_server)

    in_a_row = list(takewhile(is_lost, reversed(evidence.probes)))
    if not in_a_row:
        return None
    if in_a_row[0].trouble and not evidence.axis.can_restart:  # another wait would end as that one did
        return replace(cut_short(evidence, "the server did not come back"), blocked=True)
    lately = sum(map(is_lost, evidence.probes[-_RECENT:]))
    if len(in_a_row) >= MOST_WASTED or lately >= 2 * MOST_WASTED:
        return replace(cut_short(evidence, "the server was lost too often"), blocked=True)
    return None


def out_of_boots(evidence: Evidence, probe: NextProbe) -> Verdict | None:
    """Return a verdict if this probe would go over the search's limit, or None if it may be sent.

    A probe that needs a boot is held to the limit of boots, and any other to a limit of probes. There is no limit
    before the first failure, or on rungs.
    """
    goal = evidence.goal
    if not evidence.failures or probe.purpose == Purpose.RUNG:
        return None
    if evidence.needs_boot(probe):
        is_over_limit = spare_boots_used(evidence) >= goal.spare_boots
    else:
        probes_for_rungs = 2 * len(evidence.axis.rungs) * goal.repeats  # each with its witness
        is_over_limit = len(evidence.probes) >= probes_for_rungs + _PROBES_A_BOOT * goal.spare_boots
    reason = "the search reached its limit of boots and probes; --resume gives it as many again"
    return cut_short(evidence, reason) if is_over_limit else None


def spare_boots_used(evidence: Evidence) -> int:
    """Return how many boots a search has used beyond those that its rungs needed.

    Where all values share a server, a rung needed a boot only if it failed.
    """
    rung_probes = [probe for probe in evidence.probes if probe.purpose == Purpose.RUNG]
    if evidence.axis.shares_server:
        rung_probes = [probe for probe in rung_probes if probe.outcome == Score.FAIL]
    return len({probe.boot for probe in evidence.probes} - {probe.boot for probe in rung_probes})
