"""`crashladder hunt`."""

from typing import Annotated

import typer

import harness
from harness.cli import shared
from harness.cli.shared import Gpus, Launcher, Out, RuntimeName, ScenarioFile, Settings, option


def hunt(
    file: ScenarioFile,
    folder: Out = None,
    seed: Annotated[int | None, option("The default is a new one.", "N")] = None,
    max_time: Annotated[
        str | None, option("Hunt this long. Without it, stop once all pairs are covered.", "TIME")
    ] = None,
    max_boots: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many boots.")] = None,
    resume: Annotated[bool, option("Continue the hunt in --out, or else the latest.", None, "--resume")] = False,
    settings: Settings = None,
    runtime: RuntimeName = None,
    gpus: Gpus = None,
    launcher: Launcher = None,
    url: shared.Url = None,
    container: shared.Container = None,
    restart_command: shared.RestartCommand = None,
    log_command: shared.LogCommand = None,
    yes: shared.Yes = False,
) -> None:
    """Hunt for crashes with ordinary requests, and write a reduced, bisected report for each bug.

    \b
    Exit status: 0 nothing found; 1 found; 2 bad usage or scenario; 125 could not be tested; 130 interrupted.
    """
    site = shared.apply_site()
    from harness.cli.display import print_hunt, progress_display
    from harness.scenario.values import parse_duration

    scenario, seconds = shared.load(file, settings), shared.parse_option("--max-time", parse_duration, max_time)
    attach = shared.attach_for(runtime, url, container, restart_command, log_command)
    shared.require_honoured(settings, attach or runtime)
    if attach and not yes:
        shared.confirm_probing(container or url)
    with progress_display() as show:
        found = harness.hunt(
            scenario,
            out=folder,
            seed=seed,
            max_time=seconds,
            max_boots=max_boots,
            resume=resume,
            runtime=attach or runtime,
            launcher=launcher or site.launcher,
            gpus=gpus or site.gpus,
            risk_host_reset=yes,
            on_progress=show,
        )
    print_hunt(found)
    raise typer.Exit(found.exit_status)
