"""A rough guess at the work that is left, for the progress display and for spare servers."""

from dataclasses import dataclass
from math import ceil, log

from harness.search import hints, prices
from harness.search.confidence.answer import best_answer
from harness.search.evidence.tally import Evidence
from harness.search.evidence.values import Edge

_HINTED_BOOTS, _HINTED_PROBES = 2, 4  # the most that it takes to follow a hint that is right


@dataclass(frozen=True)
class Estimate:
    boots: int
    probes: int
    passes_at: int | None = None
    fails_at: int | None = None


def estimate(evidence: Evidence) -> Estimate:
    """Estimate the boots and probes that a search has left, and give the likeliest boundary so far.

    Before a passing and a failing value are both known, and in a scan, only the untried rungs are counted.
    """
    if not evidence.values.edges or evidence.goal.every_value:
        return _rest_of_ladder(evidence)
    edge = evidence.values.edges[0]
    boots, probes = _to_narrow(evidence, edge)
    boots += _boots_to_confirm(evidence, edge)
    probes += evidence.goal.repeats
    # Once a value has both passed and failed, the lowest failure may be an accident, so the model is asked.
    likeliest = best_answer(evidence) if evidence.values.mixed else edge
    if likeliest.passes_at is None:
        return Estimate(boots, probes)
    return Estimate(boots, probes, likeliest.passes_at, likeliest.fails_at)


def _rest_of_ladder(evidence: Evidence) -> Estimate:
    """Estimate the work of the untried rungs.

    Each is counted as a boot if it needs its own server, or if something has failed. Otherwise one server does for all.
    """
    untried_rungs = sum(map(evidence.values.is_untried, evidence.axis.rungs))
    probes = untried_rungs * evidence.goal.repeats
    if evidence.axis.sets_up_server or evidence.axis.counts_only_first or evidence.failures:
        return Estimate(untried_rungs, probes)
    return Estimate(0 if evidence.live else 1, probes)


def _to_narrow(evidence: Evidence, edge: Edge) -> tuple[int, int]:
    """Return the boots and the probes that it should take to close the gap between a passing and a failing value.

    The probes are the information that is missing, the log of the gap's width, over what one probe gives: the entropy
    of its chance of failing. Where values share a server, only the probes that fail cost a boot.
    """
    risk = prices.risk(evidence, edge.passes_at)
    learnt_per_probe = -risk * log(risk) - (1 - risk) * log(1 - risk)
    probes = log(max(edge.width / evidence.axis.tolerance, 1)) / learnt_per_probe
    if evidence.axis.sets_up_server or evidence.axis.counts_only_first:
        boots = ceil(probes)
    else:
        boots = ceil(probes * risk)
        if probes and not evidence.live:  # the first probe needs a server too
            boots += 1
    # Where a prediction covers the failing value, the search follows that, which is quicker than bisection.
    if not evidence.values.mixed and hints.explains(evidence, edge.fails_at):
        return min(boots, _HINTED_BOOTS), min(ceil(probes), _HINTED_PROBES)
    return boots, ceil(probes)


def _boots_to_confirm(evidence: Evidence, edge: Edge) -> int:
    if evidence.axis.sets_up_server:
        return evidence.boots_to_pass
    return 1 if evidence.passed_fresh(edge.passes_at) else 2
