"""`chart.png`: each probe along the axis, or a grid for a matrix. Each outcome has its own shape and colour."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from harness.base.terms import Conclusion
from harness.base.text import count_of, show_value
from harness.records import sides
from harness.records.result import Finding, ProbeRow, Result, ValueRow
from harness.report import facts, tables, wording
from harness.report.markup import showable
from harness.scenario.axes import LENGTH_AXES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_COLUMNS = 24
_MOST_VARIANTS = 64
_BAND: dict[str, Any] = {"color": "#a3171b", "alpha": 0.13, "linewidth": 0}
_NEAR = 8  # the close-up shows this many values on each side of the boundary


@dataclass(frozen=True)
class Mark:
    """How one outcome is drawn, and its name in the legend."""

    label: str
    marker: str
    face: str
    edge: str

    @property
    def style(self) -> dict[str, Any]:
        """Return the arguments for matplotlib's `plot`."""
        colours = {"markerfacecolor": self.face, "markeredgecolor": self.edge}
        return {"linestyle": "none", "marker": self.marker, "markersize": 9, "markeredgewidth": 1.3, **colours}


PASSES = Mark("passes", "o", "white", "#1a6b3c")
FAILS = Mark("fails", "X", "#a3171b", "#a3171b")
SOMETIMES = Mark("sometimes fails", "D", "#e0a3a4", "#a3171b")
STRAY = Mark("a stray failure", "v", "#f0c36d", "#8a5a00")
DIFFERENT = Mark("a different failure", "^", "#333333", "#333333")
UNTESTED = Mark("not tested", "s", "#dddddd", "#888888")

Label = Callable[[Any, int], str]  # turns a value into masked text of at most that width


