"""Groups the tested values into runs that pass and runs that fail, and finds the edges between them."""

from dataclasses import dataclass
from itertools import groupby, pairwise

from harness.search.evidence import Evidence


@dataclass(frozen=True)
class Run:
    """Tested values, ascending, with no value of the other sort between them."""

    values: tuple[int, ...]
    failing: bool


@dataclass(frozen=True)
class Edge:
    """Where passing turns into failing. Each side starts with the value nearest to the other."""

    passing: tuple[int, ...]
    failing: tuple[int, ...]

    @property
    def passes_at(self) -> int:
        return self.passing[0]

    @property
    def fails_at(self) -> int:
        return self.failing[0]

    @property
    def step(self) -> int:
        """+1 where large values fail, -1 where small ones do."""
        return 1 if self.fails_at > self.passes_at else -1


def runs(evidence: Evidence) -> list[Run]:
    """Return the runs of passing and of failing values, from the lowest."""
    return runs_of(evidence.passing_values, evidence.failing_values)


def runs_of(passing: set[int], failing: set[int]) -> list[Run]:
    """Return the runs of these values. One that is in both sets counts as failing."""
    return [Run(tuple(values), fails) for fails, values in groupby(sorted(passing | failing), failing.__contains__)]


def edges(found: list[Run]) -> list[Edge]:
    """Return the edge between each two neighbouring runs."""
    return [
        Edge(low.values[::-1], high.values) if high.failing else Edge(high.values, low.values[::-1])
        for low, high in pairwise(found)
    ]


def period(found: list[Run]) -> int | None:
    """Return the distance between failing runs, if three or more are evenly spaced."""
    # A run at the low end may have started below the range, so its start says nothing.
    starts = [run.values[0] for run in found[1:] if run.failing]
    distances = {b - a for a, b in pairwise(starts)}
    return distances.pop() if len(distances) == 1 and sum(run.failing for run in found) >= 3 else None


def midpoints(low: int, high: int, depth: int) -> list[int]:
    """Return every value that midpoint bisection may try in its next `depth` steps."""
    if high - low < 2 or not depth:
        return []
    middle = low + round((high - low) / 2)
    return [middle, *midpoints(low, middle, depth - 1), *midpoints(middle, high, depth - 1)]
