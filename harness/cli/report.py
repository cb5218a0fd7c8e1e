"""`crashladder report`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.options import MAIN
from harness.cli.terminal import err, out

Format = Annotated[str, MAIN.option("--format", "NAME", "md, html, csv, json, junit, sh or pytest.")]


def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    format: Format = "md",
) -> None:
    """Print a run as a report, a script or a test. It need not have finished."""
    from harness.report import reduced

    result = harness.load_result(folder)
    out(harness.render(result, format), end="")
    if format in {"sh", "pytest"} and reduced.needs_private_report(result):
        err(reduced.SECURITY)
