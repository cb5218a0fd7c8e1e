"""The panel of the chart that shows why an edge stands short of a limit: the sum that first exceeds it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from harness.models.rules import Terms
from harness.records.result import Finding
from harness.report.figures import FAILS, PASSES
from harness.scenario.speculative import K

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUM = re.compile(r"(?P<terms>\d{1,12} [^>]+) > (?P<name>\D*(?P<limit>\d{1,12}).*)")
_TERM = re.compile(r"(\d{1,12}) ([^+]+?)(?: \+ |$)")
_TERM_OF_AXIS = {"prompt_tokens": "prompt", "max_tokens": "generated", K: "speculative", "concurrency": "requests"}
_COLOURS = ("#d5dde6", "#7f9bb8", "#b4c6d9")
_WIDTH = 91  # about this many characters fit in the names and the bars, up to the limit
_LEAST_SHOWN = 8  # of the way up to the limit


@dataclass(frozen=True)
class Bar:
    """A sum and its limit."""

    terms: Terms
    limit: int
    limit_name: str

    @property
    def total(self) -> int:
        """Return what the terms add up to."""
        return sum(number for number, _ in self.terms)

    def __str__(self) -> str:
        terms = " + ".join(f"{number} {name}" for number, name in self.terms)
        return f"{terms} = {self.total}" if len(self.terms) > 1 else terms


def failing_bar(finding: Finding) -> Bar | None:
    """Return the sum that first exceeds a limit at a finding's failing value, or None if no limit matches.

    A run saves that sum only as text, in `matches`, so it is parsed from there: terms joined by `+`, then `>` and the
    limit.
    """
    parsed = _SUM.fullmatch(finding.matches or "")
    if parsed is None:
        return None
    terms = tuple((int(number), name) for number, name in _TERM.findall(parsed["terms"]))
    return Bar(terms=terms, limit=int(parsed["limit"]), limit_name=parsed["name"])


def passing_bar(finding: Finding, failing: Bar) -> Bar | None:
    """Return the sum `failing` with the passing value in place of the failing one.

    Each term is a number and a name. Return None unless the axis's term is the only one with the failing value, and the
    new sum is within the limit.
    """
    axis_term = (finding.fails_at, _TERM_OF_AXIS.get(finding.axis or ""))
    if [(number, name) for number, name in failing.terms if number == finding.fails_at] != [axis_term]:
        return None
    terms = tuple(
        (finding.passes_at if (number, name) == axis_term else number, name) for number, name in failing.terms
    )
    passing = replace(failing, terms=terms)
    return passing if passing.total <= passing.limit else None


def _draw_terms(panel: "Axes", y: int, bar: Bar, shown: float, width: int) -> None:
    """Draw the terms of a sum end to end in row `y`, with its limit at 0. Label each that has room for it.

    The panel shows the last `shown` units before the limit, and about `width` characters fit in those.
    """
    start = -bar.limit
    for index, (number, name) in enumerate(bar.terms):
        panel.barh(y, number, height=0.56, left=start, color=_COLOURS[index % len(_COLOURS)], edgecolor="white")
        left = max(start, -shown)
        right = min(start + number, 0)
        room = (right - left) / shown * width
        if labels := [text for text in (f"{number} {name}", str(number)) if len(text) < room]:
            panel.text((left + right) / 2, y, labels[0], ha="center", va="center")
        start += number


def draw_sums(panel: "Axes", bars: Sequence[tuple[str, Bar]]) -> None:
    """Draw each named sum as a bar against its limit, and write beside it whether it fits or by how much it does not.

    Every limit is at x = 0, so an excess lies to the right. Only the end of a long bar is shown: enough to see where
    its first term stops.
    """
    room_after_first_term = [bar.limit - bar.terms[0][0] for _, bar in bars]
    # `shown` is how many units the panel has to the left of the limit. With the factor, a good part of it is the
    # first term.
    shown = max(_LEAST_SHOWN, *(1.6 * room for room in room_after_first_term))
    largest_excess = max(1, *(bar.total - bar.limit for _, bar in bars))
    shown = max(shown, largest_excess)
    # The characters that fit across the bars, once the longest name has taken its share.
    characters = _WIDTH - max(len(line) for name, _ in bars for line in name.split("\n"))
    share_one_limit = len({bar.limit_name for _, bar in bars}) == 1
    for y, (_, bar) in enumerate(bars):
        _draw_terms(panel, y, bar, shown, characters)
        excess = bar.total - bar.limit
        if excess > 0:
            panel.barh(y, excess, height=0.56, left=0, color=FAILS.edge)
        words = f"{excess} too many" if excess > 0 else "fits"
        text = f"{bar.total}: {words}" if share_one_limit else f"{words} for {bar.limit}"
        colour = (FAILS if excess > 0 else PASSES).edge
        panel.annotate(
            text, (largest_excess, y), (6, 0), textcoords="offset points", va="center", color=colour, weight="bold"
        )
        if bar.limit > shown:
            panel.text(-shown, y, " …", va="center")  # the bar starts further left
    panel.axvline(0, color="#333333", linestyle="--", linewidth=1)
    panel.set_xticks([0], [f"limit: {bars[0][1].limit}" if share_one_limit else "limit"])
    panel.set_yticks(range(len(bars)), [name for name, _ in bars])
    # The room on the right is for the words, and the reversed y puts the first bar at the top.
    panel.set(xlim=(-shown, largest_excess + 0.3 * shown), ylim=(len(bars) - 0.5, -0.5))
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
