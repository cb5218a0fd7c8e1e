"""Compares a finding with `expect` or with an earlier run."""

from collections.abc import Sequence
from math import inf
from typing import Any

from harness.base.terms import Conclusion
from harness.journal.cases import clearance_of
from harness.logs.bug import Bug
from harness.records.failure import Failure
from harness.records.followups import Ruling
from harness.records.result import Comparison, Finding
from harness.rulings.coverage import gaps, is_clean, shows_no_failure
from harness.rulings.expectations import expected_failing_points, expects_failure, relevant_to, unaccounted
from harness.rulings.fix import evidence_in, rule_on_fix
from harness.rulings.sides import inside_band
from harness.scenario.schema import Expectation
from harness.search.chance import Clearance

_ONE_PASS = Clearance(boots=1, passes=1)
# A failure that was seen while a fix was tried, away from the search's own values.
_SEEN_AFTER_ALL = {
    Ruling.STILL_FAILS: Comparison.BOUNDARY_MOVED,
    Ruling.MOVED: Comparison.BOUNDARY_MOVED,
    Ruling.DIFFERENT_FAILURE: Comparison.DIFFERENT_FAILURE,
}


def against(finding: Finding, expectations: Sequence[Expectation]) -> Comparison:
    """Return how a finding compares with the scenario's `expect`: as expected, regressed, fixed and so on.

    A scenario that expects nothing is expected not to fail. A finding that meets `expect` is still NOT_TESTED if its
    search was inconclusive or left something untested, unless `inconclusive` is what was expected.
    """
    relevant = relevant_to(finding.variant, expectations)
    # No failure was seen, but something speaks against an earlier failure being fixed.
    is_doubtful_pass = is_clean(finding) and finding.fix_doubt
    if finding.as_expected and not is_doubtful_pass:
        expects_inconclusive = any(item.conclusion == Conclusion.INCONCLUSIVE for item in relevant)
        is_fully_tested = finding.conclusion != Conclusion.INCONCLUSIVE and not gaps(finding)
        return Comparison.AS_EXPECTED if is_fully_tested or expects_inconclusive else Comparison.NOT_TESTED
    if any(map(expects_failure, relevant)):
        return _against_expected_failure(finding, relevant)
    if finding.saw_failure:
        return Comparison.REGRESSED
    # Nothing failed. If `expect` applies, the finding has not met it beyond doubt, so the pass is unproven.
    return Comparison.AS_EXPECTED if shows_no_failure(finding) and not relevant else _outcome_of_unproven_pass(finding)


def _against_expected_failure(finding: Finding, expected: list[Expectation]) -> Comparison:
    """Return how a finding differs from the failure in `expect`: that is fixed, is another failure, or has moved.

    Call it only for a finding that does not simply meet `expect`. An inconclusive search cannot show a move.
    """
    if not finding.saw_failure:
        return _fixed_if_shown(finding, expected_failing_points(expected), _ONE_PASS)
    patterns = [item.failure for item in expected if item.failure]
    is_expected_bug = finding.failure and all(map(Bug(finding.failure).fits, patterns))
    if not is_expected_bug or unaccounted(finding, expected):
        return Comparison.DIFFERENT_FAILURE
    return Comparison.NOT_TESTED if finding.conclusion == Conclusion.INCONCLUSIVE else Comparison.BOUNDARY_MOVED


def is_an_answer(finding: Finding, last: Finding | None) -> bool:
    """Return True if a finding replaces `last` as the one that later runs are compared with.

    A failure always does. A run without one does if it finished, and has shown any failure of `last` to be fixed.
    """
    if finding.saw_failure:
        return True
    return is_clean(finding) and (last is None or since(last, finding) in {Comparison.FIXED, Comparison.UNCHANGED})


def since(before: Finding, now: Finding) -> Comparison:
    """Return what has changed from an earlier run's finding to this one: regressed, fixed, moved and so on.

    If either run showed neither a failure nor that there is none, they cannot be compared, which is NOT_TESTED.
    """
    if now.outcome == Comparison.SKIPPED and is_telling(before):
        return Comparison.SKIPPED
    if not is_telling(before) or not is_telling(now):
        return Comparison.NOT_TESTED
    if not before.saw_failure:
        return Comparison.REGRESSED if now.saw_failure else Comparison.UNCHANGED
    if not now.saw_failure:
        return _fixed_if_shown(now, failing_values(before), passes_to_clear(before))
    # Only a new failure is a difference. An old one may just have been missed, as a hinted search tries fewer values.
    if not has_same_failure(before, now) or not all(_was_seen_in(each, before) for each in now.other_failures):
        return Comparison.DIFFERENT_FAILURE
    if Conclusion.INCONCLUSIVE in (before.conclusion, now.conclusion):
        return Comparison.UNCHANGED if before.conclusion == now.conclusion else Comparison.NOT_TESTED
    return Comparison.UNCHANGED if same_place(before, now) else Comparison.BOUNDARY_MOVED


