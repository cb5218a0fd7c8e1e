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
    predictions: tuple[Hint, ...]  # where the last run and the configs' limits put an edge, the most trusted first
    follows_hints: bool
    suspect: int | None  # the value to send as the first request of the first server


def goal_of(problem: Problem) -> Goal:
    """Return the goal that a saved problem describes."""
    last_boundary = [problem.last_boundary] if problem.last_boundary else []
    # A limit is the first value that exceeds something in a config, so the value before it should pass.
    limits = [Hint(limit - 1, limit) for limit in sorted(problem.limits)]
    return Goal(
        repeats=problem.repeats,
        spare_boots=problem.spare_boots,
        first_failure=problem.first_failure,
        every_rung=problem.every_rung,
        every_value=problem.scan,
        known=problem.known,
        predictions=(*last_boundary, *limits),
        follows_hints=not (problem.midpoint or problem.scan),
        suspect=problem.suspect,
    )
