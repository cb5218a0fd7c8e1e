"""What the evidence amounts to, at the end of a search or at any moment before."""

from dataclasses import replace

from harness.base.terms import Conclusion
from harness.search import bisection, chance, probability, shape
from harness.search.evidence import Evidence
from harness.search.model import Failed, Verdict


def reproduced(evidence: Evidence, value: int | None) -> bool:
    """Whether a value has failed the same way again, on a server that had run nothing else.

    None stands for any value.
    """
    failures = [failure for failure in evidence.failures if value in (None, failure.value)]
    return any(failure.fresh for failure in failures[1:])


def conclude(evidence: Evidence) -> Verdict:
    if not evidence.failures:
        return _without_subject(evidence)
    runs = shape.runs(evidence)
    edges = shape.edges(runs)
    if edges:
        verdict = _at_edge(evidence, edges[0])
    else:
        lowest = min(evidence.failing_values)
        verdict = Verdict(Conclusion.ALWAYS_FAILS, fails_at=lowest, confirmed=reproduced(evidence, None))

    if evidence.mixed:
        verdict = replace(verdict, conclusion=Conclusion.FLAKY)
    elif len(edges) > 1:
        verdict = replace(verdict, conclusion=Conclusion.SCATTERED, period=shape.period(runs))
    if len(edges) > 1:
        ranges = tuple((run.values[0], run.values[-1]) for run in runs if run.failing)
        verdict = replace(verdict, failing_ranges=ranges)

    pooled = evidence.mixed or not edges
    counted = [v for run in runs if run.failing for v in run.values if pooled or v == verdict.fails_at]
    failures = sum(evidence.fails[value] for value in counted)
    verdict = replace(
        verdict,
        failure=_best_example(evidence, verdict.fails_at),
        failures=failures,
        trials=failures + sum(evidence.passes[value] for value in counted),
    )
    if evidence.wanted:
        return verdict
    reason = "the failure in look_for was not seen, and a different one hides the values at which it occurs"
    return Verdict(Conclusion.INCONCLUSIVE, passes_at=verdict.passes_at, reason=reason)


def cut_short(evidence: Evidence, reason: str) -> Verdict:
    """The bracket so far."""
    verdict = conclude(evidence)
    if verdict.conclusion == Conclusion.NO_FAILURE:
        verdict = replace(verdict, passes_at=max(evidence.passing_values))
    return replace(verdict, conclusion=Conclusion.INCONCLUSIVE, confirmed=False, confidence=None, reason=reason)


def _at_edge(evidence: Evidence, edge: shape.Edge) -> Verdict:
    certain = bool(evidence.example and evidence.example.certain and not evidence.mixed)
    confidence = None if certain else probability.confidence(evidence, edge)
    confirmed = (
        bisection.is_closed(evidence, edge)
        and reproduced(evidence, edge.fails_at)
        and evidence.passes[edge.passes_at] >= evidence.problem.repeats
        and (not evidence.mixed or (confidence or 0) >= chance.CONFIDENCE)
    )
    return Verdict(Conclusion.BOUNDARY, edge.passes_at, edge.fails_at, confirmed, confidence=confidence)


def _best_example(evidence: Evidence, value: int | None) -> Failed:
    return max(evidence.failures, key=lambda failure: (failure.value == value, failure.fresh))


def _without_subject(evidence: Evidence) -> Verdict:
    # Any failure here was seen once and never again.
    for failure in evidence.all_failures:
        if evidence.observations[failure.index].wanted:
            trials = 1 + evidence.passes[failure.value]
            return Verdict(Conclusion.FLAKY, fails_at=failure.value, failure=failure, failures=1, trials=trials)
    if not evidence.passes:
        return Verdict(Conclusion.INCONCLUSIVE, reason="no rung was exercised", blocked=True)
    if evidence.troubled:
        reason = "nothing failed, but not every rung could be tried"
        return Verdict(Conclusion.INCONCLUSIVE, passes_at=max(evidence.passing_values), reason=reason)
    return Verdict(Conclusion.NO_FAILURE, trials=evidence.passes.total())
