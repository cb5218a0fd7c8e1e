"""`crashladder history`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.base.errors import UsageError
from harness.base.text import unknown
from harness.cli.options import MAIN, FrameFormat
from harness.cli.shared import apply_site, print_frame, warnings_shown


def history(
    folders: Annotated[list[Path] | None, typer.Argument(help="Folders with runs. The default is results/.")] = None,
    scenario: Annotated[str | None, MAIN.option("--scenario", "NAME", "Only this scenario.")] = None,
    last: Annotated[int, MAIN.option("--last", "N", "Show this many runs of each, and all changes.", min=1)] = 10,
    chart: Annotated[Path | None, MAIN.option("--chart", "FILE", "Also draw it into this PNG.")] = None,
    format: FrameFormat = "md",
) -> None:
    """Show each scenario over time, with its last good and first bad build."""
    from harness.base.files import write_file
    from harness.report import history_views

    with warnings_shown():
        frame = harness.history(*(folders or [Path(apply_site().history or "results")]))
    if scenario is not None:
        if scenario not in (names := set(frame["scenario"])):
            raise UsageError(unknown("scenario", scenario, sorted(names)))
        frame = frame[frame["scenario"] == scenario]
    print_frame(frame, format, lambda frame: history_views.history_page(frame, last))
    if chart:
        write_file(chart, history_views.history_chart(frame))
