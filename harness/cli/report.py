"""`crashladder report`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.terminal import out


def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    format: Annotated[str, typer.Option(metavar="md|html|csv|json|junit|sh|pytest", help="What to render.")] = "md",
) -> None:
    """Render a run, finished or not, to standard output."""
    out(harness.render(harness.load_result(folder), format), end="")
