"""A case that the reducer may try, and the ways to make one from another."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.commands.shared.retest import Retester
from harness.scenario import axes
from harness.scenario.schema import Point
from harness.scenario.workload import leaves

Place = tuple[str | int, ...]  # the keys that lead to a setting, such as ("server", "args", "seed")


@dataclass(frozen=True)
class Candidate:
    """The point that should fail and, on one axis, the value that should pass."""

    point: Point
    axis: str | None = None  # None if there is no passing side
    passes_at: Any = None

    @property
    def fails_at(self) -> Any:
        return axes.lookup(self.point, self.axis) if self.axis else None

    @property
    def passing(self) -> Point | None:
        return axes.point_at(self.point, {self.axis: self.passes_at}) if self.axis else None

    @property
    def is_one_request(self) -> bool:
        return self.point.workload.is_one_request and self.point.request.turns == 1

    @property
    def longest_prompt(self) -> int | None:
        """The most tokens of any generated prompt, or None if no prompt is generated."""
        sending = leaves(self.point.request, self.point.workload)
        lengths = (request.longest for request, workload in sending if not (workload.replay or workload.script))
        return max(filter(None, lengths), default=None)

    def data(self) -> dict[str, Any]:
        """Return the failing point as JSON-like data."""
        return self.point.model_dump(mode="json")

    def at(self, place: Place) -> Any:
        """Return the value at a place."""
        return _value_at(self.data(), place)

    def is_on_axis(self, place: Place) -> bool:
        """Return True if a place holds the axis, or lies inside it."""
        path = axes.path_of(self.axis) if self.axis else ()
        return bool(path) and all(str(key) == other for key, other in zip(place, path, strict=False))

    def changed(self, values: Mapping[Place, Any], without: Iterable[Place] = ()) -> "Candidate | None":
        """Return the case with some `values` set, and the settings in `without` left out so that they get defaults.

        Each setting is named by its place, the path of keys that leads to it. Return None if the result is not valid,
        if the failing value of the axis has changed, or if the passing and the failing side have become the same.
        """
        data = self.data()
        for (*above, key), value in values.items():
            _value_at(data, above)[key] = value
        for *above, key in sorted(without, reverse=True):  # what is inside a block, or later in a list, goes first
            del _value_at(data, above)[key]
        try:
            changed = replace(self, point=Point.model_validate(data))
            return changed if changed.fails_at == self.fails_at and changed.passing != changed.point else None
        except ValueError:
            return None

    def between(self, passes_at: int, fails_at: int) -> "Candidate | None":
        """Return the case with a new passing and a new failing value of its axis.

        Return None if either value is not valid, or if both give the same point.
        """
        try:
            moved = Candidate(axes.point_at(self.point, {self.axis or "": fails_at}), self.axis, passes_at)
            return moved if moved.passing != moved.point else None
        except ValueError:
            return None


Try = tuple[str, Candidate | None]  # a label, and the case, which is None if it is not valid
Step = Callable[[Candidate], Iterable[Try]]  # yields the ways to take one step from a case, the boldest first


def first_candidate(retester: Retester) -> Candidate:
    """Return a run's failure as the case that reducing starts from.

    It also has the value of the axis that passed, unless there is none or the failure needs earlier probes.
    """
    case, axis = retester.case, retester.scenario.axis
    failing = retester.point(case.failing, {})
    if axis is None or case.passing is None or case.history:
        return Candidate(failing)
    return Candidate(failing, axis, axes.lookup(retester.point(case.passing, {}), axis))


def traffic_places(data: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Yield each setting of a point's `request` and `workload` as its path of keys and its value.

    `data` is the point as plain data. The settings inside each part of `steps` or `mix` are included.
    """

    def inside(block: Mapping[str, Any], block_place: Place) -> Iterator[tuple[Place, Any]]:
        for key, value in block.items():
            if key in {"steps", "mix"}:
                for number, part in enumerate(value):
                    yield from inside(part, (*block_place, key, number))
            else:
                yield (*block_place, key), value

    for name in ("request", "workload"):
        yield from inside(data.get(name, {}), (name,))


def _value_at(data: Any, place: Iterable[str | int]) -> Any:
    """Return the value that these keys lead to in nested data."""
    for key in place:
        data = data[key]
    return data
