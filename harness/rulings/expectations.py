"""Compares a finding with what the scenario expects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.base.terms import Conclusion
from harness.logs.bug import Bug
from harness.records.result import OtherFailure, SearchResult
from harness.scenario.schema import Expectation, Range


@dataclass(frozen=True)
class Mismatch:
    """One key of `expect` that a search's result does not meet. `report/reasons.py` words it."""

    key: str
    found: Any  # of a failure, its signature
    wanted: Any = None


def mismatches(finding: SearchResult, expectations: Sequence[Expectation]) -> list[Mismatch] | None:
    """Return each way in which a finding differs from the scenario's `expect`. An empty list means that it is met.

    Return None if there is nothing to compare: no expectation applies to the finding's variant, or the search ended
    inconclusive without a failure, and that was not the expected conclusion.
    """
    relevant = relevant_to(finding.variant, expectations)
    untested = finding.conclusion == Conclusion.INCONCLUSIVE and not finding.saw_failure
    is_expected_conclusion = any(item.conclusion == finding.conclusion for item in relevant)
    if not relevant or (untested and not is_expected_conclusion):
        return None
    others = [Mismatch("other_failures", other.signature) for other in unaccounted(finding, relevant)]
    return [each for item in relevant for each in _mismatches_with(item, finding)] + others


def relevant_to(variant: Mapping[str, Any], expectations: Sequence[Expectation]) -> list[Expectation]:
    """Return the expectations that apply to a variant."""
    return [item for item in expectations if all(variant.get(name) == value for name, value in item.variant.items())]


def unaccounted(finding: SearchResult, relevant: Sequence[Expectation]) -> list[OtherFailure]:
    """Return the finding's other failures that no expectation allows."""
    allowed = [pattern for item in relevant for pattern in item.other_failures]
    return [other for other in finding.other_failures if not any(Bug(other).fits(pattern) for pattern in allowed)]


def expects_failure(item: Expectation) -> bool:
    """Return True if the expectation describes a failure."""
    if item.conclusion is not None:
        return item.conclusion not in {Conclusion.NO_FAILURE, Conclusion.INCONCLUSIVE}
    names_a_value = any(value is not None for value in (item.passes_at, item.fails_at, item.always_fails_from))
    return bool(names_a_value or item.failure or item.confirmed)


def expected_failing_points(expectations: Sequence[Expectation]) -> list[Any]:
    """Return the values that are expected to fail, with a band's surest one first."""
    points = (
        _surest_failing_value(point, item) for item in expectations for point in (item.always_fails_from, item.fails_at)
    )
    return [point for point in points if point is not None]


def _surest_failing_value(point: Any, expectation: Expectation) -> Any:
    """Return the one value that is surest to fail, of an expected failing value or min/max range (`point`).

    A single value is returned as it is. Of a range, that is the end farther from the expectation's `passes_at`.
    """
    if not isinstance(point, Range):
        return point
    passes = getattr(expectation.passes_at, "min", expectation.passes_at)  # it may be a range too
    # Small values fail if the passing value lies at or above the top of the range, and not at its bottom.
    small_values_fail = None not in (passes, point.min, point.max) and passes > point.min and passes >= point.max
    return point.min if small_values_fail else point.max


def _mismatches_with(expected: Expectation, finding: SearchResult) -> Iterator[Mismatch]:
    """Yield each field that one expectation sets and that the finding does not meet."""
    for name in ("conclusion", "passes_at", "fails_at", "always_fails_from", "confirmed"):
        wanted, got = getattr(expected, name), getattr(finding, name)
        if name in expected.model_fields_set and not _meets(got, wanted):
            yield Mismatch(key=name, found=got, wanted=wanted)
    if "failure" in expected.model_fields_set:
        pattern = expected.failure
        failure = finding.failure
        both_are_absent = failure is None and pattern is None
        fits = Bug(failure).fits(pattern) if failure and pattern else both_are_absent
        if not fits:
            yield Mismatch(key="failure", found=failure.signature if failure else None, wanted=pattern)


def _meets(got: Any, wanted: Any) -> bool:
    """Return True if a value equals the expected one, or lies in the expected range."""
    if not isinstance(wanted, Range):
        return bool(got == wanted)
    if not isinstance(got, int | float):
        return False
    return (wanted.min is None or wanted.min <= got) and (wanted.max is None or got <= wanted.max)
