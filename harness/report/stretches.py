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
        """Return the coordinates at which the axis starts and ends, with a small margin beyond its outermost values."""
        low, high = (self.place(self.values[0]), self.place(self.values[-1])) if self.values else (0, 0)
        low = low - self.half_step
        high = high + self.half_step
        if self.logarithmic:
            factor = (high / low) ** (_MARGIN / 2)
            return low / factor, high * factor
        margin = (high - low) * _MARGIN / 2 or 1  # an axis without any width still gets some
        return low - margin, high + margin

    def share(self, place: float) -> float:
        """Return how far along the axis a coordinate is, from 0 to 1."""
        low, high, at = (log(each) if self.logarithmic else each for each in (*self.ends, place))
        return (at - low) / (high - low) if high > low else 0.5


def scale_of(result: Result) -> Scale:
    """Return one axis that holds every value that a run's variants tried or left out.

    An axis of numbers is logarithmic if they span a wide range, unless a failure recurs with a period. Any other values
    go in the ladder's order.
    """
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
    """Return the passing and the failing value of a finding, or [] if it has no single place where the failure begins.

    A band is a range in which probes both pass and fail. Its failing end is the value from which all failed, or without
    one the last value tried. In a boundary, either value may be None, as a setting can be.
    """
    if finding.conclusion == Conclusion.BAND:
        always_fails_from = finding.always_fails_from
        return [
            finding.passes_at,
            sides.failing_side(finding)[-1].value if always_fails_from is None else always_fails_from,
        ]
    has_both_ends = finding.passes_at is not None and finding.fails_at is not None
    has_one_edge = finding.conclusion == Conclusion.BOUNDARY or (has_both_ends and not finding.failing_ranges)
    return [finding.passes_at, finding.fails_at] if finding.axis and has_one_edge else []


def stretches(finding: Finding, scale: Scale) -> list[tuple[float, float, Mark]]:
    """Return the start, the end and the mark of each range of neighbouring values that had the same outcome.

    Start and end are coordinates on `scale`. Values that are no numbers get a range each. What lies between two
    different outcomes was not tried, and is in no range. Nor is the inside of a band, where probes both pass and fail.
    """
    band = sides.inside_band(finding) if finding.conclusion == Conclusion.BAND else []

    def outcome(row: ValueRow) -> Mark | None:
        """Return the mark of the stretch that a value belongs to, or None if it is untested or inside the band."""
        mark = value_mark(row, finding)
        if row in band or mark == UNTESTED:
            return None
        return PASSES if mark == STRAY else mark

    ranges = []
    for mark, rows in groupby(sorted(finding.tested, key=lambda row: scale.place(row.value)), outcome):
        places = [scale.place(row.value) for row in rows]
        spans = [(places[0], places[-1])] if scale.numeric else [(place, place) for place in places]
        ranges += [(low - scale.half_step, high + scale.half_step, mark) for low, high in spans if mark]
    return ranges


def presumed(finding: Finding, scale: Scale) -> list[tuple[float, float, Mark]]:
    """Return the untried ranges at both ends of the axis, each as its start, its end and its mark.

    A boundary presumes that they have the outcome of the nearest tried range. Any other finding presumes nothing. A
    range with a tested value inside is left out.
    """
    tried_ranges = stretches(finding, scale)
    if finding.conclusion != Conclusion.BOUNDARY or not tried_ranges:
        return []
    low = scale.place(scale.values[0]) - scale.half_step
    high = scale.place(scale.values[-1]) + scale.half_step
    first_start, _, first_mark = tried_ranges[0]
    _, last_end, last_mark = tried_ranges[-1]
    outer_ranges = ((low, first_start, first_mark), (last_end, high, last_mark))
    tested_places = [scale.place(row.value) for row in finding.tested]
    return [
        (start, end, mark)
        for start, end, mark in outer_ranges
        if start < end and not any(start < place < end for place in tested_places)
    ]


def length_limits(finding: Finding) -> dict[int, str]:
    """Return each model's length limit and the server's `max_model_len`, as a name for each number of tokens.

    Equal limits share a name, such as "draft and served limit". Return {} unless the axis is a length.
    """
    if finding.axis not in LENGTH_AXES and not (finding.axis or "").endswith("max_model_len"):
        return {}
    models = finding.environment.models if finding.environment else ()
    limits_and_owners = [
        *((model.limit, model.role) for model in models),
        (finding.resolved.get("max_model_len"), "served"),
    ]
    lengths = sorted({limit for limit, _ in limits_and_owners if isinstance(limit, int)})
    return {
        length: " and ".join(owner for limit, owner in limits_and_owners if limit == length) + " limit"
        for length in lengths
    }
