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
_ROOM_FOR_NOT_TRIED = 0.12  # of the axis's width; a narrower stretch has no room for the words
_HALF_CHARACTER = 0.007  # of the axis's width
_GREY = "#444444"
_LINES = ("o-", "s--", "^-.", "D:", "v-", "P--")


def render_chart(result: PublicResult) -> bytes:
    """Return the chart of a run as a PNG.

    It has up to three panels: the axis with a row for each variant, the acceptance of drafted tokens, and the sums that
    exceed a limit where the failures begin. A panel with nothing to show is left out.
    """
    findings = result.findings[:_MOST_VARIANTS]
    scale = scale_of(result)

    def label(item: Any, width: int) -> str:
        return shortened(show_value(item).replace(HOME, "~"), width)

    named_findings = [(_row_name(finding, findings, label), finding) for finding in findings]
    with_acceptance = [(name, finding) for name, finding in named_findings if _acceptance(finding)][:_MOST_LINES]
    sum_bars = _sum_bars(named_findings)
    heading = _heading(result, label)
    panel_heights = {
        "axis": 0.3 + 0.75 * len(findings),
        "acceptance": 1.3 if with_acceptance else 0,
        "sums": 0.42 * len(sum_bars),
    }
    panel_heights = {name: height for name, height in panel_heights.items() if height}

    def draw(figure: "Figure") -> None:
        """Draw the heading, the panels and the legend on the figure."""
        figure.suptitle(heading, x=0.01, ha="left", fontsize=10.5, fontweight="bold", linespacing=1.4)
        panels = figure.subplot_mosaic([[name] for name in panel_heights], height_ratios=list(panel_heights.values()))
        marks = _draw_rows(panels["axis"], named_findings, scale, label)
        if with_acceptance:
            _draw_acceptance(panels["acceptance"], with_acceptance, scale)
            _set_axis(panels["acceptance"], findings, scale, label)
        if sum_bars:
            draw_sums(panels["sums"], sum_bars)
            panels["sums"].set_title(_sums_title(sum_bars), loc="left", fontsize=9.5)
        legend(figure, marks)

    # In inches: the panels, a margin for each, and the heading and the legend.
    total_height = sum(panel_heights.values()) + 0.6 * len(panel_heights) + 0.6 + 0.2 * heading.count("\n")
    return png(draw, width=9.5, height=total_height)


def _heading(result: PublicResult, label: Label) -> str:
    """Return the chart's heading: the verdict or the number of variants, and below it the failure.

    `label` shortens a text to a number of characters.
    """
    findings = result.findings
    summary = wording.verdict(findings[0]) if len(findings) == 1 else count_of(len(findings), "variant")
    if len(findings) > _MOST_VARIANTS:
        summary += f", of which these are the first {_MOST_VARIANTS}"
    lines = textwrap.wrap(f"{label(result.scenario, 50)}: {label(summary, 260)}", 100)
    main = wording.main_finding(result)
    if main and main.failure:
        error_text = ": ".join(filter(None, (main.failure.exception, main.failure.message)))
        lines.append(label(error_text or _failure_name(main), 100))
    return "\n".join(lines)


def _row_name(finding: Finding, findings: Sequence[Finding], label: Label) -> str:
    """Return the settings in which a variant differs from the others, on at most four lines."""
    differing = [
        name for name, value in finding.variant.items() if any(other.variant[name] != value for other in findings)
    ]
    parts = [f"{label(name.rpartition('.')[2], 24)}={label(finding.variant[name], 24)}" for name in differing]
    per_line = len(parts) // 4 + 1  # over a quarter of them
    return "\n".join(", ".join(parts[start : start + per_line]) for start in range(0, len(parts), per_line))


