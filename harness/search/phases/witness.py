"""Probes that only check on the server, so that a failure which shows late is blamed on the right probe."""

from harness.records.problem import Purpose
from harness.search.evidence.blame import MOST_LAG, NEXT_PROBE, Reach, Timeline, is_one_edge
from harness.search.evidence.tally import Evidence
from harness.search.probes import NextProbe, Score
from harness.search.verdicts import Verdict


def owed(evidence: Evidence) -> NextProbe | None:
    """Return the next witness of a pass whose failure is known, or suspected, to show later than the next probe."""
    if not _has_just_passed(evidence):
        return None
    timeline = evidence.timeline
    if timeline.reach != NEXT_PROBE:
        return _witness(evidence, idle=timeline.reach.seconds) if timeline.waiting else None
    return _witness(evidence) if _may_show_late(evidence) else None


def before(evidence: Evidence, decision: NextProbe | Verdict) -> NextProbe | None:
    """Return the witness that must follow the last pass before this decision is carried out, if one must.

    Until something has failed, a server is also left idle for a while before it is given up, since an engine can die
    some seconds after its last reply.
    """
    if not _has_just_passed(evidence):
        return None
    last, linger = evidence.probes[-1], evidence.axis.linger
    if isinstance(decision, NextProbe) and not evidence.needs_boot(decision):
        if _does_for_a_witness(evidence, decision):
            return None
    elif linger and not evidence.all_failures and not last.idle:
        return _witness(evidence, idle=linger)
    return None if last.purpose == Purpose.WITNESS else _witness(evidence)


def _has_just_passed(evidence: Evidence) -> bool:
    """Return True if the last probe passed, and its server is still up."""
    return evidence.live and evidence.probes[-1].outcome == Score.PASS


def _does_for_a_witness(evidence: Evidence, probe: NextProbe) -> bool:
    """Return True if a probe may follow the last pass directly, on the same server."""
    last = evidence.probes[-1]
    is_repeat = (probe.value, probe.span) == (last.value, last.span)
    # A replayed history must stay as it was. Where a failure shows in its own probe, the blame is never in doubt.
    return is_repeat or probe.replay is not None or evidence.kills_at_once


def _may_show_late(evidence: Evidence) -> bool:
    """Return True while a rechecked value could be the late cause of every failure so far."""
    recent = [probe for probe in evidence.probes[-MOST_LAG:] if probe.boot == evidence.live_boot]
    if not any(probe.purpose == Purpose.RECHECK for probe in recent):
        return False
    return is_one_edge(Timeline(evidence.axis, evidence.probes, Reach(MOST_LAG)), evidence.failures)


def _witness(evidence: Evidence, idle: float = 0) -> NextProbe:
    """Return a probe of a value that is known to pass or, if this server can be sent none, of the last value again."""
    anchor = evidence.anchor if evidence.axis.shares_server else None
    value = evidence.probes[-1].value if anchor is None else anchor
    return NextProbe(value, Purpose.WITNESS, idle=idle)
