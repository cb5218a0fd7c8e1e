"""`crashladder verify`."""

from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.cli.shared import Gpus, Launcher, Out, option, parsed, site
from harness.cli.terminal import out


def verify(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that found a failure.")],
    settings: Annotated[list[str] | None, option("The change, such as patch=fix.diff.", "AXIS=VALUE", "--set")] = None,
    folder: Out = None,
    resume: Annotated[bool, option("Go on with the one in --out, or else the latest.", None, "--resume")] = False,
    max_time: Annotated[str | None, option("Stop after this long, such as 90m.", "TIME")] = None,
    gpus: Gpus = None,
    launcher: Launcher = None,
    yes: Annotated[bool, option("Agree to repeat a failure that reset the host.", None, "--yes", "-y")] = False,
) -> None:
    """Replay a run's failing request before and after a change, and write the table for the pull request.

    \b
    Exit status: 0 fixed; 1 still fails; 125 not shown either way.
    """
    here = site()
    from harness.cli.display import progress_display
    from harness.report.verification import ruling
    from harness.scenario.overrides import parse_assignments
    from harness.scenario.values import parse_duration

    with progress_display() as show:
        found = harness.verify(
            run,
            parse_assignments(settings or ()),
            out=folder,
            launcher=launcher or here.launcher,
            gpus=gpus or here.gpus,
            resume=resume,
            max_time=parsed("--max-time", parse_duration, max_time),
            risk_host_reset=yes,
            on_progress=show,
        )
    notes = dict.fromkeys(proof.note for proof in found.proofs if proof.note)
    out("\n".join(["", *map(ruling, found.proofs), *(f"- {each}" for each in (*found.warnings, *notes))]))
    out(f"\nFor the pull request: {found.folder / 'verify.md'}")
    raise typer.Exit(found.exit_status)