def _draw_rows(panel: "Axes", named_findings: Sequence[tuple[str, Finding]], scale: Scale, label: Label) -> list[Mark]:
    """Draw the main panel: a row for each variant, coloured where it passes and fails, with a mark on each tried value.

    `named_findings` has each row's name with its finding. Return the marks that were used, for the legend.
    """
    marks: list[Mark] = []
    findings = [finding for _, finding in named_findings]
    for y, finding in enumerate(findings):
        _draw_stretches(panel, y, finding, scale)
        points = [(scale.place(row.value), value_mark(row, finding)) for row in finding.tested]
        for mark in dict.fromkeys(mark for _, mark in points):
            places = [place for place, point_mark in points if point_mark == mark]
            # Where marks overlap, a pass lies underneath.
            panel.plot(places, [y] * len(places), **mark.style, zorder=3 if mark == PASSES else 4)
            marks.append(mark)
        _label_edge(panel, y, finding, scale, label)
        if len(findings) > 1:
            # The name of its failure goes just to the right of the panel.
            panel.text(1.01, y, label(_failure_name(finding), 28), transform=panel.get_yaxis_transform(), va="center")
    _set_axis(panel, findings, scale, label)
    _draw_limits(panel, findings, scale)
    panel.set_yticks(range(len(named_findings)), [name for name, _ in named_findings])
    # The limits are reversed, so that the first row is at the top. They leave over half a row at each end.
    panel.set_ylim(max(len(named_findings), 1) - 0.45, -0.6)
    panel.spines["left"].set_visible(False)
    panel.tick_params(axis="y", length=0)
    return marks


def _draw_stretches(panel: "Axes", y: int, finding: Finding, scale: Scale) -> None:
    """Colour the ranges of the axis that pass and that fail, in row `y`.

    Ranges beyond the values that were tried are paler, and say "not tried" if there is room. A run without an axis gets
    its count of failed probes written above its one mark.
    """
    panel.hlines(y, *scale.ends, color="#cccccc", linewidth=1, zorder=0)
    top = y - _HALF_HEIGHT
    bottom = y + _HALF_HEIGHT
    for low, high, mark in stretches(finding, scale):
        panel.fill_between([low, high], top, bottom, color=_FILL[mark], linewidth=0)
    for low, high, mark in presumed(finding, scale):
        panel.fill_between([low, high], top, bottom, facecolor=_PALE[mark], edgecolor=_FILL[mark], linestyle="--")
        if scale.share(high) - scale.share(low) > _ROOM_FOR_NOT_TRIED:
            panel.annotate(
                "not tried", (high, y), (-8, 0), textcoords="offset points", ha="right", va="center", color=_GREY
            )
    if finding.axis is None and finding.tested:
        row = finding.tested[0]
        text = f"{row.failures} of {count_of(row.failures + row.passes, 'probe')} failed"
        _write(panel, text, (scale.place(row.value), top), 0, color=_GREY)


def _failure_name(finding: Finding) -> str:
    """Return a short name for a variant's failure, such as its exception, or else "no failure" or "no answer"."""
    failure = finding.failure or next(iter(finding.other_failures), None)
    if failure is None:
        return "no failure" if finding.conclusion == Conclusion.NO_FAILURE else "no answer"
    if failure.exception and not failure.is_device_fault:
        return failure.exception.rpartition(".")[2]
    return (failure.symptom if failure.kind == "unknown" else failure.kind).replace("-", " ")


def _label_edge(panel: "Axes", y: int, finding: Finding, scale: Scale, label: Label) -> None:
    """Write the passing and the failing value of a boundary above row `y`.

    If the finding is a band, a range in which probes both pass and fail, hatch that too. If it has no such pair of
    values on the axis, as with scattered failures, write its failing ranges instead.
    """
    ends = edge_ends(finding)
    if not ends or any(end not in scale.values for end in ends):
        _label_ranges(panel, y, finding, scale)
        return
    passing_value, failing_value = ends
    passing, failing = map(scale.place, ends)
    failing_side = 1 if passing < failing else -1  # 1 is right, and -1 is left
    verb = "fails"
    if finding.conclusion == Conclusion.BAND:
        _draw_band(panel, y, finding, min(passing, failing), abs(failing - passing))
        verb = "may fail" if finding.always_fails_from is None else "always fails"
    elif finding.conclusion == Conclusion.FLAKY:
        verb = "may fail"
    # Two labels that are close together move apart, each to its own side. Otherwise each is centred on its value.
    are_close = abs(scale.share(passing) - scale.share(failing)) < 0.25
    labels = (
        (passing, f"{label(passing_value, 24)} passes", PASSES, -failing_side),
        (failing, f"{label(failing_value, 24)} {verb}", FAILS, failing_side),
    )
    for place, text, mark, side in labels:
        alignment = side if are_close else 0
        _write(panel, text, (place, y - _HALF_HEIGHT), alignment, color=mark.edge, weight="bold")


