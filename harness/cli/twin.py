"""`crashladder twin`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.options import Settings
from harness.cli.shared import apply_site, load
from harness.cli.terminal import err, out


def twin(
    file: Annotated[Path, typer.Argument(help="A scenario, or the name of an example.")], settings: Settings = None
) -> None:
    """Print a tiny, sanitized scenario for the CPU that is like one for a GPU.

    It reads only the models' configs, and lists what it could not keep. If it passes, the original may still fail.
    """
    apply_site()
    from harness.commands import demo
    from harness.commands.twin.command import twin_of

    made = twin_of(load(file, settings))
    demo.write_models(err)
    out(made.yaml, end="")
    for each in made.lost:
        err(f"not kept: {each}")
