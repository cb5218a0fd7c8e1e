"""Chooses the axis for a saved problem."""

from harness.records.problem import Problem
from harness.search.axes.axis import Axis
from harness.search.axes.builds import BuildAxis
from harness.search.axes.request import RequestAxis
from harness.search.axes.server import ServerAxis
from harness.search.axes.traffic import TrafficAxis


def axis_of(problem: Problem) -> Axis:
    """Return the axis that a saved problem describes."""
    if problem.versions:
        return BuildAxis(problem)
    if problem.needs_boot:
        return ServerAxis(problem)
    if problem.accumulates:
        return TrafficAxis(problem)
    return Axis(problem) if problem.fresh else RequestAxis(problem)