def _draw_band(panel: "Axes", y: int, finding: Finding, low: float, width: float) -> None:
    """Hatch a band, the range in which probes both pass and fail, and write below it how many of them failed.

    It lies in row `y`, and starts at `low` on the axis.
    """
    panel.barh(y, width, 2 * _HALF_HEIGHT, low, color=_FILL[SOMETIMES], hatch="//", edgecolor="white", linewidth=0)
    tested_in_band = sides.inside_band(finding)
    failures = sum(row.failures for row in tested_in_band)
    probes = failures + sum(row.passes for row in tested_in_band)
    text = f"band: {failures} of {count_of(probes, 'probe')} failed" if probes else "band"
    _write(panel, text, (low + width / 2, y + _HALF_HEIGHT), 0, below=True, color=_GREY)


def _label_ranges(panel: "Axes", y: int, finding: Finding, scale: Scale) -> None:
    """Write each failing range of numbers above row `y`, unless its text would overlap the one before.

    Positions and widths of texts are shares of the axis's width.
    """
    last_text_end = 0.0
    for first, last in finding.failing_ranges if scale.numeric else ():
        text = str(first) if first == last else f"{first} to {last}"
        middle = (first + last) / 2
        half_width = _HALF_CHARACTER * (len(text) + 1)  # one more character, as a gap
        is_first = not last_text_end
        if is_first or scale.share(middle) - half_width > last_text_end:
            _write(panel, text, (middle, y - _HALF_HEIGHT), 0, color=FAILS.edge, weight="bold")
            last_text_end = scale.share(middle) + half_width


def _write(panel: "Axes", text: str, at: tuple[float, float], side: int, *, below: bool = False, **style: Any) -> None:
    """Write above or below a point: to its left if `side` is -1, centred if 0, and to its right if 1."""
    where: Any = {"ha": ("right", "center", "left")[side + 1], "va": "top" if below else "bottom"}
    panel.annotate(text, at, (4 * side, -3 if below else 3), textcoords="offset points", **where, **style)


def _set_axis(panel: "Axes", findings: Sequence[Finding], scale: Scale, label: Label) -> None:
    """Give a panel the run's axis: its scale, its ends, its name and its ticks, whose labels slant if they are long."""
    axis = findings[0].axis if findings else None
    if scale.logarithmic:
        panel.set_xscale("log")
        panel.minorticks_off()
    ticks = _ticks(findings, scale) if axis else []
    tick_labels = [label(value, 28) for value in ticks]
    characters_side_by_side = max(map(len, tick_labels), default=0) * len(tick_labels)
    slanted: Any = {"rotation": 20, "ha": "right"} if characters_side_by_side > 80 else {}
    panel.set_xticks([scale.place(value) for value in ticks], tick_labels, **slanted)
    panel.set_xlim(scale.ends)
    panel.set_xlabel(label(axis or "", 60) + (" (log scale)" if scale.logarithmic else ""))
    panel.spines["bottom"].set_visible(bool(axis))


def _ticks(findings: Sequence[Finding], scale: Scale) -> list[Any]:
    """Return the values that get a tick on the axis.

    Those are all the values, or of many numbers only both ends and the rungs of the ladder. A value that is too close
    to the tick before it is left out.
    """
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
    """Draw each limit on a length as a dashed line through the rows that have it, and name it below the last one.

    The limits that lie outside the axis are listed in the panel's title instead.
    """
    (low, high) = scale.ends
    outside = []
    rows_by_limit: dict[tuple[int, str], list[int]] = {}
    for y, finding in enumerate(findings):
        for limit, name in _limits(finding).items():
            rows_by_limit.setdefault((limit, name), []).append(y)
    for (limit, name), ys in rows_by_limit.items():
        if not (scale.numeric and low <= limit <= high):
            outside.append(f"{name} {limit}")
            continue
        # In each row the line reaches further down than the coloured range, to where its name is written.
        panel.vlines(
            [limit] * len(ys), [y - _HALF_HEIGHT for y in ys], [y + 0.42 for y in ys], _GREY, "--", linewidth=1
        )
        side = -1 if scale.share(limit) > 0.8 else 1  # near the right end, the name goes to the left
        drop = 0.17 if findings[ys[-1]].conclusion == Conclusion.BAND else 0.03  # a band has its name there
        _write(panel, f"{name} {limit}", (limit, ys[-1] + _HALF_HEIGHT + drop), side, below=True, color=_GREY)
    if outside:
        panel.set_title(
            shortened(f"outside this range: {'; '.join(outside)}", 100), fontsize=9, loc="right", color=_GREY
        )


