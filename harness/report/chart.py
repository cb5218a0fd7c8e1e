"""`chart.png`: the axis with its passing and failing stretches, in one row for each variant.

Below it come the acceptance of drafted tokens along the same axis, and the sum that the edge matches.
"""

import textwrap
from collections.abc import Sequence
from math import nan
from typing import TYPE_CHECKING, Any

from harness.base.terms import Conclusion
from harness.base.text import count_of, show_value
from harness.records.result import Finding
from harness.report import wording
from harness.report.chart_sums import Bar, draw_sums, failing_bar, passing_bar
from harness.report.figures import DIFFERENT, FAILS, PASSES, SOMETIMES, Label, Mark, legend, png, shortened
from harness.report.stretches import Scale, edge_ends, length_limits, presumed, scale_of, stretches, value_mark
from harness.rulings import sides

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
from harness.report.view import HOME, PublicResult

_MOST_VARIANTS = 64
_FEW_VALUES = 8  # each of so few gets a tick
_TICK_ROOM = 0.055  # of the axis's width; the labels of closer ticks would overlap
_MOST_LINES = 6  # of acceptance, and of sums
_FILL = {PASSES: "#bfe3cc", FAILS: "#f0b3b4", SOMETIMES: "#f8dcb4", DIFFERENT: "#d0d0d0"}
_PALE = {PASSES: "#eef8f1", FAILS: "#fcecec", SOMETIMES: "#fdf5e9", DIFFERENT: "#f3f3f3"}
_HALF_HEIGHT = 0.17  # of a stretch, in rows
_GREY = "#444444"
_LINES = ("o-", "s--", "^-.", "D:", "v-", "P--")


def render_chart(result: PublicResult) -> bytes:
    """Return the chart of a run as a PNG."""
    findings = result.findings[:_MOST_VARIANTS]
    scale = scale_of(result)

    def label(item: Any, width: int) -> str:
        return shortened(show_value(item).replace(HOME, "~"), width)

    named = [(_row_name(finding, findings, label), finding) for finding in findings]
    accepting = [(name, finding) for name, finding in named if _acceptance(finding)][:_MOST_LINES]
    bars = _bars(named)
    heading = _heading(result, label)
    heights = {
        "axis": 0.3 + 0.75 * len(findings),
        "acceptance": 1.3 if accepting else 0,
        "sums": 0.42 * len(bars),
    }
    heights = {name: height for name, height in heights.items() if height}

    def draw(figure: "Figure") -> None:
        """Draw the heading, the panels and the legend on the figure."""
        figure.suptitle(heading, x=0.01, ha="left", fontsize=10.5, fontweight="bold", linespacing=1.4)
        panels = figure.subplot_mosaic([[name] for name in heights], height_ratios=list(heights.values()))
        marks = _draw_rows(panels["axis"], named, scale, label)
        if accepting:
            _draw_acceptance(panels["acceptance"], accepting, scale)
            _set_axis(panels["acceptance"], findings, scale, label)
        if bars:
            draw_sums(panels["sums"], bars)
            panels["sums"].set_title(_sums_title(bars), loc="left", fontsize=9.5)
        legend(figure, marks)

    return png(draw, 9.5, sum(heights.values()) + 0.6 * len(heights) + 0.6 + 0.2 * heading.count("\n"))


def _heading(result: PublicResult, label: Label) -> str:
    """Return the verdict or the number of variants, and below it the failure."""
    findings = result.findings
    said = wording.verdict(findings[0]) if len(findings) == 1 else count_of(len(findings), "variant")
    if len(findings) > _MOST_VARIANTS:
        said += f", of which these are the first {_MOST_VARIANTS}"
    lines = textwrap.wrap(f"{label(result.scenario, 50)}: {label(said, 260)}", 100)
    main = wording.main_finding(result)
    if main and main.failure:
        raised = ": ".join(filter(None, (main.failure.exception, main.failure.message)))
        lines.append(label(raised or _outcome(main), 100))
    return "\n".join(lines)


