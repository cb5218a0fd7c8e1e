"""`crashladder verify`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.shared import (
    Gpus,
    Launcher,
    MaxTime,
    Out,
    Servers,
    apply_site,
    confirm_other_machine,
    option,
    parse_option,
    parse_settings,
)
from harness.cli.terminal import out


def verify(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that found a failure.")],
    settings: Annotated[list[str] | None, option("The change, such as patch=fix.diff.", "AXIS=VALUE", "--set")] = None,
    folder: Out = None,
    resume: Annotated[bool, option("Continue the one in --out, or else the latest.", None, "--resume")] = False,
    accept_rejection: Annotated[bool, option("A clear 4xx counts as fixed.", None, "--accept-rejection")] = False,
    max_time: MaxTime = None,
    gpus: Gpus = None,
    servers: Servers = None,
    launcher: Launcher = None,
    yes: Annotated[bool, option("Agree to another machine's run, or to a host reset.", None, "--yes", "-y")] = False,
) -> None:
    """Replay a run's failing request before and after a change, and write the table for the pull request.

    \b
    Exit status: 0 fixed; 1 still fails; 125 not shown either way.
    """
    site = apply_site()
    from harness.cli.display import progress_display
    from harness.report.verification import notes_of, ruling
    from harness.scenario.values import parse_duration

    with progress_display() as show:
        found = harness.verify(
            run,
            parse_settings(settings),
            out=folder,
            launcher=launcher or site.launcher,
            gpus=gpus or site.gpus,
            servers=servers or site.servers,
            resume=resume,
            max_time=parse_option("--max-time", parse_duration, max_time),
            risk_host_reset=yes,
            accept_rejection=accept_rejection,
            on_progress=show,
            confirm=partial(confirm_other_machine, yes=yes),
        )
    out("\n".join(["", *map(ruling, found.proofs), *(f"- {each}" for each in (*found.warnings, *notes_of(found)))]))
    out(f"\nFor the pull request: {found.folder / 'verify.md'}")
    raise typer.Exit(found.exit_status)
