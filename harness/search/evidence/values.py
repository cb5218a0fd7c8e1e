"""What is known of each value, and the shape that it makes: stretches that pass or fail, and the edges between."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise


@dataclass(frozen=True)
class Stretch:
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
    def width(self) -> int:
        return abs(self.fails_at - self.passes_at)

    @property
    def direction(self) -> int:
        """+1 where large values fail, -1 where small ones do."""
        return 1 if self.fails_at > self.passes_at else -1


@dataclass(frozen=True)
class Values:
    """The values that have been probed, by what came of it."""

    probed: set[int]
    passing: set[int]
    failing: set[int]  # with the failure that the search is about. A value can be passing too
    blocked: set[int]  # cannot answer: refused, rejected, or hidden by another failure
    absent: set[int]  # blocked because the build does not exist, which costs neither an install nor a boot to learn
    troubled: set[int]  # blocked by the host or the harness, and not because vLLM declined

    @cached_property
    def answered(self) -> set[int]:
        """The values that have passed or failed."""
        return self.passing | self.failing

    @cached_property
    def mixed(self) -> bool:
        """True if some value has both passed and failed."""
        return not self.passing.isdisjoint(self.failing)

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The stretches of passing and of failing values, from the lowest. One that has done both counts as failing."""
        groups = groupby(sorted(self.answered), key=lambda value: value in self.failing)
        return [Stretch(tuple(values), fails) for fails, values in groups]

    @cached_property
    def edges(self) -> list[Edge]:
        """Each place where a stretch of passing values meets one of failing values, from the lowest.

        Both sides of an `Edge` start with the value nearest to the other side, so the lower stretch is reversed.
        """
        return [
            Edge(low.values[::-1], high.values) if high.failing else Edge(high.values, low.values[::-1])
            for low, high in pairwise(self.stretches)
        ]

    @cached_property
    def period(self) -> int | None:
        """The distance between failing stretches, if three or more are evenly spaced."""
        if sum(stretch.failing for stretch in self.stretches) < 3:
            return None
        # A stretch at the low end may have started below the range, so its start says nothing.
        starts = [stretch.values[0] for stretch in self.stretches[1:] if stretch.failing]
        distances = {later - start for start, later in pairwise(starts)}
        return distances.pop() if len(distances) == 1 else None

    def is_untried(self, value: int) -> bool:
        """Return True if a value has no answer yet and can still give one."""
        return value not in self.answered and value not in self.blocked

    def blocked_between(self, start: int, end: int) -> list[int]:
        """Return the blocked values between two, in order from `start`."""
        low, high = sorted((start, end))
        return sorted((value for value in self.blocked if low < value < high), reverse=end < start)

    def first_blocked_beyond(self, direction: int) -> int | None:
        """Return the nearest untestable value above (`direction` 1) or below (-1) all that passed or failed, or None.

        A build that does not exist (`absent`) does not count.
        """
        outermost = max(value * direction for value in self.answered)
        beyond = (value for value in self.blocked - self.absent if value * direction > outermost)
        return min(beyond, key=lambda value: value * direction, default=None)
