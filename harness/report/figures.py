"""What all charts share: a mark for each outcome with its own shape and colour, the legend, and the PNG."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.report.markup import showable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        return {"linestyle": "none", "marker": self.marker, "markersize": 8, "markeredgewidth": 1.3, **colours}


PASSES = Mark("passes", "o", "white", "#1a6b3c")
FAILS = Mark("fails", "X", "#a3171b", "#a3171b")
SOMETIMES = Mark("sometimes fails", "D", "#e0a3a4", "#a3171b")
STRAY = Mark("an isolated failure", "v", "#f0c36d", "#8a5a00")
DIFFERENT = Mark("a different failure", "^", "#333333", "#333333")
UNTESTED = Mark("not tested", "s", "#dddddd", "#888888")

Label = Callable[[Any, int], str]  # turns a value into text of at most that width


def png(draw: "Callable[[Figure], None]", width: float, height: float) -> bytes:
    """Return the PNG of what `draw` puts on a figure. No label is read as a formula, and no global setting changes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    plain: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    with rc_context(plain | {"axes.spines.top": False, "axes.spines.right": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of glyphs that the font lacks
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure)
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=110, facecolor="white", metadata={"Software": None})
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