def has_same_failure(a: Finding, b: Finding) -> bool:
    """Return True if two findings may be about one bug, or if neither has a failure.

    Each is taken by its main failure, or else by the first of its other failures.
    """
    one, other = (each.failure or next(iter(each.other_failures), None) for each in (a, b))
    if one is None or other is None:
        return one is None and other is None
    return Bug(one).may_be(other) or Bug(one).is_shown_in(other, same_place=same_place(a, b))


def is_telling(finding: Finding) -> bool:
    """Return True if the run showed either a failure or that there is none."""
    return finding.saw_failure or is_clean(finding)


def failing_values(finding: Finding) -> list[Any]:
    """Return the values of the axis that a later run must serve before this finding's failure counts as gone.

    That is the value from which it always failed, or else the first at which it failed. A finding that has only other
    failures than the one looked for gives all the values at which those came.
    """
    if finding.failure:
        values = [finding.fails_at if finding.always_fails_from is None else finding.always_fails_from]
    else:
        values = [value for other in finding.other_failures for value in other.values]
    return [value for value in values if value is not None]


def passes_to_clear(finding: Finding) -> Clearance:
    """Return how often a later run must pass before this finding's failure counts as gone.

    Once is enough for a failure that never varied.
    """
    needed = clearance_of(finding)
    rate = finding.failure_rate
    return _ONE_PASS if needed.boots == 1 and rate.failures == rate.trials else needed


def _fixed_if_shown(finding: Finding, failing: Sequence[Any], needed: Clearance) -> Comparison:
    """Return FIXED if a search shows that an earlier failure is gone, and otherwise the outcome that it has earned.

    `failing` has the values that used to fail, and `needed` says how often each must pass. Whether the build or a
    setting has changed is not asked here, since the run has ruled on that.
    """
    if not shows_no_failure(finding):
        return _outcome_of_unproven_pass(finding)
    why_no_fix = rule_on_fix(evidence_in(finding, failing, needed, differs=True))
    return _outcome_of_unproven_pass(finding) if why_no_fix else Comparison.FIXED


def _outcome_of_unproven_pass(finding: Finding) -> Comparison:
    """Return the outcome of a search without a failure, which has not shown that there is none."""
    ruling = finding.objection.ruling if finding.objection else Ruling.NOT_TESTED
    return _SEEN_AFTER_ALL.get(ruling, Comparison.NOT_TESTED)


def _was_seen_in(failure: Failure, finding: Finding) -> bool:
    """Return True if a failure may be one of those that a finding has met."""
    return any(Bug(each).may_be(failure) for each in (finding.failure, *finding.other_failures) if each)


def same_place(a: Finding, b: Finding) -> bool:
    """Return True if two findings put the boundary between passing and failing values in the same place.

    For whole numbers, it is enough that the ranges in which the two boundaries may lie overlap. Other values must be
    equal, or one finding must first fail inside the other's band (the values that fail only at times).
    """
    ends = (a.passes_at, a.fails_at, b.passes_at, b.fails_at)
    if a.small_values_fail != b.small_values_fail:
        return False
    if all(type(end) is int for end in ends):
        (low_a, high_a), (low_b, high_b) = _boundary_range(a), _boundary_range(b)
        return max(low_a, low_b) < min(high_a, high_b)
    have_equal_ends = (a.passes_at, a.fails_at) == (b.passes_at, b.fails_at)
    return have_equal_ends or a.fails_at in _band_values(b) or b.fails_at in _band_values(a)


def _boundary_range(finding: Finding) -> list[float]:
    """Return the two numbers between which a finding's boundary lies, the lower first.

    One is the last passing value. The other is the first failing one or, for a band of values that fail only at times,
    the one from which all fail.
    """
    failing_end = finding.always_fails_from if finding.conclusion == Conclusion.BAND else finding.fails_at
    if failing_end is None:  # a band in which every value has passed at some time
        failing_end = -inf if finding.small_values_fail else inf
    return sorted([finding.passes_at, failing_end])


def _band_values(finding: Finding) -> list[Any]:
    """Return the tested values of a band (where probes fail only at times), and the value from which all fail.

    A finding that is no band has none.
    """
    if finding.conclusion != Conclusion.BAND:
        return []
    failing_end = [] if finding.always_fails_from is None else [finding.always_fails_from]
    return [*(row.value for row in inside_band(finding)), *failing_end]
