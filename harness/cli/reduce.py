"""`crashladder reduce`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.base.errors import ExitStatus
from harness.cli.shared import Gpus, Launcher, Out, Servers, apply_site, confirm_other_machine, option
from harness.cli.terminal import out


def reduce(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that found a failure.")],
    folder: Out = None,
    max_boots: Annotated[int | None, option("Boot at most this many servers in all. The default is 30.", "N")] = None,
    resume: Annotated[bool, option("Continue the one in --out, or else the latest.", None, "--resume")] = False,
    gpus: Gpus = None,
    servers: Servers = None,
    launcher: Launcher = None,
    yes: Annotated[bool, option("Agree to another machine's run, or to a host reset.", None, "--yes", "-y")] = False,
) -> None:
    """Reduce a run's failure to the smallest model, server and request that still have it.

    \b
    Exit status: 0 the smaller case fails as the same bug; 125 that was not shown.
    """
    site = apply_site()
    from harness.cli.display import progress_display
    from harness.report.remarks import closing
    from harness.rulings.status import exit_status, of_reduction

    with progress_display() as show:
        result = harness.reduce(
            run,
            out=folder,
            max_boots=max_boots,
            launcher=launcher or site.launcher,
            gpus=gpus or site.gpus,
            servers=servers or site.servers,
            resume=resume,
            risk_host_reset=yes,
            on_progress=show,
            confirm=partial(confirm_other_machine, yes=yes),
        )
    out("\n" + closing(result, str(result.folder)))
    if result.reduction and not result.reduction.complete:
        out(f"To reduce it further, repeat the command with: --resume --out {result.folder}")
    raise typer.Exit(exit_status(of_reduction(result), interrupted=result.exit_status == ExitStatus.INTERRUPTED))
