"""`crashladder doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.base.errors import ExitStatus
from harness.cli.options import MAIN, Gpus, Launcher, Settings, Tags
from harness.cli.shared import apply_site, parse_settings
from harness.cli.terminal import out


def doctor(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[SCENARIO]...", help="Also check these.")] = None,
    image: Annotated[str | None, MAIN.option("--image", "NAME", "An image to check.")] = None,
    settings: Settings = None,
    gpus: Gpus = None,
    launcher: Launcher = None,
    tags: Tags = None,
) -> None:
    """Check this machine, and say how to fix each problem.

    It checks Docker, the GPUs, images, other nodes, disks and logins. Exit status: 1 on a problem.
    """
    site = apply_site()
    from harness.commands.doctor import check_machine
    from harness.commands.suite.selection import select
    from harness.runner.options import Options

    # Load the scenarios as a suite would. Shard 1 of 1 is all of them.
    files = select(paths, parse_settings(settings), tags or (), skip=(), shard=(1, 1)) if paths else []
    status = ExitStatus.OK
    for check in check_machine(files, image, Options(gpus=gpus or site.gpus, launcher=launcher or site.launcher)):
        out(f"{check.state:8} {check.what}: {check.found}")
        if check.fix:
            out(f"         fix: {check.fix}")
        if check.state == "problem":
            status = ExitStatus.FAILED
    raise typer.Exit(status)
