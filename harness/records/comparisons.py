"""Compares a finding with `expect` or with an earlier run."""

from collections.abc import Sequence
from math import inf
from typing import Any

from harness.base.errors import ExitStatus
from harness.base.terms import Conclusion, Likeness
from harness.probe.bug import Bug
from harness.records.cases import clearance_of
from harness.records.expectations import expected_failing_points, expects_failure, relevant_to, unaccounted
from harness.records.result import Comparison, Finding, Result
from harness.records.sides import inside_band
from harness.scenario.schema import Expectation


def against(finding: Finding, expectations: Sequence[Expectation]) -> Comparison:
    """Compare a finding with `expect`. A scenario that expects nothing is expected not to fail."""
    relevant = relevant_to(finding.variant, expectations)
    if not any(map(expects_failure, relevant)):
        if finding.saw_failure and not finding.as_expected:
            return Comparison.REGRESSED
        met = is_clean(finding) if finding.as_expected is None else finding.as_expected
        # A server that refuses the request which once killed it has not been shown to survive it.
        return Comparison.AS_EXPECTED if met and not refused_rungs(finding) else Comparison.NOT_TESTED
    if finding.as_expected:
        return Comparison.AS_EXPECTED
    if not finding.saw_failure:
        return _fixed(finding, expected_failing_points(relevant))
    patterns = [item.failure for item in relevant if item.failure]
    if (
        not finding.failure
        or unaccounted(finding, relevant)
        or not all(Bug(finding.failure).fits(each) for each in patterns)
    ):
        return Comparison.DIFFERENT_FAILURE
    return Comparison.NOT_TESTED if finding.conclusion == Conclusion.INCONCLUSIVE else Comparison.BOUNDARY_MOVED


def refused_rungs(finding: Finding) -> list[Any]:
    """Return the rungs that the server refused or rejected."""
    return [row.value for row in finding.tested if row.rung and row.value in finding.untested]


def is_an_answer(finding: Finding, last: Finding | None) -> bool:
    """Return True if a finding replaces `last` as the one that later runs are compared with."""
    return finding.saw_failure or (
        is_clean(finding) and (last is None or since(last, finding) != Comparison.NOT_TESTED)
    )


def since(before: Finding, now: Finding) -> Comparison:
    """Compare a finding with the one of an earlier run."""
    if now.outcome == Comparison.SKIPPED and is_telling(before):
        return Comparison.SKIPPED
    if not is_telling(before) or not is_telling(now):
        return Comparison.NOT_TESTED
    if not before.saw_failure:
        return Comparison.REGRESSED if now.saw_failure else Comparison.UNCHANGED
    if not now.saw_failure:
        points = [before.fails_at] if before.failure else [v for other in before.other_failures for v in other.values]
        cleared = not before.failure or _clears(now, before)
        return _fixed(now, [point for point in points if point is not None]) if cleared else Comparison.NOT_TESTED
    # A hinted search tries fewer values, so a failure that it did not meet may still be there.
    if not has_same_failure(before, now) or not set(_signatures(now)) <= set(_signatures(before)):
        return Comparison.DIFFERENT_FAILURE
    if Conclusion.INCONCLUSIVE in (before.conclusion, now.conclusion):
        return Comparison.UNCHANGED if before.conclusion == now.conclusion else Comparison.NOT_TESTED
    return Comparison.UNCHANGED if _same_place(before, now) else Comparison.BOUNDARY_MOVED


def has_same_failure(a: Finding, b: Finding) -> bool:
    """Return True if two findings are about one bug, as far as their logs tell."""
    differs = a.failure and b.failure and Bug(a.failure).likeness(b.failure) == Likeness.DIFFERENT
    return _signatures(a)[:1] == _signatures(b)[:1] and not differs


def is_clean(finding: Finding) -> bool:
    """Return True if the search finished and saw no failure of any kind."""
    return finding.conclusion == Conclusion.NO_FAILURE and not finding.saw_failure


def is_telling(finding: Finding) -> bool:
    """Return True if the run showed either a failure or that there is none."""
    return finding.saw_failure or is_clean(finding)


def _fixed(finding: Finding, old_points: Sequence[Any]) -> Comparison:
    """Return `fixed` only if the values that used to fail were served, and nothing casts doubt on that."""
    served = [row.value for row in finding.tested if row.passes and not row.rejected]
    partly = finding.untested or any(row.rejected for row in finding.tested)
    shown = all(point in served for point in old_points) if old_points else not partly
    return Comparison.FIXED if is_clean(finding) and shown and not finding.fix_doubt else Comparison.NOT_TESTED


def _clears(now: Finding, before: Finding) -> bool:
    """Return True if a failure that varies has passed as often, and on as many boots, as its rate calls for."""
    needed, rate = clearance_of(before), before.failure_rate
    if needed.boots == 1 and rate.failures == rate.trials:
        return True
    rows = [row for row in now.tested if row.value in (before.fails_at, before.always_fails_from) or not now.axis]
    enough = (max(row.passing_boots, 1) >= needed.boots and row.passes >= needed.boots * needed.passes for row in rows)
    return needed.sufficient and any(enough)


def _signatures(finding: Finding) -> list[str]:
    return [failure.signature for failure in (finding.failure, *finding.other_failures) if failure]


def _same_place(a: Finding, b: Finding) -> bool:
    """Return True if two findings put the edge in the same place. Bands and wide brackets need only overlap."""
    ends = (a.passes_at, a.fails_at, b.passes_at, b.fails_at)
    if a.small_values_fail != b.small_values_fail:
        return False
    if all(type(end) is int for end in ends):
        (low_a, high_a), (low_b, high_b) = _edge_range(a), _edge_range(b)
        return max(low_a, low_b) < min(high_a, high_b)
    return ends[:2] == ends[2:] or a.fails_at in _band_values(b) or b.fails_at in _band_values(a)


def _edge_range(finding: Finding) -> list[float]:
    """Return the two numbers between which a finding's edge lies, the lower first."""
    far = finding.always_fails_from if finding.conclusion == Conclusion.BAND else finding.fails_at
    if far is None:  # a band in which every value has passed at some time
        far = -inf if finding.small_values_fail else inf
    return sorted([finding.passes_at, far])


def _band_values(finding: Finding) -> list[Any]:
    """Return the tested values at which a band's edge can be. Any other finding has none."""
    if finding.conclusion != Conclusion.BAND:
        return []
    far = [] if finding.always_fails_from is None else [finding.always_fails_from]
    return [*(row.value for row in inside_band(finding)), *far]


def for_git_bisect(result: Result) -> ExitStatus:
    """Return the status for `git bisect run`: bad on the failure, good if all was exercised, and else skip."""
    if result.exit_status == ExitStatus.INTERRUPTED:
        return ExitStatus.INTERRUPTED
    if any(finding.failure for finding in result.findings):
        return ExitStatus.FAILED
    good = (is_clean(finding) and not refused_rungs(finding) for finding in result.findings)
    return ExitStatus.OK if all(good) else ExitStatus.UNTESTABLE
