"""Says which settings of a matrix made a difference to the answer, and which made none."""

from collections import defaultdict
from collections.abc import Sequence

from harness.base.terms import Conclusion, Likeness, Symptom
from harness.logs.bug import Bug
from harness.records.result import Finding
from harness.rulings.coverage import shows_no_failure

_STEADY = {Conclusion.BOUNDARY, Conclusion.ALWAYS_FAILS}  # the others have ends that vary from run to run


def matters(findings: Sequence[Finding], setting: str) -> bool | None:
    """Return True if changing only this setting changed an answer, False if it never did, and None if not shown."""
    groups = defaultdict(list)
    for each in findings:
        groups[repr([value for name, value in each.variant.items() if name != setting])].append(each)
    alike = []
    for group in groups.values():
        # The firmest answer is the one from which the others can be told apart.
        first = max(group, key=lambda each: (shows_no_failure(each), _is_exact(each), bool(each.failure)))
        alike += [are_alike(first, each) for each in group if each is not first]
    if False in alike:
        return True
    return False if alike and all(alike) else None


def are_alike(one: Finding, other: Finding) -> bool | None:
    """Return True if two variants have the same answer, False if they differ, and None if neither is shown."""
    clean = [each for each in (one, other) if shows_no_failure(each)]
    if len(clean) == 2:
        return True
    if clean:
        rest = other if clean[0] is one else one
        fails_at_boot = rest.failure and rest.failure.symptom == Symptom.BOOT
        return False if fails_at_boot or _passes_where_fails(clean[0], rest) else None
    if not (one.failure and other.failure):
        return None
    if one.failure != other.failure and Bug(one.failure).likeness(other.failure) == Likeness.DIFFERENT:
        return False
    if not all(each.confirmed and each.conclusion in _STEADY for each in (one, other)):
        return None
    if _passes_where_fails(one, other) or _passes_where_fails(other, one):
        return False
    ends = [(each.conclusion, each.passes_at, each.fails_at) for each in (one, other)]
    return True if _is_exact(one) and _is_exact(other) and ends[0] == ends[1] else None


def _passes_where_fails(one: Finding, other: Finding) -> bool:
    """Return True if `one` passed at a value at which `other` failed, or beyond the boundary of `other`."""
    passed = [row.value for row in one.tested if row.passes and not row.failures]
    if any(row.value in passed for row in other.tested if row.failures):
        return True
    if other.conclusion not in _STEADY or not isinstance(edge := other.fails_at, int | float):
        return False
    numbers = (value for value in passed if isinstance(value, int | float))
    return any(value <= edge if other.small_values_fail else value >= edge for value in numbers)


def _is_exact(finding: Finding) -> bool:
    return finding.confirmed and finding.conclusion in _STEADY and finding.tolerance == 1 and not finding.gap
