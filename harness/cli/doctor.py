"""`crashladder doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.base.errors import ExitStatus
from harness.cli.shared import Gpus, Launcher, Settings, Tags, option, site
from harness.cli.terminal import out


def doctor(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[SCENARIO]...", help="Also check these.")] = None,
    image: Annotated[str | None, option("An image to check.", "NAME")] = None,
    settings: Settings = None,
    tags: Tags = None,
    gpus: Gpus = None,
    launcher: Launcher = None,
) -> None:
    """Check the engine, the GPUs, images, disks and tokens, and say how to fix each. Exits with 1 on a problem."""
    here = site()
    from harness.runner.options import Options
    from harness.scenario.overrides import parse_assignments
    from harness.workflows.doctor import examine
    from harness.workflows.suite.selection import select

    members = select(paths, parse_assignments(settings or ()), tags or (), (), (1, 1)) if paths else []
    status = ExitStatus.OK
    for exam in examine(members, image, Options(gpus=gpus or here.gpus, launcher=launcher or here.launcher)):
        out(f"{exam.state:8} {exam.what}: {exam.found}" + f"\n         fix: {exam.fix}" * bool(exam.fix))
        status = ExitStatus.FAILED if exam.state == "problem" else status
    raise typer.Exit(status)
