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
    """Return the sum that a finding's edge matches, or None. Runs save it only as the text of `matches`."""
    found = _SUM.fullmatch(finding.matches or "")
    if found is None:
        return None
    terms = tuple((int(number), name) for number, name in _TERM.findall(found["terms"]))
    return Bar(terms, int(found["limit"]), found["name"])


def passing_bar(finding: Finding, failing: Bar) -> Bar | None:
    """Return the same sum at the passing value, or None unless exactly one of its terms is the axis's value."""
    own = (finding.fails_at, _TERM_OF_AXIS.get(finding.axis or ""))
    if [term for term in failing.terms if term[0] == finding.fails_at] != [own]:
        return None
    terms = tuple((finding.passes_at, term[1]) if term == own else term for term in failing.terms)
    passing = replace(failing, terms=terms)
    return passing if passing.total <= passing.limit else None


def _draw_terms(panel: "Axes", y: int, bar: Bar, shown: float, width: int) -> None:
    """Draw the terms of a sum end to end in row `y`, with its limit at 0. Label each that has room for it.

    The panel shows the last `shown` units before the limit, and about `width` characters fit in those.
    """
    start = -bar.limit
    for index, (number, name) in enumerate(bar.terms):
        panel.barh(y, number, 0.56, start, color=_COLOURS[index % len(_COLOURS)], edgecolor="white")
        left = max(start, -shown)
        right = min(start + number, 0)
        room = (right - left) / shown * width
        if labels := [text for text in (f"{number} {name}", str(number)) if len(text) < room]:
            panel.text((left + right) / 2, y, labels[0], ha="center", va="center")
        start += number


def draw_sums(panel: "Axes", bars: Sequence[tuple[str, Bar]]) -> None:
    """Draw the end of each named sum against its limit. All the limits lie on one line."""
    shown = max(_LEAST_SHOWN, *(1.6 * (bar.limit - bar.terms[0][0]) for _, bar in bars))
    over = max(1, *(bar.total - bar.limit for _, bar in bars))
    shown = max(shown, over)
    width = _WIDTH - max(len(line) for name, _ in bars for line in name.split("\n"))
    one_limit = len({bar.limit_name for _, bar in bars}) == 1
    for y, (_, bar) in enumerate(bars):
        _draw_terms(panel, y, bar, shown, width)
        excess = bar.total - bar.limit
        if excess > 0:
            panel.barh(y, excess, 0.56, 0, color=FAILS.edge)
        words = f"{excess} too many" if excess > 0 else "fits"
        said = f"{bar.total}: {words}" if one_limit else f"{words} for {bar.limit}"
        colour = (FAILS if excess > 0 else PASSES).edge
        panel.annotate(said, (over, y), (6, 0), textcoords="offset points", va="center", color=colour, weight="bold")
        if bar.limit > shown:
            panel.text(-shown, y, " …", va="center")  # the bar starts further left
    panel.axvline(0, color="#333333", linestyle="--", linewidth=1)
    panel.set_xticks([0], [f"limit: {bars[0][1].limit}" if one_limit else "limit"])
    panel.set_yticks(range(len(bars)), [name for name, _ in bars])
    panel.set(xlim=(-shown, over + 0.3 * shown), ylim=(len(bars) - 0.5, -0.5))
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
