"""Says which settings of a matrix made a difference to the answer, and which made none."""

from collections import defaultdict
from collections.abc import Sequence

from harness.base.terms import Conclusion, Likeness
from harness.probe.bug import Bug
from harness.records.result import Finding
from harness.rulings.coverage import shows_no_failure

_EXACT = {Conclusion.BOUNDARY, Conclusion.ALWAYS_FAILS}  # the others have ends that vary from run to run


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
    clean = [shows_no_failure(each) for each in (one, other)]
    if all(clean):
        return True
    if any(clean) and (one.failure or other.failure):
        return False
    if not (one.failure and other.failure):
        return None
    if one.failure != other.failure and Bug(one.failure).likeness(other.failure) == Likeness.DIFFERENT:
        return False
    if not (_is_exact(one) and _is_exact(other)):
        return None
    if (one.conclusion, one.passes_at, one.fails_at) == (other.conclusion, other.passes_at, other.fails_at):
        return True
    is_wide = any(each.tolerance > 1 or each.gap for each in (one, other))
    return None if is_wide and not (_passes_where_fails(one, other) or _passes_where_fails(other, one)) else False


def _passes_where_fails(one: Finding, other: Finding) -> bool:
    """Return True if the two brackets do not overlap, with that of `one` further on."""
    if not (isinstance(one.passes_at, int) and isinstance(other.fails_at, int)):
        return False
    return one.passes_at <= other.fails_at if other.small_values_fail else one.passes_at >= other.fails_at


def _is_exact(finding: Finding) -> bool:
    return finding.confirmed and finding.conclusion in _EXACT
