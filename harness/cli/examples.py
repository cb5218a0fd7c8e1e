"""`crashladder examples`."""

from typing import Annotated

import typer

import harness
from harness.cli.terminal import out


def examples(name: Annotated[str | None, typer.Argument(help="The one to print.")] = None) -> None:
    """List the shipped scenarios, or print one."""
    from harness.scenario import examples

    if name:
        out(examples.find(name).read_text(), end="")
        return
    files = examples.shipped()
    for stem, file in files.items():
        out(f"{stem:{max(map(len, files))}}  {harness.load_scenario(file).description}")