def _row_name(finding: Finding, findings: Sequence[Finding], label: Label) -> str:
    """Return the settings in which a variant differs from the others, on at most three lines."""
    differing = [name for name, value in finding.variant.items() if any(f.variant[name] != value for f in findings)]
    parts = [f"{label(name.rpartition('.')[2], 24)}={label(finding.variant[name], 24)}" for name in differing]
    each = len(parts) // 4 + 1
    return "\n".join(", ".join(parts[start : start + each]) for start in range(0, len(parts), each))


def _draw_rows(panel: "Axes", named: Sequence[tuple[str, Finding]], scale: Scale, label: Label) -> list[Mark]:
    """Draw each variant's stretches, with a mark on each value that was tried. Return the marks used."""
    marks: list[Mark] = []
    findings = [finding for _, finding in named]
    for y, finding in enumerate(findings):
        _draw_stretches(panel, y, finding, scale)
        points = [(scale.place(row.value), value_mark(row, finding)) for row in finding.tested]
        for mark in dict.fromkeys(mark for _, mark in points):
            places = [place for place, its in points if its == mark]
            panel.plot(places, [y] * len(places), **mark.style, zorder=3 if mark == PASSES else 4)
            marks.append(mark)
        _name_edge(panel, y, finding, scale, label)
        if len(findings) > 1:
            panel.text(1.01, y, label(_outcome(finding), 28), transform=panel.get_yaxis_transform(), va="center")
    _set_axis(panel, findings, scale, label)
    _draw_limits(panel, findings, scale)
    panel.set_yticks(range(len(named)), [name for name, _ in named])
    panel.set_ylim(max(len(named), 1) - 0.45, -0.6)
    panel.spines["left"].set_visible(False)
    panel.tick_params(axis="y", length=0)
    return marks


def _draw_stretches(panel: "Axes", y: int, finding: Finding, scale: Scale) -> None:
    """Colour the stretches of one row. Those beyond the values that were tried are paler, and say so."""
    panel.hlines(y, *scale.ends, color="#cccccc", linewidth=1, zorder=0)
    top = y - _HALF_HEIGHT
    bottom = y + _HALF_HEIGHT
    for low, high, mark in stretches(finding, scale):
        panel.fill_between([low, high], top, bottom, color=_FILL[mark], linewidth=0)
    for low, high, mark in presumed(finding, scale):
        panel.fill_between([low, high], top, bottom, facecolor=_PALE[mark], edgecolor=_FILL[mark], linestyle="--")
        if scale.share(high) - scale.share(low) > 0.12:
            panel.annotate(
                "not tried", (high, y), (-8, 0), textcoords="offset points", ha="right", va="center", color=_GREY
            )
    if finding.axis is None and finding.tested:
        row = finding.tested[0]
        said = f"{row.failures} of {count_of(row.failures + row.passes, 'probe')} failed"
        _write(panel, said, (scale.place(row.value), top), 0, color=_GREY)


def _outcome(finding: Finding) -> str:
    """Return the name of a variant's failure, or that it has none."""
    failure = finding.failure or next(iter(finding.other_failures), None)
    if failure is None:
        return "no failure" if finding.conclusion == Conclusion.NO_FAILURE else "no answer"
    if failure.exception and not failure.is_device_fault:
        return failure.exception.rpartition(".")[2]
    return (failure.symptom if failure.kind == "unknown" else failure.kind).replace("-", " ")


def _name_edge(panel: "Axes", y: int, finding: Finding, scale: Scale, label: Label) -> None:
    """Write the values at a row's edge above it, and shade its band. Scattered failures get their ranges."""
    ends = edge_ends(finding)
    if not ends or any(end not in scale.values for end in ends):
        _name_ranges(panel, y, finding, scale)
        return
    passing, failing = map(scale.place, ends)
    outwards = 1 if passing < failing else -1
    verb = "fails"
    if finding.conclusion == Conclusion.BAND:
        _draw_band(panel, y, finding, min(passing, failing), abs(failing - passing))
        verb = "may fail" if finding.always_fails_from is None else "always fails"
    elif finding.conclusion == Conclusion.FLAKY:
        verb = "may fail"
    # Each name stands on its own side of the edge, if the axis leaves room for it there.
    names = (
        (passing, f"{label(ends[0], 24)} passes", PASSES, -outwards),
        (failing, f"{label(ends[1], 24)} {verb}", FAILS, outwards),
    )
    for place, text, mark, side in names:
        beside = side if abs(scale.share(passing) - scale.share(failing)) < 0.25 else 0
        _write(panel, text, (place, y - _HALF_HEIGHT), beside, color=mark.edge, weight="bold")


