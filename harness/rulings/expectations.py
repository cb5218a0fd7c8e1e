"""Compares a finding with what the scenario expects."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from harness.base.terms import Conclusion
from harness.logs.bug import Bug
from harness.records.result import Finding, OtherFailure
from harness.scenario.schema import Expectation, Range


def judged(finding: Finding, expectations: Sequence[Expectation]) -> Finding:
    """Return the finding with `as_expected` and `unexpected` filled in."""
    relevant = relevant_to(finding.variant, expectations)
    untested = finding.conclusion == Conclusion.INCONCLUSIVE and not finding.saw_failure
    differences = [difference for item in relevant for difference in _differences(finding, item)]
    differences += [f"it also fails with {other.signature}" for other in unaccounted(finding, relevant)]
    # A search that could not run has met no expectation and broken none.
    if not relevant or (untested and not any(item.conclusion == finding.conclusion for item in relevant)):
        return finding
    return finding.model_copy(update={"as_expected": not differences, "unexpected": differences})


def relevant_to(variant: Mapping[str, Any], expectations: Sequence[Expectation]) -> list[Expectation]:
    """Return the expectations that apply to a variant."""
    return [item for item in expectations if all(variant.get(name) == value for name, value in item.variant.items())]


def unaccounted(finding: Finding, relevant: Sequence[Expectation]) -> list[OtherFailure]:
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
    points = (_far_end(point, item) for item in expectations for point in (item.always_fails_from, item.fails_at))
    return [point for point in points if point is not None]


def _far_end(point: Any, item: Expectation) -> Any:
    """Return a value as it is. Of a range, return the end that is farther from the passing side, and sure to fail."""
    if not isinstance(point, Range):
        return point
    passes = getattr(item.passes_at, "min", item.passes_at)
    small_fail = None not in (passes, point.min, point.max) and passes > point.min and passes >= point.max
    return point.min if small_fail else point.max


def _differences(finding: Finding, expected: Expectation) -> list[str]:
    """Return a sentence for each field in which the finding is not as expected."""
    found = []
    for name in ("conclusion", "passes_at", "fails_at", "always_fails_from", "confirmed"):
        wanted, got = getattr(expected, name), getattr(finding, name)
        if name in expected.model_fields_set and not _meets(got, wanted):
            found.append(f"{name} is {_shown(got)}, not {_shown(wanted)}")
    if "failure" in expected.model_fields_set:
        pattern, failure = expected.failure, finding.failure
        if (pattern is None) != (failure is None) or (pattern and failure and not Bug(failure).fits(pattern)):
            wanted = pattern and pattern.model_dump(exclude_none=True)
            found.append(f"the failure is {failure.signature if failure else 'none'}, not {_shown(wanted)}")
    return found


def _meets(got: Any, wanted: Any) -> bool:
    if not isinstance(wanted, Range):
        return bool(got == wanted)
    if not isinstance(got, int | float):
        return False
    return (wanted.min is None or wanted.min <= got) and (wanted.max is None or got <= wanted.max)


def _shown(value: Any) -> str:
    if isinstance(value, Range):
        ends = (("at least", value.min), ("at most", value.max))
        return " and ".join(f"{word} {end}" for word, end in ends if end is not None)
    return value if isinstance(value, str) else json.dumps(value)
