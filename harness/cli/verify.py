"""`crashladder verify`."""

from functools import partial
from typing import Annotated

import typer

import harness
from harness.cli.options import MAIN, FailedRun, Gpus, Launcher, MaxTime, Out, Resume, Sanitize, Servers, Yes
from harness.cli.shared import apply_site, confirm_other_machine, parse_option, parse_settings
from harness.cli.terminal import out

Change = Annotated[list[str] | None, MAIN.option("--set", "KEY=VALUE", "The change, such as patch=fix.diff.")]
AcceptRejection = Annotated[bool, MAIN.switch("--accept-rejection", "An HTTP 400, 413 or 422 counts as fixed.")]


def verify(
    run: FailedRun,
    settings: Change = None,
    folder: Out = None,
    resume: Resume = False,
    accept_rejection: AcceptRejection = False,
    sanitize: Sanitize = False,
    yes: Yes = False,
    max_time: MaxTime = None,
    gpus: Gpus = None,
    servers: Servers = None,
    launcher: Launcher = None,
) -> None:
    """Test whether a change fixes a run's failure.

    It sends the failing request before and after the change, and writes the table for the pull request.

    Exit status: 0 fixed; 1 still fails; 125 not shown either way.
    """
    site = apply_site()
    from harness.cli.display import progress_display
    from harness.report.verification import notes_of, ruling
    from harness.scenario.values import parse_duration

    with progress_display() as show:
        verification = harness.verify(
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
            sanitize=sanitize,
            on_progress=show,
            confirm=partial(confirm_other_machine, yes=yes),
        )
    out("")
    for proof in verification.proofs:
        out(ruling(proof))
    for remark in (*verification.warnings, *notes_of(verification)):
        out(f"- {remark}")
    out(f"\nFor the pull request: {verification.folder / 'verify.md'}")
    raise typer.Exit(verification.exit_status)
