"""`crashladder reduce`."""

from functools import partial
from typing import Annotated

import typer

import harness
from harness.base.errors import ExitStatus
from harness.cli.options import LIMITS, FailedRun, Gpus, Launcher, Out, Resume, Servers, Yes
from harness.cli.shared import apply_site, confirm_other_machine
from harness.cli.terminal import out

MaxBoots = Annotated[int | None, LIMITS.option("--max-boots", "N", "The most boots in all. The default is 30.")]


def reduce(
    run: FailedRun,
    folder: Out = None,
    resume: Resume = False,
    yes: Yes = False,
    max_boots: MaxBoots = None,
    gpus: Gpus = None,
    servers: Servers = None,
    launcher: Launcher = None,
) -> None:
    """Find the smallest model, server and request that still fail.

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
