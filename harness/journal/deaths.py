"""The deaths of a server that are not blamed on vLLM, and whether each has been shown not to be its fault."""

from collections import Counter
from collections.abc import Sequence

from harness.journal.state import EndedProbe
from harness.records.outcome import Status
from harness.records.result import Death
from harness.search.probes import by_boot


def deaths_in(probes: Sequence[EndedProbe]) -> list[Death]:
    """Return the excused deaths among some probes.

    A full disk or a kill looks like the host's doing, but so does a leak in vLLM. Another try on a new server does not
    tell them apart, unless that server lives through all that the dead one was sent.
    """
    if not any(ended.outcome.died for ended in probes):
        return []
    boots = by_boot(probes)
    passed = [_traffic([each for each in boot if each.outcome.status == Status.PASS]) for boot in boots]
    found = []
    for boot in boots:
        if (last := boot[-1]).outcome.died:
            sent = _traffic([each for each in boot if each.outcome.status != Status.REJECTED])
            cleared = last.outcome.stopped or any(sent <= other for other in passed)
            found.append(Death(boot=last.boot, value=last.probe.value, detail=last.outcome.detail, cleared=cleared))
    return found


def _traffic(probes: Sequence[EndedProbe]) -> Counter[tuple[int, int]]:
    """Count how often each point was sent."""
    return Counter((ended.probe.variant, ended.probe.position) for ended in probes)
