"""`crashladder report`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.terminal import err, out


def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    format: Annotated[str, typer.Option(metavar="md|html|csv|json|junit|sh|pytest", help="What to render.")] = "md",
) -> None:
    """Render a run, finished or not, to standard output."""
    from harness.report import reduced

    out(harness.render(result := harness.load_result(folder), format), end="")
    if format in {"sh", "pytest"} and reduced.needs_private_report(result):
        err(reduced.SECURITY)
