"""The deaths of a server that are not blamed on vLLM, and whether each has been shown not to be its fault."""

from collections import Counter
from collections.abc import Sequence

from harness.journal.state import EndedProbe
from harness.records.outcome import Status
from harness.records.result import Death
from harness.search.probes import by_boot


def deaths_in(probes: Sequence[EndedProbe]) -> list[Death]:
    """Return the deaths of servers, among these probes, that were not blamed on vLLM.

    A full disk or a kill looks like the host's doing, but so does a leak in vLLM. So a death is `cleared` only if the
    server was told to stop, or some server passed all that the dead one was sent, at least as often.
    """
    if not any(ended.outcome.died for ended in probes):
        return []
    boots = by_boot(probes)
    passed_by_boot = [_traffic([each for each in boot if each.outcome.status == Status.PASS]) for boot in boots]
    deaths = []
    for boot in boots:
        if (last := boot[-1]).outcome.died:
            sent = _traffic([each for each in boot if each.outcome.status != Status.REJECTED])
            cleared = last.outcome.stopped or any(sent <= other for other in passed_by_boot)
            deaths.append(Death(boot=last.boot, value=last.probe.value, detail=last.outcome.detail, cleared=cleared))
    return deaths


def _traffic(probes: Sequence[EndedProbe]) -> Counter[tuple[int, int]]:
    """Count how often each point was sent."""
    return Counter((ended.probe.variant, ended.probe.position) for ended in probes)
