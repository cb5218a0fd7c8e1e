"""What the evidence amounts to, at the end of a search or at any moment before."""

from dataclasses import dataclass, replace

from harness.base.terms import Conclusion, Variation
from harness.search.confidence import rules
from harness.search.confidence.answer import Answer, best_answer
from harness.search.confidence.prompts import prompt_test
from harness.search.evidence.blame import Failed
from harness.search.evidence.tally import Evidence

_RELIABLE = 0.8  # a band's failing end is this likely to fail at least this often


@dataclass(frozen=True)
class Verdict:
    """The search's answer, in positions."""

    conclusion: Conclusion
    passes_at: int | None = None
    fails_at: int | None = None
    confirmed: bool = False
    failure: Failed | None = None  # the one to show
    failures: int = 0  # on the failing side
    tries: int = 0  # on the failing side or, if nothing failed, in all
    boots: tuple[int, int] = (0, 0)  # on how many the failing side failed, of those on which it could have
    passing_boots: int = 0
    always_fails_from: int | None = None  # of a band
    variation: Variation | None = None
    strays: tuple[int, ...] = ()  # the value of each failure on the passing side
    confidence: float | None = None
    failing_ranges: tuple[tuple[int, int], ...] = ()
    period: int | None = None
    history: tuple[int, ...] = ()
    reason: str | None = None
    blocked: bool = False  # the reason lies in the last probe


def conclude(evidence: Evidence) -> Verdict:
    """Return the verdict on the evidence so far.

    It is SCATTERED if passing and failing values alternate more than once, and no value has done both.
    """
    if not evidence.failures:
        return _seen_only_once(evidence) or _nothing_failed(evidence)
    answer = best_answer(evidence)
    if not evidence.wanted:
        reason = "the failure in look_for was not seen, and a different one hides the values at which it occurs"
        return Verdict(Conclusion.INCONCLUSIVE, passes_at=answer.passes_at, reason=reason)
    values = evidence.values
    if values.mixed or len(values.edges) < 2:
        beyond = [failure for failure in evidence.failures if answer.is_on_failing_side(failure.value)]
        return _verdict_on(evidence, answer, beyond)
    return replace(
        _verdict_on(evidence, answer, evidence.failures),
        conclusion=Conclusion.SCATTERED,
        failing_ranges=tuple((each.values[0], each.values[-1]) for each in values.stretches if each.failing),
        period=values.period,
    )


def cut_short(evidence: Evidence, reason: str) -> Verdict:
    """Return what is known so far, unconfirmed. It is inconclusive, unless it is already known to be scattered."""
    verdict = conclude(evidence)
    conclusion = verdict.conclusion if verdict.conclusion == Conclusion.SCATTERED else Conclusion.INCONCLUSIVE
    # A verdict of no failure names no value, but an unfinished search says how far it got.
    if verdict.conclusion == Conclusion.NO_FAILURE:
        verdict = replace(verdict, passes_at=max(evidence.values.passing))
    return replace(verdict, conclusion=conclusion, confirmed=False, confidence=None, reason=reason)


def _verdict_on(evidence: Evidence, answer: Answer, failures: list[Failed]) -> Verdict:
    """Return the verdict for an answer, with its confidence and its rates of failure.

    `failures` are those that the answer accounts for, and any others are listed as strays. The failure to show is one
    at the value that fails most reliably, on a fresh server if possible.
    """
    always_from = _always_fails_from(evidence, answer) if answer.is_band else None
    value_to_show = always_from or answer.fails_at
    test = prompt_test(evidence, answer)
    verdict = Verdict(
        _conclusion(evidence, answer),
        answer.passes_at,
        answer.fails_at,
        confirmed=rules.is_confirmed(evidence, answer),
        failure=max(failures, key=lambda failure: (failure.value == value_to_show, failure.fresh)),
        always_fails_from=always_from,
        variation=Variation.PROMPT if test and test.is_passed else answer.variation,
        strays=tuple(failure.value for failure in evidence.failures if failure not in failures),
    )
    if answer.passes_at is not None:
        is_plain_refusal = evidence.certain and not evidence.values.mixed  # chance has no part in it
        confidence = None if is_plain_refusal else answer.confidence
        verdict = replace(verdict, confidence=confidence, passing_boots=evidence.boots_passed(answer.passes_at))
    if evidence.axis.counts_only_first and evidence.is_disarmed:
        verdict = replace(verdict, variation=Variation.FIRST_REQUEST)
    return _with_rates(evidence, verdict, answer, failures)


