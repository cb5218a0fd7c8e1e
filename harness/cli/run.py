"""`crashladder run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import harness
from harness.base.errors import ExitStatus, UsageError
from harness.cli import options as common, shared
from harness.cli.options import AFTER, LIMITS, SEARCH, SUITES
from harness.cli.shared import parse_option

MinFreeMemory = Annotated[
    str | None,
    LIMITS.option("--min-free-memory", "SIZE", "Stop the server if the host has less, such as 4g. 0 is off."),
]
Scan = Annotated[bool, SEARCH.switch("--scan", "Try every value from the ladder's first to its last.")]
EveryRung = Annotated[bool, SEARCH.switch("--every-rung", "Also try the ladder's values that were not needed.")]
Tolerance = Annotated[str, SEARCH.option("--tolerance", "N", "Stop when pass and fail are this close, such as 1k.")]
Strategy = Annotated[str, SEARCH.option("--strategy", "NAME", "priced, or midpoint for plain bisection.")]
NoHints = Annotated[bool, SEARCH.switch("--no-config-hints", "Do not try or name the models' and server's limits.")]
Checkout = Annotated[Path | None, SEARCH.option("--checkout", "DIR", "Your clone of vLLM, to bisect its commits.")]
GitBisect = Annotated[bool, SEARCH.switch("--git-bisect", "Exit as `git bisect run` wants, at the first failure.")]
Diagnose = Annotated[bool, AFTER.switch("--diagnose", "Name the frame and the kernel of a CUDA fault.")]
Minimize = Annotated[bool, AFTER.switch("--minimize", "Find which flags the failure needs. `reduce` does more.")]
SkipTags = Annotated[list[str] | None, SUITES.option("--skip-tag", "TAG", "Leave out scenarios with this tag.")]
Shard = Annotated[str | None, SUITES.option("--shard", "I/N", "Run every N-th file, starting with the I-th.")]
Jobs = Annotated[int | None, SUITES.option("--jobs", "N", "Run this many scenarios at once, on different GPUs.", min=1)]
Slurm = Annotated[bool, SUITES.switch("--slurm", "Run each scenario as a Slurm job.")]
History = Annotated[
    Path | None, SUITES.option("--history", "DIR", "Earlier runs. By default a suite uses the suites beside it.")
]
BisectTime = Annotated[
    str | None, SUITES.option("--bisect-time", "TIME", "Afterwards, bisect regressions to a commit for this long.")
]


def run(
    paths: common.Scenarios,
    folder: common.Out = None,
    settings: common.Settings = None,
    sanitize: common.Sanitize = False,
    resume: common.Resume = False,
    yes: common.Yes = False,
    max_time: common.MaxTime = None,
    max_boots: common.MaxBoots = None,
    min_free_memory: MinFreeMemory = None,
    runtime: common.RuntimeName = None,
    gpus: common.Gpus = None,
    servers: common.Servers = None,
    launcher: common.Launcher = None,
    scan: Scan = False,
    every_rung: EveryRung = False,
    tolerance: Tolerance = "1",
    strategy: Strategy = "priced",
    no_hints: NoHints = False,
    checkout: Checkout = None,
    git_bisect: GitBisect = False,
    diagnose: Diagnose = False,
    minimize: Minimize = False,
    url: common.Url = None,
    container: common.Container = None,
    restart_command: common.RestartCommand = None,
    log_command: common.LogCommand = None,
    tags: common.Tags = None,
    skip_tags: SkipTags = None,
    shard: Shard = None,
    jobs: Jobs = None,
    slurm: Slurm = False,
    history: History = None,
    bisect_time: BisectTime = None,
) -> None:
    """Find where a scenario starts to fail, and write the report.

    Several scenarios, or a folder, are a suite, which also gets summary.md and junit.xml.
    A scenario with a `hunt` block hunts instead.

    Exit status: 0 nothing failed; 1 a failure was seen; 2 bad usage or scenario;
    125 could not be tested; 130 interrupted. With `expect`, 0 is as expected and 1 is not.
    """
    site = shared.apply_site()
    from harness.cli import display
    from harness.commands.suite.selection import parse_shard
    from harness.scenario.container import parse_bytes
    from harness.scenario.values import parse_count, parse_duration

    attach = shared.attach_for(runtime, url, container, restart_command, log_command)
    if sanitize:
        settings = [*(settings or ()), "sanitize=true"]
    shared.require_honoured(settings, attach or runtime)
    if scan:
        settings = [*(settings or ()), "scan=true"]
    site_gpus = None if slurm else site.gpus  # Slurm gives a job its GPUs
    options: dict[str, Any] = {
        "runtime": attach or runtime,
        "launcher": launcher or site.launcher,
        "gpus": gpus or site_gpus,
        "servers": servers or site.servers,
        "checkout": checkout,
        "strategy": strategy,
        "tolerance": parse_option("--tolerance", parse_count, tolerance),
        "config_hints": not no_hints,
        "every_rung": every_rung,
        "diagnose": diagnose,
        "minimize": minimize,
        "max_time": parse_option("--max-time", parse_duration, max_time),
        "max_boots": max_boots,
        "min_free_memory": parse_option("--min-free-memory", parse_bytes, min_free_memory),
        "risk_host_reset": yes,
    }
    is_suite = any((len(paths) > 1, paths[0].is_dir(), tags, skip_tags, shard, slurm, bisect_time))
    if not is_suite:
        scenario = shared.load(paths[0], settings)
        if git_bisect:
            raise typer.Exit(_judge_commit(scenario, folder, history, options))
        raise typer.Exit(_run_one(scenario, folder, history, options, resume=resume))
    if git_bisect:
        raise UsageError("--git-bisect takes one scenario")
    with display.progress_display() as show:
        suite = harness.run_suite(
            paths,
            out=folder,
            settings=shared.parse_settings(settings),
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


def _run_one(
    scenario: "harness.Scenario", folder: Path | None, history: Path | None, options: dict[str, Any], *, resume: bool
) -> int:
    """Run one scenario, or hunt on it if it has a `hunt` block. Return the exit status.

    `folder` is where it is saved, `history` has earlier runs, and `options` are fields of `Options`. Before a server
    that the user started is probed, the user is asked, unless --yes (`risk_host_reset`) was given.
    """
    from harness.cli import display

    shared.confirm_probing(options["runtime"], yes=options["risk_host_reset"])
    start = display.hunt_and_print if scenario.hunt else display.run_and_print
    return start(scenario, folder, resume=resume, history=history, **options).exit_status


def _judge_commit(
    scenario: "harness.Scenario", parent: Path | None, history: Path | None, options: dict[str, Any]
) -> int:
    """Run a scenario on one commit for `git bisect run`. Return the status that git wants: good, bad or skip.

    The run is saved in a new folder under `parent`. `history` has earlier runs, and `options` are fields of `Options`.
    """
    from harness.base import folders
    from harness.cli import display
    from harness.rulings.status import exit_status, of_git_bisect

    if scenario.hunt:
        raise UsageError("--git-bisect cannot hunt", cure="give it the scenario.yaml of one of the hunt's bugs")
    shared.confirm_probing(options["runtime"], yes=options["risk_host_reset"])  # that option holds --yes
    parent = parent or folders.RESULTS
    history = history or parent  # the commits that were tried before show how often the failure comes
    result = display.run_and_print(
        scenario, folders.new(scenario.name, parent), history=history, git_bisect=True, **options
    )
    return exit_status(of_git_bisect(result), interrupted=result.exit_status == ExitStatus.INTERRUPTED)


def _split_commas(given: list[str] | None) -> list[str]:
    """Return the words of an option that may be repeated, and may hold several words between commas."""
    return [word.strip() for each in given or () for word in each.split(",")]
