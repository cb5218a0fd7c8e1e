"""Says which settings of a matrix made a difference to the answer, and which made none."""

from collections import defaultdict
from collections.abc import Sequence

from harness.base.terms import Conclusion, Likeness, Symptom
from harness.logs.bug import Bug
from harness.records.result import Finding
from harness.rulings.coverage import shows_no_failure

_STEADY = {Conclusion.BOUNDARY, Conclusion.ALWAYS_FAILS}  # the others have ends that vary from run to run


def matters(findings: Sequence[Finding], setting: str) -> bool | None:
    """Return True if changing only this setting changed an answer, False if it never did, and None if not shown.

    Findings are compared within groups whose variants agree in every other setting of the matrix.
    """
    groups = defaultdict(list)
    for each in findings:
        groups[repr([value for name, value in each.variant.items() if name != setting])].append(each)
    verdicts = []
    for group in groups.values():
        # The firmest answer is the one from which the others can be told apart.
        firmest = max(group, key=lambda each: (shows_no_failure(each), _is_exact(each), bool(each.failure)))
        verdicts += [are_alike(firmest, each) for each in group if each is not firmest]
    # A verdict is True for the same answer, False for another, and None if neither is shown.
    if False in verdicts:
        return True
    return False if verdicts and all(verdicts) else None


def are_alike(one: Finding, other: Finding) -> bool | None:
    """Return True if two variants have the same answer, False if they differ, and None if neither is shown.

    The same answer is no failure in either, or one and the same exact, confirmed boundary.
    """
    if shows_no_failure(one) and shows_no_failure(other):
        return True
    if _are_shown_to_differ(one, other):
        return False
    both_are_exact = all(each.failure and _is_exact(each) for each in (one, other))
    answer, other_answer = ((each.conclusion, each.passes_at, each.fails_at) for each in (one, other))
    return True if both_are_exact and answer == other_answer else None


def _are_shown_to_differ(one: Finding, other: Finding) -> bool:
    """Return True if two variants fail in different ways, or if one of them passes where the other surely fails.

    If one has no failure, the other must fail at boot or at a value that the first passed. If both fail with what may
    be one bug, their boundaries are compared only if both are confirmed and do not vary from run to run.
    """
    for clean, rest in ((one, other), (other, one)):
        if shows_no_failure(clean):
            fails_at_boot = rest.failure is not None and rest.failure.symptom == Symptom.BOOT
            return fails_at_boot or _passes_where_fails(clean, rest)
    if not (one.failure and other.failure):
        return False
    if one.failure != other.failure and Bug(one.failure).likeness(other.failure) == Likeness.DIFFERENT:
        return True
    both_are_firm = all(each.confirmed and each.conclusion in _STEADY for each in (one, other))
    return both_are_firm and (_passes_where_fails(one, other) or _passes_where_fails(other, one))


def _passes_where_fails(one: Finding, other: Finding) -> bool:
    """Return True if `one` passed at a value at which `other` failed, or beyond the boundary of `other`."""
    passed_values = [row.value for row in one.tested if row.passes and not row.failures]
    if any(row.value in passed_values for row in other.tested if row.failures):
        return True
    first_failing = other.fails_at
    if other.conclusion not in _STEADY or not isinstance(first_failing, int | float):
        return False
    numbers = (value for value in passed_values if isinstance(value, int | float))
    return any(value <= first_failing if other.small_values_fail else value >= first_failing for value in numbers)


def _is_exact(finding: Finding) -> bool:
    """Return True if a finding has a confirmed edge that does not vary, with no untested value in it."""
    return finding.confirmed and finding.conclusion in _STEADY and finding.tolerance == 1 and not finding.gap
