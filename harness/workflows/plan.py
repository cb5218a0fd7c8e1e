"""Turns a scenario's ladder into a problem for the search."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from harness.base.terms import Conclusion
from harness.models.configs import Configs
from harness.models.rules import crossings
from harness.probe import spec
from harness.records.events import Planned
from harness.records.expectations import expected_failing_points, relevant_to
from harness.records.result import Finding
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario
from harness.scenario.speculative import K
from harness.search.model import Hint, Problem


@dataclass(frozen=True)
class Method:
    """How to search. None of it changes what counts as evidence."""

    can_restart: bool = True
    midpoint: bool = False
    tolerance: int = 1
    configs: Configs | None = None  # without them, there are no hints from configs
    earlier: tuple[Finding, ...] = ()  # the last run's
    first_failure: bool = False  # any failure is answer enough


def plan(scenario: Scenario, variant: int, method: Method, served_length: int | None = None) -> Planned:
    """`served_length` is the limit that a live server reports, or 0 if it does not. It gives `max` its number."""
    axis = scenario.axis
    settings = axes.variants(scenario)[variant]
    base = axes.point_at(scenario, settings)
    values: list[Any] = scenario.ladder[axis] if axis else [None]
    listed = None if axis and axes.has_values_between(axis, values) else values
    rungs = {value for value in values if value != axes.LONGEST} if listed is None else set(range(len(values)))
    longest = listed is None and axes.LONGEST in values
    by_length = axis in axes.LENGTH_AXES and not base.request.messages and not scenario.scan
    if by_length and served_length:
        rest = base.request.max_tokens if axis == "prompt_tokens" else base.request.length or 0
        fits = max(served_length - rest, 1)
        # It also stands in for rungs that are too long, or nothing above the last one that fits would be seen.
        if longest or min(rungs) < fits < max(rungs):
            rungs.add(fits)
    rungs = rungs or {1}  # until then, any value will do to boot with
    for value in _known_points(scenario, settings, method) if listed is None else ():
        rungs |= {value} if type(value) is int and min(rungs) < value < max(rungs) else set()
    if scenario.scan:
        rungs = set(range(min(rungs), max(rungs) + 1))

    problem = Problem(
        tuple(sorted(rungs)),
        needs_boot=axes.needs_boot(axis),
        repeats=scenario.repeats,
        scan=scenario.scan,
        can_restart=method.can_restart,
        tolerance=method.tolerance if listed is None else 1,
        # A control is asked ahead for the values to come, and only plain bisection makes those known.
        midpoint=method.midpoint or base.checks.control,
        accumulates=axes.accumulates(axis) and method.can_restart,
        versions=axis in axes.VERSION_AXES and not scenario.scan,
        first_failure=method.first_failure,
    )
    planned = Planned(variant=variant, problem=problem, listed=listed, provisional=by_length and served_length is None)
    if (
        axis == "requests"
        and listed is None
        and not (base.workload.steps or base.workload.mix or base.request.turns > 1)
    ):
        planned = planned.model_copy(update={"counts_requests": True})
    if axis == "prompt_tokens":
        planned = _by_position(planned, base)
    if method.configs and listed is None:
        found = crossings(method.configs, partial(point, scenario, planned), problem.rungs)
        arithmetic = {value: str(each) for value, each in found.items()}
        planned = planned.model_copy(
            update={"problem": replace(planned.problem, limits=tuple(found)), "arithmetic": arithmetic}
        )
    return _with_last_boundary(planned, settings, scenario, method)


def _last_finding(scenario: Scenario, variant: dict[str, Any], method: Method) -> Finding | None:
    return next((old for old in method.earlier if (old.variant, old.axis) == (variant, scenario.axis)), None)


def _known_points(scenario: Scenario, variant: dict[str, Any], method: Method) -> list[Any]:
    """Where it failed last time, or is expected to. As rungs, they must be served before it counts as fixed."""
    last = _last_finding(scenario, variant, method)
    expected = expected_failing_points(relevant_to(variant, scenario.expect))
    return [last.fails_at, *expected] if last and last.failure else expected


def _with_last_boundary(planned: Planned, variant: dict[str, Any], scenario: Scenario, method: Method) -> Planned:
    """Only a plain, confirmed boundary: one that is found where a hint put it is not looked beyond."""
    last, problem = _last_finding(scenario, variant, method), planned.problem
    if not (last and last.conclusion == Conclusion.BOUNDARY and last.confirmed):
        return planned
    passes, fails = planned.position(last.passes_at), planned.position(last.fails_at)
    if passes is None or fails is None or not problem.rungs[0] <= passes < fails <= problem.rungs[-1]:
        return planned
    return planned.model_copy(update={"problem": replace(problem, last_boundary=Hint(passes, fails))})


def _by_position(planned: Planned, base: Point) -> Planned:
    """What the search needs to relate a prompt's length to the positions that its request reaches."""
    generated, k = base.request.max_tokens, (base.server.draft or {}).get(K) or 0
    # A request reads up to its last token but one, and a draft k beyond the last. Round numbers are also
    # tried as plain lengths, since limits are often written as `length >= 4096`.
    reaches = (generated + k if k else generated - 1, 1, 0)
    can_sweep = not base.request.ends_by_itself and spec.is_plain(base)
    problem = replace(planned.problem, reaches=reaches, can_sweep=can_sweep)
    return planned.model_copy(update={"problem": problem, "generated": generated, "k": k})


def point(scenario: Scenario, planned: Planned, position: int, span: int = 0) -> Point:
    varied = {scenario.axis: planned.value(position)} if scenario.axis else {}
    longer = {"max_tokens": planned.generated + span} if span else {}
    return axes.point_at(scenario, axes.variants(scenario)[planned.variant] | varied | longer)
