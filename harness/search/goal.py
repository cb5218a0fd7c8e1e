"""How much the user asked of a search, whatever its axis."""

from dataclasses import dataclass

from harness.records.problem import Hint, KnownFailure, Problem


@dataclass(frozen=True)
class Goal:
    repeats: int  # passes that a value needs
    spare_boots: int  # the search ends once it has used this many beyond what its rungs need
    first_failure: bool  # stop there
    every_rung: bool  # after the boundary, also try the rungs that it did not need
    every_value: bool  # a scan: each value is a rung, and is tried whatever the others did
    known: KnownFailure | None  # a failure of an earlier run, which must be shown to be gone
    predictions: tuple[Hint, ...]  # where earlier searches and the configs' limits put an edge, the most trusted first
    explored: tuple[Hint, ...] | None  # the edges on a server that recovers, or None if none was explored
    follows_hints: bool
    suspect: int | None  # the value to send as the first request of the first server


def goal_of(problem: Problem) -> Goal:
    """Return the goal that a saved problem describes."""
    explored = [edge for edge in problem.explored or () if edge.above < edge.at_most]  # a hint is of a rising edge
    earlier = filter(None, [*explored, problem.last_boundary, problem.neighbour])
    # A limit is the first value that exceeds something in a config, so the value before it should pass.
    limits = [Hint(limit - 1, limit) for limit in sorted(problem.limits)]
    return Goal(
        repeats=problem.repeats,
        spare_boots=problem.spare_boots,
        first_failure=problem.first_failure,
        every_rung=problem.every_rung,
        every_value=problem.scan,
        known=problem.known,
        predictions=tuple(dict.fromkeys([*earlier, *limits])),
        explored=problem.explored,
        follows_hints=not (problem.midpoint or problem.scan),
        suspect=problem.suspect,
    )
