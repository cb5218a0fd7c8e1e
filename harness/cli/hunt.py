"""`crashladder hunt`."""

from typing import Annotated

import typer

import harness
from harness.cli import options as common, shared
from harness.cli.options import LIMITS, MAIN

Seed = Annotated[int | None, MAIN.option("--seed", "N", "The same seed and server give the same traffic.")]
HuntTime = Annotated[
    str | None, LIMITS.option("--max-time", "TIME", "Hunt this long, and not only until every pair is covered.")
]


def hunt(
    file: common.ScenarioFile,
    folder: common.Out = None,
    settings: common.Settings = None,
    sanitize: common.Sanitize = False,
    seed: Seed = None,
    resume: common.Resume = False,
    yes: common.Yes = False,
    max_time: HuntTime = None,
    max_boots: common.MaxBoots = None,
    runtime: common.RuntimeName = None,
    gpus: common.Gpus = None,
    launcher: common.Launcher = None,
    servers: common.Servers = None,
    url: common.Url = None,
    container: common.Container = None,
    restart_command: common.RestartCommand = None,
    log_command: common.LogCommand = None,
) -> None:
    """Look for new crashes, and write a report for each.

    It sends ordinary requests, and reduces and bisects each bug that they meet.

    Exit status: 0 nothing found; 1 found; 2 bad usage or scenario; 125 could not be tested; 130 interrupted.
    """
    site = shared.apply_site()
    from harness.cli.display import print_hunt, progress_display
    from harness.scenario.values import parse_duration

    if sanitize:
        settings = [*(settings or ()), "sanitize=true"]
    scenario = shared.load(file, settings)
    seconds = shared.parse_option("--max-time", parse_duration, max_time)
    attach = shared.attach_for(runtime, url, container, restart_command, log_command)
    shared.require_honoured(settings, attach or runtime)
    shared.confirm_probing(attach, yes=yes)
    with progress_display() as show:
        result = harness.hunt(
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
            servers=servers or site.servers,
            on_progress=show,
        )
    print_hunt(result)
    raise typer.Exit(result.exit_status)