def _draw_band(panel: "Axes", y: int, finding: Finding, low: float, width: float) -> None:
    """Hatch a band that starts at `low` in row `y`, and write below it how many of its probes failed."""
    panel.barh(y, width, 2 * _HALF_HEIGHT, low, color=_FILL[SOMETIMES], hatch="//", edgecolor="white", linewidth=0)
    rows = sides.inside_band(finding)
    failures = sum(row.failures for row in rows)
    probes = failures + sum(row.passes for row in rows)
    said = f"band: {failures} of {count_of(probes, 'probe')} failed" if probes else "band"
    _write(panel, said, (low + width / 2, y + _HALF_HEIGHT), 0, below=True, color=_GREY)


def _name_ranges(panel: "Axes", y: int, finding: Finding, scale: Scale) -> None:
    """Write each failing range of numbers above a row, as far as there is room."""
    free = 0.0
    for first, last in finding.failing_ranges if scale.numeric else ():
        text = str(first) if first == last else f"{first} to {last}"
        middle = (first + last) / 2
        half = 0.007 * (len(text) + 1)
        if scale.share(middle) - half > free or not free:
            _write(panel, text, (middle, y - _HALF_HEIGHT), 0, color=FAILS.edge, weight="bold")
            free = scale.share(middle) + half


def _write(panel: "Axes", text: str, at: tuple[float, float], side: int, *, below: bool = False, **style: Any) -> None:
    """Write above or below a point: to its left if `side` is -1, centred if 0, and to its right if 1."""
    where: Any = {"ha": ("right", "center", "left")[side + 1], "va": "top" if below else "bottom"}
    panel.annotate(text, at, (4 * side, -3 if below else 3), textcoords="offset points", **where, **style)


def _set_axis(panel: "Axes", findings: Sequence[Finding], scale: Scale, label: Label) -> None:
    """Give a panel the run's axis. Its ticks are the rungs, as far as there is room."""
    axis = findings[0].axis if findings else None
    if scale.logarithmic:
        panel.set_xscale("log")
        panel.minorticks_off()
    ticks = _ticks(findings, scale) if axis else []
    names = [label(value, 28) for value in ticks]
    slanted: Any = {"rotation": 20, "ha": "right"} if max(map(len, names), default=0) * len(names) > 80 else {}
    panel.set_xticks([scale.place(value) for value in ticks], names, **slanted)
    panel.set_xlim(scale.ends)
    panel.set_xlabel(label(axis or "", 60) + (" (log scale)" if scale.logarithmic else ""))
    panel.spines["bottom"].set_visible(bool(axis))


def _ticks(findings: Sequence[Finding], scale: Scale) -> list[Any]:
    """Return the values that get a tick, as far as there is room: the rungs and both ends, or all if there are few."""
    wanted = list(scale.values)
    if scale.numeric and len(wanted) > _FEW_VALUES:
        rungs = [wanted[0], wanted[-1]]
        for finding in findings:
            rungs += [row.value for row in finding.tested if row.rung]
            rungs += finding.not_tried
        wanted = [value for value in wanted if value in rungs]
    ticks = wanted[:1]
    for value in wanted[1:]:
        if scale.share(scale.place(value)) - scale.share(scale.place(ticks[-1])) > _TICK_ROOM:
            ticks.append(value)
    return ticks