def png(draw: "Callable[[Figure], None]", width: float, height: float) -> bytes:
    """Return the PNG of what `draw` puts on a figure. No label is read as a formula, and no global setting changes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    plain: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    with rc_context(plain | {"axes.spines.top": False, "axes.spines.right": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of glyphs that the font lacks
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure)
        figure.savefig(file := io.BytesIO(), format="png", dpi=110, facecolor="white", metadata={"Software": None})
    return file.getvalue()


def legend(figure: "Figure", marks: Sequence[Mark]) -> None:
    """Add a legend with each distinct mark below the figure."""
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], label=mark.label, **mark.style) for mark in dict.fromkeys(marks)]
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def shortened(text: str, width: int) -> str:
    """Return text on one line, with its middle cut out if it is longer than `width`."""
    text = " ".join(showable(text).split())
    return text if len(text) <= width else f"{text[: width // 3]}…{text[len(text) - width * 2 // 3 :]}"


def render_chart(result: Result) -> bytes:
    """Return the chart of a run as a PNG."""
    mask, findings = facts.mask_for(result), result.findings[:_MOST_VARIANTS]

    def label(item: Any, width: int) -> str:
        return shortened(mask.text(show_value(item)), width)

    def draw(figure: "Figure") -> None:
        said = wording.verdict(findings[0]) if len(findings) == 1 else count_of(len(result.findings), "variant")
        title = textwrap.fill(f"{label(result.scenario, 50)}: {label(said, 200)}", 105)
        figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")
        marks = _draw_probes(figure, result, label) if len(findings) == 1 else _draw_grid(figure, findings, label)
        legend(figure, marks)

    return png(draw, 9.5, 4 if len(findings) == 1 else 2.2 + 0.42 * len(findings))


def _draw_probes(figure: "Figure", result: Result, label: Label) -> list[Mark]:
    """Plot one finding's probes in order, with a close-up of a narrow boundary. Return the marks used."""
    (finding,) = result.findings
    probes = [probe for probe in result.probe_log if not probe.aside]
    values = [*(row.value for row in finding.tested), *(probe.value for probe in probes), *finding.not_tried]
    numbers = all(type(value) in (int, float) for value in values) and bool(values)
    order = [] if numbers else _ladder_order(result, values)

    def place(value: Any) -> float:
        return float(value if numbers else order.index(value))

    is_band, ends = finding.conclusion == Conclusion.BAND, _edge_ends(finding)
    boundary = sorted(place(value) for value in ends if value in values)
    close_up = numbers and len(boundary) == 2 and max(values) - min(values) > 8 * (boundary[1] - boundary[0] + _NEAR)
    widths = [5, 2] if close_up else [5]
    panels = figure.subplots(1, len(widths), sharey=True, width_ratios=widths, squeeze=False)[0]
    points = [(place(probe.value), probe.probe, _probe_mark(probe, finding)) for probe in probes]
    # A value whose server never came up has no probe.
    points += [
        (place(row.value), 0, _value_mark(row, finding))
        for row in finding.tested
        if all(p.value != row.value for p in probes)
    ]
    for panel in panels:
        for mark in dict.fromkeys(mark for _, _, mark in points):
            panel.plot(*zip(*((x, y) for x, y, its in points if its == mark), strict=True), **mark.style, zorder=3)
        if len(boundary) == 2:
            _draw_edge(panel, *boundary, is_band=is_band)
        _shade_boots(panel, probes, named=panel is panels[-1])
        panel.set_xlabel(label(finding.axis or "", 60))
        panel.locator_params(integer=True, nbins=4 if panel is not panels[0] else 8)
        panel.ticklabel_format(useOffset=False, style="plain")

    whole = panels[0]
    whole.set_ylim(max((y for _, y, _ in points), default=1) + 0.7, min((y for _, y, _ in points), default=1) - 0.7)
    whole.set_ylabel("probe (0: at boot)" if any(y == 0 for _, y, _ in points) else "probe")
    if numbers:
        margin = (max(values) - min(values)) * 0.04 or 1
        whole.set_xlim(min(values) - margin, max(values) + margin)
        _draw_limits(whole, finding)
    elif order:
        named = range(0, len(order), len(order) // 12 + 1)
        whole.set_xticks(named, [label(order[n], 28) if finding.axis else "" for n in named], rotation=20, ha="right")
        whole.set_xlim(-0.5, len(order) - 0.5)
    if close_up:
        panels[1].set_xlim(boundary[0] - _NEAR, boundary[1] + _NEAR)
        said = f"the band, {ends[0]} to {ends[1]}" if is_band else f"the boundary, {ends[0]} | {ends[1]}"
        panels[1].set_title(said, fontsize=9)
    return [mark for _, _, mark in points]


def _draw_edge(panel: "Axes", low: float, high: float, *, is_band: bool) -> None:
    """Shade and label a band, or draw a boundary as a line halfway between its two sides."""
    if is_band:
        panel.axvspan(low, high, **_BAND)
        panel.text((low + high) / 2, 0.01, "band", transform=panel.get_xaxis_transform(), ha="center", va="bottom")
    else:
        panel.axvline((low + high) / 2, color="black", linewidth=1)


def _ladder_order(result: Result, values: Sequence[Any]) -> list[Any]:
    """Return the distinct values in the order of the scenario's ladder, and then any others."""
    written: list[Any] = next(iter(result.settings.get("ladder", {}).values()), [])
    ordered: list[Any] = []
    for value in (*written, *values):
        ordered += [value] if value not in ordered else []
    return ordered


def _shade_boots(panel: "Axes", probes: Sequence[ProbeRow], *, named: bool) -> None:
    """Shade the probes of every second boot. With `named`, label each boot that has room for it."""
    boots = [(boot, [probe.probe for probe in its]) for boot, its in groupby(probes, lambda probe: probe.boot)]
    for index, (boot, numbers) in enumerate(boots):
        if index % 2:
            panel.axhspan(numbers[0] - 0.5, numbers[-1] + 0.5, color="#efefef", zorder=0)
        if named and len(numbers) >= len(probes) / 20:
            middle = (numbers[0] + numbers[-1]) / 2
            panel.text(1.02, middle, f"boot {boot}", transform=panel.get_yaxis_transform(), va="center", color="#444")


def _draw_limits(panel: "Axes", finding: Finding) -> None:
    """Draw a dashed line at each limit in the panel's range, and list the others in its title."""
    low, high = panel.get_xlim()
    beyond = []
    for limit, names in _length_limits(finding).items():
        if not low <= limit <= high:
            beyond.append(f"{names} {limit}")
            continue
        panel.axvline(limit, color="#444444", linestyle="--", linewidth=1)
        where: Any = {"xycoords": panel.get_xaxis_transform(), "xytext": (4, 0), "textcoords": "offset points"}
        panel.annotate(f"{names} {limit}", (limit, 0.98), rotation=90, va="top", **where)
    if beyond:
        panel.set_title(f"outside this range: {'; '.join(beyond)}", fontsize=9, loc="right", color="#444444")


def _length_limits(finding: Finding) -> dict[int, str]:
    """Return the names of the models' limits and the served limit by length, if the axis is a length."""
    if finding.axis not in LENGTH_AXES and not (finding.axis or "").endswith("max_model_len"):
        return {}
    models = finding.environment.models if finding.environment else ()
    named = [*((model.limit, model.role) for model in models), (finding.resolved.get("max_model_len"), "served")]
    lengths = sorted({limit for limit, _ in named if isinstance(limit, int)})
    return {length: " and ".join(name for limit, name in named if limit == length) + " limit" for length in lengths}


def _draw_grid(figure: "Figure", findings: Sequence[Finding], label: Label) -> list[Mark]:
    """Plot a row for each variant, and a column for each rung and each side of a boundary. Return the marks used."""
    columns: list[Any] = []
    for finding in findings:
        notable = (r.value for r in finding.tested if r.rung or r.value in tables.edge_values(finding))
        columns += [value for value in notable if value not in columns]
    if all(type(value) in (int, float) for value in columns):
        columns.sort()
    columns = columns[:: len(columns) // _MOST_COLUMNS + 1]

    panel, marks = figure.subplots(), []
    for y, finding in enumerate(findings):
        for row in finding.tested:
            if row.value in columns:
                marks.append(_value_mark(row, finding))
                panel.plot(columns.index(row.value), y, **marks[-1].style, zorder=3)
        places = [columns.index(value) for value in _edge_ends(finding) if value in columns]
        said = label(wording.brief(finding), 44)
        if len(places) == 2 and finding.conclusion == Conclusion.BAND:
            panel.fill_between(places, y - 0.42, y + 0.42, **_BAND)
        elif len(places) == 2:
            panel.vlines(sum(places) / 2, y - 0.42, y + 0.42, color="black", linewidth=2)
        panel.text(1.01, y, said, transform=panel.get_yaxis_transform(), va="center")
    axis = findings[0].axis
    panel.set_yticks(range(len(findings)), [_row_name(finding, findings, label) for finding in findings])
    panel.set_xticks(range(len(columns)), [label(v, 24) if axis else "" for v in columns], rotation=30, ha="right")
    panel.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(len(findings) - 0.5, -0.5), xlabel=label(axis or "", 60))
    panel.grid(color="#e4e4e4")
    said = "; ".join(f"{names} {limit}" for limit, names in _length_limits(findings[0]).items())
    if all(_length_limits(finding) == _length_limits(findings[0]) for finding in findings):
        panel.set_title(said, fontsize=9, loc="right", color="#444444")
    return marks


def _row_name(finding: Finding, findings: Sequence[Finding], label: Label) -> str:
    """Return the settings in which a variant differs from the others, two to a line."""
    differing = [name for name, value in finding.variant.items() if any(f.variant[name] != value for f in findings)]
    parts = [f"{label(name.rpartition('.')[2], 24)}={label(finding.variant[name], 24)}" for name in differing]
    return "\n".join(", ".join(parts[start : start + 2]) for start in range(0, len(parts), 2))


def _edge_ends(finding: Finding) -> list[Any]:
    """Return the passing and the failing end of a boundary or a band, or nothing if there is no single edge.

    In a boundary, either end may be a null value. A band that never always fails reaches to the last value tried.
    """
    if finding.conclusion == Conclusion.BAND:
        far = finding.always_fails_from
        return [finding.passes_at, sides.failing_side(finding)[-1].value if far is None else far]
    both = finding.passes_at is not None and finding.fails_at is not None
    single = finding.conclusion == Conclusion.BOUNDARY or (both and not finding.failing_ranges)
    return [finding.passes_at, finding.fails_at] if finding.axis and single else []


def _value_mark(row: ValueRow, finding: Finding) -> Mark:
    """Return the mark for all the probes of one value together."""
    if row.value in finding.stray_failures:
        return STRAY
    if row.failures:
        return SOMETIMES if row.passes else FAILS
    return DIFFERENT if row.other_failures else PASSES if row.passes else UNTESTED


def _probe_mark(probe: ProbeRow, finding: Finding) -> Mark:
    """Return the mark for one probe."""
    if probe.outcome != "failure":
        return PASSES if probe.outcome == "pass" else UNTESTED
    if not finding.failure or probe.signature != finding.failure.signature:
        return DIFFERENT
    return STRAY if probe.value in finding.stray_failures else FAILS
