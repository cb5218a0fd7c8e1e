"""Where values lie on a drawn axis, and which stretches of it pass and fail. Nothing here draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import isfinite, log
from typing import Any

from harness.base.terms import Conclusion
from harness.records.result import Finding, Result, ValueRow
from harness.report.figures import DIFFERENT, FAILS, PASSES, SOMETIMES, STRAY, UNTESTED, Mark
from harness.rulings import sides
from harness.scenario.axes import LENGTH_AXES

_WIDE = 32  # if the largest value is this many times the smallest, the axis is logarithmic
_MARGIN = 0.04


@dataclass(frozen=True)
class Scale:
    """The values of a run's axis in order. Numbers lie at their own value, and anything else at its index."""

    values: Sequence[Any]
    numeric: bool
    logarithmic: bool

    def place(self, value: Any) -> float:
        """Return the coordinate of a value."""
        return float(value if self.numeric else self.values.index(value))

    @property
    def half_step(self) -> float:
        """Return how far a value reaches on each side: halfway to the next whole number, or nowhere for a fraction."""
        return 0 if self.numeric and any(isinstance(value, float) for value in self.values) else 0.5

    @property
    def ends(self) -> tuple[float, float]:
        """Return the coordinates at which the axis starts and ends."""
        low, high = (self.place(self.values[0]), self.place(self.values[-1])) if self.values else (0, 0)
        low = low - self.half_step
        high = high + self.half_step
        if self.logarithmic:
            factor = (high / low) ** (_MARGIN / 2)
            return low / factor, high * factor
        margin = (high - low) * _MARGIN / 2 or 1
        return low - margin, high + margin

    def share(self, place: float) -> float:
        """Return how far along the axis a coordinate is, from 0 to 1."""
        low, high, at = (log(each) if self.logarithmic else each for each in (*self.ends, place))
        return (at - low) / (high - low) if high > low else 0.5


def scale_of(result: Result) -> Scale:
    """Return one scale for all that a run's variants tried or left out."""
    seen = [probe.value for probe in result.probe_log if not probe.aside]
    for finding in result.findings:
        seen += [*(row.value for row in finding.tested), *finding.not_tried]
    if seen and all(type(value) in (int, float) and isfinite(value) for value in seen):
        values = sorted(set(seen))
        periodic = any(finding.period for finding in result.findings)
        is_wide = 1 <= values[0] <= values[-1] / _WIDE
        return Scale(values, numeric=True, logarithmic=is_wide and not periodic)
    rungs: list[Any] = next(iter(result.settings.get("ladder", {}).values()), [])
    return Scale(_in_order_of(rungs, seen), numeric=False, logarithmic=False)


def _in_order_of(rungs: list[Any], seen: list[Any]) -> list[Any]:
    """Return each seen value once: those that are rungs in the ladder's order, and then the others."""
    ordered: list[Any] = []
    for value in (*rungs, *seen):
        if value in seen and value not in ordered:
            ordered.append(value)
    return ordered


def value_mark(row: ValueRow, finding: Finding) -> Mark:
    """Return the mark for all the probes of one value together."""
    if row.value in finding.stray_failures:
        return STRAY
    if row.failures:
        return SOMETIMES if row.passes else FAILS
    if row.other_failures:
        return DIFFERENT
    return PASSES if row.passes else UNTESTED


def edge_ends(finding: Finding) -> list[Any]:
    """Return the passing and the failing end of a boundary or a band, or nothing if there is no single edge.

    In a boundary, either end may be a null value. A band that never always fails reaches to the last value tried.
    """
    if finding.conclusion == Conclusion.BAND:
        far = finding.always_fails_from
        return [finding.passes_at, sides.failing_side(finding)[-1].value if far is None else far]
    both = finding.passes_at is not None and finding.fails_at is not None
    single = finding.conclusion == Conclusion.BOUNDARY or (both and not finding.failing_ranges)
    return [finding.passes_at, finding.fails_at] if finding.axis and single else []


def stretches(finding: Finding, scale: Scale) -> list[tuple[float, float, Mark]]:
    """Return the start, the end and the outcome of each run of neighbouring values that did the same.

    What lies between two different outcomes was not tried, and is in no stretch. Nor is the inside of a band.
    """
    band = sides.inside_band(finding) if finding.conclusion == Conclusion.BAND else []

    def outcome(row: ValueRow) -> Mark | None:
        """Return the mark of the stretch that a value belongs to, or None if it is untested or inside the band."""
        mark = value_mark(row, finding)
        if row in band or mark == UNTESTED:
            return None
        return PASSES if mark == STRAY else mark

    found = []
    for mark, alike in groupby(sorted(finding.tested, key=lambda row: scale.place(row.value)), outcome):
        places = [scale.place(row.value) for row in alike]
        spans = [(places[0], places[-1])] if scale.numeric else [(place, place) for place in places]
        found += [(low - scale.half_step, high + scale.half_step, mark) for low, high in spans if mark]
    return found


def presumed(finding: Finding, scale: Scale) -> list[tuple[float, float, Mark]]:
    """Return the stretches beyond the outermost values tried. A boundary presumes that they do as those did."""
    known = stretches(finding, scale)
    if finding.conclusion != Conclusion.BOUNDARY or not known:
        return []
    low = scale.place(scale.values[0]) - scale.half_step
    high = scale.place(scale.values[-1]) + scale.half_step
    first_start, _, first_mark = known[0]
    _, last_end, last_mark = known[-1]
    outer = ((low, first_start, first_mark), (last_end, high, last_mark))
    places = [scale.place(row.value) for row in finding.tested]
    return [
        (start, end, mark) for start, end, mark in outer if start < end and not any(start < at < end for at in places)
    ]


def length_limits(finding: Finding) -> dict[int, str]:
    """Return the names of the models' limits and the served limit by length, if the axis is a length."""
    if finding.axis not in LENGTH_AXES and not (finding.axis or "").endswith("max_model_len"):
        return {}
    models = finding.environment.models if finding.environment else ()
    named = [*((model.limit, model.role) for model in models), (finding.resolved.get("max_model_len"), "served")]
    lengths = sorted({limit for limit, _ in named if isinstance(limit, int)})
    return {length: " and ".join(name for limit, name in named if limit == length) + " limit" for length in lengths}