def _conclusion(evidence: Evidence, answer: Answer) -> Conclusion:
    """Return the name for an answer: a band, flaky, always failing, or a boundary.

    It is flaky if failures come by chance, or if no value is clean but some passed at times. An edge that only some
    boots have is still a boundary.
    """
    if answer.is_band:
        return Conclusion.BAND
    if answer.passes_at is None:
        return Conclusion.FLAKY if evidence.values.mixed else Conclusion.ALWAYS_FAILS
    return Conclusion.FLAKY if answer.variation == Variation.CHANCE else Conclusion.BOUNDARY


def _always_fails_from(evidence: Evidence, answer: Answer) -> int | None:
    """Return the value from which a band, a range in which the edge moves, fails reliably.

    Of the failing values beyond every pass, it is the first that is likely to fail again, or else the farthest. Return
    None if no failure lies beyond every pass.
    """
    direction, posterior = answer.direction, answer.posterior
    last_pass = max(value * direction for value in evidence.values.passing)
    beyond = sorted(
        (value for value in evidence.values.failing if value * direction > last_pass), reverse=direction < 0
    )
    for value in beyond:
        # _RELIABLE is both the rate of failure that is asked, and how sure that must be, given that there is a band.
        if posterior.of_risk_above(value, risk=_RELIABLE) > _RELIABLE * posterior.of_band:
            return value
    return beyond[-1] if beyond else None


def _with_rates(evidence: Evidence, verdict: Verdict, answer: Answer, failures: list[Failed]) -> Verdict:
    """Return the verdict with how often its failing side failed: out of how many tries, and out of how many boots.

    For an edge that does not vary, only the first failing value counts. Otherwise all of the failing side does.
    """
    if answer.variation is None and answer.passes_at is not None:
        failures = [failure for failure in failures if failure.value == answer.fails_at]
        passed_on_failing_side = []
    else:
        passed_on_failing_side = list(filter(answer.is_on_failing_side, evidence.values.passing))
    failed_boots = evidence.boots_of(failures)
    boots = set(failed_boots)
    # Under chance, a boot that was left before it failed was not spared, and does not count.
    if answer.variation == Variation.BOOT or evidence.per_boot:
        boots.update(probe.boot for value in passed_on_failing_side for probe in evidence.passes_by_value[value])
    tries = len(failures) + sum(evidence.passes[value] for value in passed_on_failing_side)
    return replace(verdict, failures=len(failures), tries=tries, boots=(len(failed_boots), len(boots)))


def _seen_only_once(evidence: Evidence) -> Verdict | None:
    """Return the verdict on a failure that never came again, if there was one."""
    for failure in evidence.all_failures:
        if evidence.probes[failure.index].wanted:
            # The one failure, and its boot, are added to those that passed.
            tries, boots = 1 + evidence.passes[failure.value], 1 + evidence.boots_passed(failure.value)
            return Verdict(
                Conclusion.FLAKY, fails_at=failure.value, failure=failure, failures=1, tries=tries, boots=(1, boots)
            )
    return None


def _nothing_failed(evidence: Evidence) -> Verdict:
    """Return the verdict of a search without failures: `no-failure`, or inconclusive if the passes do not show that.

    They do not if there are none, if the host or the harness kept a value from being tried (`troubled`), or if an
    earlier run's failure is too rare to rule out.
    """
    passing, known = evidence.values.passing, evidence.goal.known
    if not passing:
        return Verdict(Conclusion.INCONCLUSIVE, reason="no value of the ladder could be tested", blocked=True)
    if evidence.values.troubled:
        reason = "nothing failed, but not every value of the ladder could be tried"
        return Verdict(Conclusion.INCONCLUSIVE, passes_at=max(passing), reason=reason)
    if known and not known.sufficient:
        reason = "nothing failed, but the failure of the earlier run is too rare to be ruled out"
        return Verdict(Conclusion.INCONCLUSIVE, passes_at=max(passing), reason=reason)
    fewest_boots = min(map(evidence.boots_passed, passing))
    return Verdict(Conclusion.NO_FAILURE, tries=evidence.passes.total(), passing_boots=fewest_boots)
