"""`crashladder import`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.terminal import err, out


def import_(
    file: Annotated[Path, typer.Argument(help="What a reporter pasted, or - for standard input.", allow_dash=True)],
    line: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Of several launches, take the one that starts on this line.")
    ] = None,
) -> None:
    """Print the scenario for a pasted launch. Nothing in it is executed.

    It may be a command, a script, a recipe, a compose, Kubernetes or --config file, a log, what `docker inspect`
    prints, or an issue with one.
    """
    imported = harness.import_launch(sys.stdin.buffer if str(file) == "-" else file, line=line)
    out(imported.yaml, end="")
    for note in imported.left_out:
        err(f"left out: {note}")
    for note in imported.cautions:
        err(f"caution: {note}")
