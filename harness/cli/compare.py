"""`crashladder compare`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.options import FrameFormat
from harness.cli.shared import print_frame, warnings_shown


def compare(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders with runs, the older first.")],
    format: FrameFormat = "md",
) -> None:
    """Show what differs between sets of runs.

    Given one folder, it compares the last two runs of each scenario.
    """
    from harness.report import history_views

    with warnings_shown():
        frame = harness.compare(*folders)
    print_frame(frame, format, history_views.comparison_page)
