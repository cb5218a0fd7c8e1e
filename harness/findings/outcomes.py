"""What a finding means in the morning: against what the scenario expects, and against an earlier finding."""

from collections.abc import Sequence
from typing import Any

from harness.exits import ExitStatus
from harness.findings.expectations import expected_failing_points, expects_failure, relevant_to
from harness.result import Finding, Outcome, Result
from harness.scenario.axes import LENGTH_AXES
from harness.scenario.schema import Expectation
from harness.search.model import Conclusion


def against(finding: Finding, expectations: Sequence[Expectation]) -> Outcome:
    """A scenario that does not say what it expects is expected not to fail."""
    relevant = relevant_to(finding.variant, expectations)
    if finding.as_expected:
        return Outcome.AS_EXPECTED
    if not any(map(expects_failure, relevant)):
        if finding.saw_failure:
            return Outcome.REGRESSED
        return Outcome.AS_EXPECTED if is_clean(finding) and finding.as_expected is None else Outcome.NOT_TESTED
    if not finding.saw_failure:
        return _fixed(finding, expected_failing_points(relevant))
    patterns = [item.failure for item in relevant if item.failure]
    if finding.failure is None or not all(pattern.matches(finding.failure) for pattern in patterns):
        return Outcome.DIFFERENT_FAILURE
    return Outcome.NOT_TESTED if finding.conclusion == Conclusion.INCONCLUSIVE else Outcome.BOUNDARY_MOVED


def since(before: Finding, now: Finding) -> Outcome:
    if not is_telling(before) or not is_telling(now):
        return Outcome.NOT_TESTED
    if not before.saw_failure:
        return Outcome.REGRESSED if now.saw_failure else Outcome.UNCHANGED
    if not now.saw_failure:
        points = [before.fails_at] if before.failure else [v for other in before.other_failures for v in other.values]
        return _fixed(now, [point for point in points if point is not None])
    if _signature(before) != _signature(now):
        return Outcome.DIFFERENT_FAILURE
    if Conclusion.INCONCLUSIVE in (before.conclusion, now.conclusion):
        return Outcome.UNCHANGED if before.conclusion == now.conclusion else Outcome.NOT_TESTED
    return Outcome.UNCHANGED if _same_place(before, now) else Outcome.BOUNDARY_MOVED


def is_clean(finding: Finding) -> bool:
    return finding.conclusion == Conclusion.NO_FAILURE and not finding.saw_failure


def is_telling(finding: Finding) -> bool:
    return finding.saw_failure or is_clean(finding)


def _fixed(finding: Finding, old_points: Sequence[Any]) -> Outcome:
    """A server that now refuses the request has not been shown to survive it."""
    served = [row.value for row in finding.tested if row.passes and not row.rejected]
    partly = finding.untested or any(row.rejected for row in finding.tested)
    shown = all(point in served for point in old_points) if old_points else not partly
    return Outcome.FIXED if is_clean(finding) and shown else Outcome.NOT_TESTED


def _signature(finding: Finding) -> str:
    return (finding.failure or finding.other_failures[0]).signature


def _same_place(a: Finding, b: Finding) -> bool:
    ends = (a.passes_at, a.fails_at, b.passes_at, b.fails_at)
    if all(type(end) is int for end in ends) and a.small_values_fail == b.small_values_fail:
        # Brackets that were closed to a tolerance agree as long as they overlap.
        return bool(max(min(ends[:2]), min(ends[2:])) < min(max(ends[:2]), max(ends[2:])))
    return ends[:2] == ends[2:]


def for_git_bisect(result: Result) -> ExitStatus:
    """Bad for the failure that is looked for, good only if all was exercised, and else to be skipped."""
    if result.exit_status == ExitStatus.INTERRUPTED:
        return ExitStatus.INTERRUPTED
    if any(finding.failure for finding in result.findings):
        return ExitStatus.FAILED
    # In place of a rung that is too long, the longest that fits has been tried.
    good = (is_clean(each) and (each.axis in LENGTH_AXES or not each.untested) for each in result.findings)
    return ExitStatus.OK if all(good) else ExitStatus.UNTESTABLE
