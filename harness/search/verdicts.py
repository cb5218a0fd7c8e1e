"""What the evidence amounts to, at the end of a search or at any moment before."""

from dataclasses import replace

from harness.base.terms import Conclusion, Variation
from harness.search import confirm, noisy, shape
from harness.search.answer import Answer, best_answer
from harness.search.evidence import Evidence
from harness.search.model import Failed, Verdict

_RELIABLE = 0.8  # a band's failing end is this likely to fail at least this often


def conclude(evidence: Evidence) -> Verdict:
    """Return the verdict on the evidence so far."""
    if not evidence.failures:
        return _without_subject(evidence)
    answer = best_answer(evidence)
    if not evidence.wanted:
        reason = "the failure in look_for was not seen, and a different one hides the values at which it occurs"
        return Verdict(Conclusion.INCONCLUSIVE, passes_at=answer.passes_at, reason=reason)
    runs = [] if evidence.mixed else shape.runs(evidence)
    scattered = len(runs) > 2
    past = [f for f in evidence.failures if (f.value - answer.fails_at) * answer.direction >= 0 or scattered]
    always_from = _always_fails_from(evidence, answer) if answer.is_band else None
    shown = max(past, key=lambda failure: (failure.value == (always_from or answer.fails_at), failure.fresh))
    claims = answer.passes_at is not None and not (evidence.certain and not evidence.mixed)
    verdict = Verdict(
        Conclusion.SCATTERED if scattered else _conclusion(evidence, answer),
        answer.passes_at,
        answer.fails_at,
        confirmed=confirm.is_confirmed(evidence, answer),
        failure=shown,
        confidence=answer.confidence if claims else None,
        failing_ranges=tuple((run.values[0], run.values[-1]) for run in runs if run.failing and scattered),
        period=shape.period(runs),
        always_fails_from=always_from,
        variation=noisy.variation_of(evidence, answer),
        strays=tuple(failure.value for failure in evidence.failures if failure not in past),
        passing_boots=0 if answer.passes_at is None else evidence.boots_passed(answer.passes_at),
    )
    return _with_rates(evidence, verdict, answer, past)


def cut_short(evidence: Evidence, reason: str) -> Verdict:
    """Return what is known so far, unconfirmed. It is inconclusive, unless it is already known to be scattered."""
    verdict = conclude(evidence)
    conclusion = verdict.conclusion if verdict.conclusion == Conclusion.SCATTERED else Conclusion.INCONCLUSIVE
    if verdict.conclusion == Conclusion.NO_FAILURE:
        verdict = replace(verdict, passes_at=max(evidence.passing_values))
    return replace(verdict, conclusion=conclusion, confirmed=False, confidence=None, reason=reason)


def _conclusion(evidence: Evidence, answer: Answer) -> Conclusion:
    """An edge that fails every time on the boots that have it is a boundary, whatever strays come beside it."""
    if answer.is_band:
        return Conclusion.BAND
    if answer.passes_at is None:
        return Conclusion.FLAKY if evidence.mixed else Conclusion.ALWAYS_FAILS
    return Conclusion.FLAKY if answer.variation == Variation.CHANCE else Conclusion.BOUNDARY


def _always_fails_from(evidence: Evidence, answer: Answer) -> int | None:
    """Return the first failing value beyond every pass that is likely to fail again, or else the farthest, if any."""
    last_pass = max(value * answer.direction for value in evidence.passing_values)
    beyond = [value for value in evidence.failing_values if value * answer.direction > last_pass]
    beyond.sort(reverse=answer.direction < 0)
    reliable = (
        v for v in beyond if answer.posterior.of_risk_above(v, _RELIABLE) > _RELIABLE * answer.posterior.of_band
    )
    return next(reliable, beyond[-1] if beyond else None)


def _with_rates(evidence: Evidence, verdict: Verdict, answer: Answer, past: list[Failed]) -> Verdict:
    """Add how often the failing side failed, in probes and in boots. Of an exact edge, only its own value counts."""
    seen, pooled = evidence.observations, answer.variation is not None or answer.passes_at is None
    failures = [failure for failure in past if pooled or failure.value == answer.fails_at]
    values = [
        value for value in evidence.passing_values if (value - answer.fails_at) * answer.direction >= 0 and pooled
    ]
    failed = {seen[failure.index].boot for failure in failures}
    passed = {each.boot for value in values for each in evidence.passes_by_value[value]}
    # Under chance, a boot that was left before it failed was not spared.
    spared = passed - failed if answer.variation == Variation.BOOT or evidence.per_boot else set()
    trials = len(failures) + sum(evidence.passes[value] for value in values)
    return replace(verdict, failures=len(failures), trials=trials, boots=(len(failed), len(failed | spared)))


def _without_subject(evidence: Evidence) -> Verdict:
    """Return the verdict where nothing failed, or each failure was seen once and never again."""
    for failure in evidence.all_failures:
        if evidence.observations[failure.index].wanted:
            trials, boots = 1 + evidence.passes[failure.value], (1, 1 + evidence.boots_passed(failure.value))
            return Verdict(
                Conclusion.FLAKY, None, failure.value, failure=failure, failures=1, trials=trials, boots=boots
            )
    if not evidence.passes:
        return Verdict(Conclusion.INCONCLUSIVE, reason="no rung was exercised", blocked=True)
    highest = max(evidence.passing_values)
    if evidence.troubled:
        return Verdict(Conclusion.INCONCLUSIVE, highest, reason="nothing failed, but not every rung could be tried")
    if evidence.problem.known and not evidence.problem.known.sufficient:
        reason = "nothing failed, but the failure of the earlier run is too rare to be ruled out"
        return Verdict(Conclusion.INCONCLUSIVE, highest, reason=reason)
    fewest = min(map(evidence.boots_passed, evidence.passing_values))
    return Verdict(Conclusion.NO_FAILURE, trials=evidence.passes.total(), passing_boots=fewest)
