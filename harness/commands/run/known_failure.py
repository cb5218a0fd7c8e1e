"""What a run must show before it may call a known failure gone, as a nightly run or `--git-bisect` does.

The last run that failed gives the rate. Without one, `expect` or `look_for` may say that the failure is of a kind that
varies. `--git-bisect` assumes that it varies, unless it is named as one that does not. A ladder over `vllm` is
run because its last build is thought to fail, so that build is held to the same rule.
"""

from collections.abc import Iterable
from typing import Any

from harness.base.terms import Conclusion, Kind, Symptom
from harness.journal.cases import clearance_of
from harness.records.events import Planned
from harness.records.problem import KnownFailure
from harness.records.result import Finding
from harness.rulings.expectations import expected_failing_points, expects_failure, relevant_to
from harness.runner.options import Job
from harness.scenario import axes, versions
from harness.scenario.schema import FailurePattern
from harness.search.chance import Clearance, clearance

_STEADY_KINDS = {Kind.PYTHON_EXCEPTION, Kind.CONFIG_ERROR}
_DEVICE_EXCEPTIONS = ("AcceleratorError", "RuntimeError", "OutOfMemoryError", "DistBackendError")
# What is taken to have been seen, of requests or of boots: so many failures, and so many passes.
_SOME_REQUESTS, _BOTH_FAILED, _ONE_FAILED = (3, 7), (2, 0), (1, 0)


def known_failure(planned: Planned, job: Job, last: Finding | None) -> KnownFailure | None:
    """Return where a variant is known to fail, and how many passes there would show that the failure is gone.

    That is known from `last`, the previous run's finding, or else from `expect`. Under --git-bisect, and on a ladder
    over `vllm`, a failure is assumed. Return None if none is known, or if the scenario's `repeats` are enough.
    """
    variant = axes.variants(job.scenario)[planned.variant]
    expected = [item for item in relevant_to(variant, job.expect) if expects_failure(item)]
    needed: Clearance | None
    if last and last.failure:
        needed, values = clearance_of(last), [last.always_fails_from, last.fails_at]
    elif expected or job.options.git_bisect or job.scenario.axis == versions.AXIS:
        patterns = [job.scenario.look_for, *(item.failure for item in expected)]
        conclusions = {item.conclusion for item in expected}
        needed, values = _assumed_clearance(patterns, conclusions, job), expected_failing_points(expected)
    else:
        return None
    if needed is None:
        return None
    return KnownFailure(_first_position(planned, values), needed.boots, needed.passes, needed.sufficient)


def _first_position(planned: Planned, values: Iterable[Any]) -> int:
    """Return the position of the first of these values that lies within the ladder, or else that of the last rung."""
    rungs = planned.problem.rungs
    for position in map(planned.position, values):
        if position is not None and rungs[0] <= position <= rungs[-1]:
            return position
    return rungs[-1]


def _assumed_clearance(
    patterns: list[FailurePattern | None], conclusions: set[str | None], job: Job
) -> Clearance | None:
    """Return how many passes, on how many boots, show that a failure is gone when its rate has not been measured.

    `patterns` and `conclusions` are what the scenario says of the failure. One that may differ from boot to boot needs
    several boots, and a flaky one needs many passes on one. Return None for any other.
    """
    answers = {_may_vary(pattern) for pattern in patterns if pattern} - {None}
    # Where no pattern says, a failure on a GPU may vary, and --git-bisect cannot afford a wrong `good`.
    may_vary = any(answers) if answers else bool(job.gpus or job.options.git_bisect)
    # `clearance` needs counts of failures and passes. None were measured, so these are assumed ones.
    if may_vary or Conclusion.BAND in conclusions:
        return clearance(requests=_BOTH_FAILED, boots=_BOTH_FAILED, steady=False)
    if Conclusion.FLAKY in conclusions or job.options.git_bisect:
        return clearance(requests=_SOME_REQUESTS, boots=_ONE_FAILED, steady=True)
    return None


def _may_vary(pattern: FailurePattern) -> bool | None:
    """Return whether a pattern's failure may differ from boot to boot, or None if the pattern does not say."""
    if pattern.kind:
        return pattern.kind not in _STEADY_KINDS
    if pattern.symptom == Symptom.HANG:
        return True
    return pattern.exception.endswith(_DEVICE_EXCEPTIONS) if pattern.exception else None
