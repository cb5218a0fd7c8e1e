"""`crashladder explain`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.options import AsJson
from harness.cli.terminal import out


def explain(
    log: Annotated[Path, typer.Argument(help="A log file, or - for standard input.", allow_dash=True)],
    as_json: AsJson = False,
) -> None:
    """Print the root cause in a vLLM log."""
    from harness.report import causes

    cause = harness.explain(sys.stdin.buffer if str(log) == "-" else log)
    out(cause.model_dump_json(indent=2) if as_json else causes.explanation(cause))
