"""`crashladder run`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

import harness
from harness.base.errors import ExitStatus, UsageError
from harness.cli import shared
from harness.cli.shared import Gpus, Launcher, MaxTime, Out, RuntimeName, Settings, Tags, option, parse_option


def run(
    context: typer.Context,
    paths: shared.Scenarios,
    runtime: RuntimeName = None,
    folder: Out = None,
    settings: Settings = None,
    resume: Annotated[bool, option("Continue the run in --out, or else the latest.", None, "--resume")] = False,
    scan: Annotated[bool, option("Try every value from the first rung to the last.", None, "--scan")] = False,
    every_rung: Annotated[bool, option("Also try the rungs that were not needed.", None, "--every-rung")] = False,
    strategy: Annotated[str, option("midpoint is the baseline: no prices, no hints.", "priced|midpoint")] = "priced",
    tolerance: Annotated[str, option("Stop at a bracket this wide, such as 1k.", "N")] = "1",
    no_hints: Annotated[bool, option("Take no hints from the models' configs.", None, "--no-config-hints")] = False,
    diagnose: Annotated[bool, option("Name the frame and the kernel of a CUDA fault.", None, "--diagnose")] = False,
    minimize: Annotated[bool, option("Find which flags and variables the failure needs.", None, "--minimize")] = False,
    git_bisect: Annotated[
        bool, option("Exit as `git bisect run` wants, at the first failure.", None, "--git-bisect")
    ] = False,
    max_time: MaxTime = None,
    max_boots: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many boots.")] = None,
    min_free_memory: Annotated[str | None, option("Stop the server if less RAM is free; 0 is off.", "SIZE")] = None,
    gpus: Gpus = None,
    servers: shared.Servers = None,
    launcher: Launcher = None,
    checkout: Annotated[Path | None, option("A clone of vLLM, for a ladder over its commits.", "DIR")] = None,
    bisect_time: Annotated[str | None, option("After a suite, bisect its regressions for this long.", "TIME")] = None,
    tags: Tags = None,
    skip_tags: Annotated[list[str] | None, option("Leave out scenarios with this tag.", "TAG", "--skip-tag")] = None,
    shard: Annotated[str | None, option("Run the I-th of N parts of the suite.", "I/N")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run this many scenarios side by side.")] = None,
    slurm: Annotated[bool, option("Run each scenario as a Slurm job.", None, "--slurm")] = False,
    history: Annotated[Path | None, option("Earlier runs, for hints. A suite uses its siblings.", "DIR")] = None,
    url: shared.Url = None,
    container: shared.Container = None,
    restart_command: shared.RestartCommand = None,
    log_command: shared.LogCommand = None,
    yes: shared.Yes = False,
) -> None:
    """Climb a scenario's ladder, bisect the failure, and write the report.

    Several scenarios, or a folder, are a suite, which also gets summary.md and junit.xml.
    A scenario with a `hunt` block hunts instead.

    \b
    Exit status: 0 nothing failed; 1 a failure was seen; 2 bad usage or scenario;
    125 could not be tested; 130 interrupted. With `expect`, 0 is as expected and 1 is not.
    """
    site = shared.apply_site()
    from harness.base import folders
    from harness.cli import display
    from harness.commands.suite.selection import parse_shard
    from harness.rulings.status import exit_status, of_git_bisect
    from harness.runner.options import Options
    from harness.scenario.container import parse_bytes
    from harness.scenario.values import parse_count, parse_duration

    attach = shared.attach_for(runtime, url, container, restart_command, log_command)
    shared.require_honoured(settings, attach or runtime)
    assignments = [*(settings or ()), "scan=true"] if scan else settings
    # A parameter that is named after a field of Options is passed on as it is, unless it is converted below.
    options = {field.name: context.params[field.name] for field in fields(Options) if field.name in context.params}
    options |= {
        "runtime": attach or runtime,
        "launcher": launcher or site.launcher,
        "gpus": gpus or (None if slurm else site.gpus),
        "servers": servers or site.servers,
        "tolerance": parse_option("--tolerance", parse_count, tolerance),
        "config_hints": not no_hints,
        "max_time": parse_option("--max-time", parse_duration, max_time),
        "min_free_memory": parse_option("--min-free-memory", parse_bytes, min_free_memory),
        "risk_host_reset": yes,
    }
    if len(paths) == 1 and not (paths[0].is_dir() or tags or skip_tags or shard or slurm or bisect_time):
        scenario = shared.load(paths[0], assignments)
        if git_bisect and scenario.hunt:
            raise UsageError("--git-bisect cannot hunt; give it the scenario.yaml of one of the hunt's bugs")
        if attach and not yes:
            shared.confirm_probing(container or url)
        if scenario.hunt:
            hunt = display.hunt_and_print(scenario, folder, resume=resume, history=history, **options)
            raise typer.Exit(hunt.exit_status)
        if git_bisect:  # each commit gets a run folder of its own
            parent = folder or folders.RESULTS
            # The commits that were tried before show how often the failure comes.
            folder, resume, history = folders.new(scenario.name, parent), False, history or parent
        result = display.run_and_print(scenario, folder, resume=resume, history=history, **options)
        interrupted = result.exit_status == ExitStatus.INTERRUPTED
        raise typer.Exit(
            exit_status(of_git_bisect(result), interrupted=interrupted) if git_bisect else result.exit_status
        )
    if git_bisect:
        raise UsageError("--git-bisect takes one scenario")
    with display.progress_display() as show:
        suite = harness.run_suite(
            paths,
            out=folder,
            settings=shared.parse_settings(assignments),
            tags=_split_commas(tags),
            skip_tags=_split_commas(skip_tags),
            shard=parse_option("--shard", parse_shard, shard) or (1, 1),
            jobs=jobs or site.jobs,
            slurm=slurm,
            history=history or site.history,
            bisect_time=parse_option("--bisect-time", parse_duration, bisect_time),
            resume=resume,
            on_progress=show,
            **options,
        )
    display.print_suite(suite)
    raise typer.Exit(suite.exit_status)


def _split_commas(given: list[str] | None) -> list[str]:
    return [word.strip() for each in given or () for word in each.split(",")]