def _limits(finding: Finding) -> dict[int, str]:
    """Return the limits to draw in a variant's row, each as its number and its name.

    Those are the server's limits on a length. The limit of a sum that the failing value is the first to exceed is
    added, if that value is the sum's first term.
    """
    bar = failing_bar(finding)
    matched = {bar.limit: "limit"} if bar and bar.terms[0][0] == finding.fails_at else {}
    return matched | length_limits(finding)


def _acceptance(finding: Finding) -> list[tuple[Any, float]]:
    """Return each value at which tokens were drafted, with the percentage of them that was accepted."""
    rates = ((row.value, row.measures.acceptance_rate) for row in finding.tested)
    return [(value, 100 * rate) for value, rate in rates if rate is not None]


def _draw_acceptance(panel: "Axes", named_findings: Sequence[tuple[str, Finding]], scale: Scale) -> None:
    """Plot the percentage of drafted tokens that were accepted along the axis, with a line for each named variant.

    A line breaks at a value where none was measured. If there is only one line, both its ends get their numbers.
    """
    for (name, finding), style in zip(named_findings, _LINES, strict=False):
        points = sorted((scale.place(value), percent) for value, percent in _acceptance(finding))
        unmeasured = [(scale.place(row.value), nan) for row in finding.tested if row.measures.acceptance_rate is None]
        line = sorted([*points, *unmeasured])
        panel.plot(*zip(*line, strict=True), style, label=name.replace("\n", ", "), markersize=4, clip_on=False)
        if len(named_findings) == 1:
            for place, percent in (points[0], points[-1]):
                _write(panel, f"{percent:.0f}%", (place, percent), 0, below=percent > 80, color=_GREY)
    panel.set_yticks([0, 50, 100], ["0%", "50%", "100%"])
    panel.set_ylim(-5, 105)
    panel.grid(axis="y", color="#e4e4e4")
    panel.set_title("Drafted tokens that were accepted", loc="left", fontsize=9.5)
    if any(name for name, _ in named_findings):
        panel.legend(frameon=False, fontsize=8)


def _sum_bars(named_findings: Sequence[tuple[str, Finding]]) -> list[tuple[str, Bar]]:
    """Return the sums to draw against their limits, such as prompt plus output tokens, each with its row's name.

    With several variants, each gets the sum at its failing value, if that matches a limit. A single variant gets the
    sum at its passing value too.
    """
    bars = []
    for name, finding in named_findings:
        if bar := failing_bar(finding):
            bars.append((name, bar))
    if len(named_findings) != 1 or not bars:
        return bars[:_MOST_LINES]
    _, finding = named_findings[0]
    _, failing = bars[0]
    both = ((f"at {finding.passes_at}", passing_bar(finding, failing)), (f"at {finding.fails_at}", failing))
    return [(name, bar) for name, bar in both if bar]


def _sums_title(bars: Sequence[tuple[str, Bar]]) -> str:
    """Return the title of the panel of sums, which names the limit that the failing value is the first to exceed.

    It says only that the two match, since that does not prove the limit to be the cause.
    """
    over_limit = [bar for _, bar in bars if bar.total > bar.limit]
    if len(over_limit) == 1:
        return textwrap.fill(f"The edge matches a limit: {over_limit[0]}, more than {over_limit[0].limit_name}", 118)
    limit_names = {bar.limit_name for bar in over_limit}
    return (
        f"Each of these edges is where a sum first exceeds {limit_names.pop() if len(limit_names) == 1 else 'a limit'}"
    )
