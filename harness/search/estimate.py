"""A rough guess at the work that is left, for the progress display."""

from dataclasses import dataclass
from math import ceil, log

from harness.search import confirm, hints, prices, shape
from harness.search.answer import best_answer
from harness.search.evidence import Evidence


@dataclass(frozen=True)
class Estimate:
    boots: int
    probes: int
    passes_at: int | None = None
    fails_at: int | None = None


def estimate(evidence: Evidence) -> Estimate:
    """Estimate the boots and probes that are left. Before any failure, count only the rest of the ladder."""
    problem = evidence.problem
    edges = shape.edges(shape.runs(evidence))
    if not edges or problem.scan:
        rungs = sum(evidence.untried(rung) for rung in problem.rungs)
        boots = rungs if problem.needs_boot or evidence.failures else int(not evidence.live)
        return Estimate(boots, rungs * problem.repeats)
    edge = edges[0]
    risk = prices.risk(evidence, edge.passes_at)
    learnt_per_probe = -risk * log(risk) - (1 - risk) * log(1 - risk)
    probes = log(max(abs(edge.fails_at - edge.passes_at) / problem.tolerance, 1)) / learnt_per_probe
    boots = ceil(probes) if problem.needs_boot else ceil(probes * risk) + (probes > 0 and not evidence.live)
    if not evidence.mixed and hints.explains(evidence, edge.fails_at):
        probes, boots = min(probes, 4), min(boots, 2)
    boots += (
        confirm.boots_to_pass(evidence) if problem.needs_boot else 1 if evidence.passed_fresh(edge.passes_at) else 2
    )
    # Once a value has both passed and failed, the lowest failure may be a stray.
    likeliest = best_answer(evidence) if evidence.mixed else edge
    ends = () if likeliest.passes_at is None else (likeliest.passes_at, likeliest.fails_at)
    return Estimate(boots, ceil(probes) + problem.repeats, *ends)