def _draw_limits(panel: "Axes", findings: Sequence[Finding], scale: Scale) -> None:
    """Draw a dashed line through each row at its limits, and list those beyond the axis in the title."""
    (low, high) = scale.ends
    beyond = []
    rows: dict[tuple[int, str], list[int]] = {}
    for y, finding in enumerate(findings):
        for limit, name in _limits(finding).items():
            rows.setdefault((limit, name), []).append(y)
    for (limit, name), ys in rows.items():
        if not (scale.numeric and low <= limit <= high):
            beyond.append(f"{name} {limit}")
            continue
        panel.vlines(
            [limit] * len(ys), [y - _HALF_HEIGHT for y in ys], [y + 0.42 for y in ys], _GREY, "--", linewidth=1
        )
        side = -1 if scale.share(limit) > 0.8 else 1
        drop = 0.17 if findings[ys[-1]].conclusion == Conclusion.BAND else 0.03  # a band has its name there
        _write(panel, f"{name} {limit}", (limit, ys[-1] + _HALF_HEIGHT + drop), side, below=True, color=_GREY)
    if beyond:
        panel.set_title(
            shortened(f"outside this range: {'; '.join(beyond)}", 100), fontsize=9, loc="right", color=_GREY
        )


def _limits(finding: Finding) -> dict[int, str]:
    """Return a variant's limits on a length, with that of the sum which its edge matches."""
    bar = failing_bar(finding)
    matched = {bar.limit: "limit"} if bar and bar.terms[0][0] == finding.fails_at else {}
    return matched | length_limits(finding)


def _acceptance(finding: Finding) -> list[tuple[Any, float]]:
    """Return each value at which tokens were drafted, with the percentage of them that was accepted."""
    rates = ((row.value, row.measures.acceptance_rate) for row in finding.tested)
    return [(value, 100 * rate) for value, rate in rates if rate is not None]


def _draw_acceptance(panel: "Axes", named: Sequence[tuple[str, Finding]], scale: Scale) -> None:
    """Draw a line of acceptance for each of these variants. It breaks at a value where none was measured."""
    for (name, finding), style in zip(named, _LINES, strict=False):
        points = sorted((scale.place(value), percent) for value, percent in _acceptance(finding))
        unmeasured = [(scale.place(row.value), nan) for row in finding.tested if row.measures.acceptance_rate is None]
        line = sorted([*points, *unmeasured])
        panel.plot(*zip(*line, strict=True), style, label=name.replace("\n", ", "), markersize=4, clip_on=False)
        if len(named) == 1:
            for place, percent in (points[0], points[-1]):
                _write(panel, f"{percent:.0f}%", (place, percent), 0, below=percent > 80, color=_GREY)
    panel.set_yticks([0, 50, 100], ["0%", "50%", "100%"])
    panel.set_ylim(-5, 105)
    panel.grid(axis="y", color="#e4e4e4")
    panel.set_title("Drafted tokens that were accepted", loc="left", fontsize=9.5)
    if any(name for name, _ in named):
        panel.legend(frameon=False, fontsize=8)


def _bars(named: Sequence[tuple[str, Finding]]) -> list[tuple[str, Bar]]:
    """Return the sums to draw, each with its name: both sides of a single edge, or each variant's failing side."""
    bars = []
    for name, finding in named:
        if bar := failing_bar(finding):
            bars.append((name, bar))
    if len(named) != 1 or not bars:
        return bars[:_MOST_LINES]
    finding = named[0][1]
    failing = bars[0][1]
    both = ((f"at {finding.passes_at}", passing_bar(finding, failing)), (f"at {finding.fails_at}", failing))
    return [(name, bar) for name, bar in both if bar]


def _sums_title(bars: Sequence[tuple[str, Bar]]) -> str:
    """Say which sum the edge matches. That it matches does not prove it to be the cause."""
    failing = [bar for _, bar in bars if bar.total > bar.limit]
    if len(failing) == 1:
        return textwrap.fill(f"The edge matches a limit: {failing[0]}, more than {failing[0].limit_name}", 118)
    names = {bar.limit_name for bar in failing}
    return f"Each of these edges is where a sum first exceeds {names.pop() if len(names) == 1 else 'a limit'}"
