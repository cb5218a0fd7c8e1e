"""`crashladder run`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import harness
from harness.base.errors import ExitStatus, UsageError
from harness.base.redact import Redactor
from harness.cli.shared import Gpus, Launcher, Out, RuntimeName, Settings, Tags, load, option, parsed, site
from harness.cli.terminal import out

if TYPE_CHECKING:
    from harness import Result, Scenario


def run(
    paths: Annotated[
        list[Path], typer.Argument(metavar="SCENARIO...", help="YAML files, folders of them, or names of examples.")
    ],
    runtime: RuntimeName = None,
    folder: Out = None,
    settings: Settings = None,
    resume: Annotated[bool, option("Go on with the run in --out, or else the latest.", None, "--resume")] = False,
    scan: Annotated[bool, option("Try every value from the first rung to the last.", None, "--scan")] = False,
    strategy: Annotated[str, option("midpoint is the baseline: no prices, no hints.", "priced|midpoint")] = "priced",
    tolerance: Annotated[str, option("Stop at a bracket this wide, such as 1k.", "N")] = "1",
    no_hints: Annotated[bool, option("Take no hints from the models' configs.", None, "--no-config-hints")] = False,
    diagnose: Annotated[bool, option("Repeat the failure with blocking CUDA calls.", None, "--diagnose")] = False,
    minimize: Annotated[bool, option("Find which flags and variables the failure needs.", None, "--minimize")] = False,
    git_bisect: Annotated[
        bool, option("Exit as `git bisect run` wants, at the first failure.", None, "--git-bisect")
    ] = False,
    max_time: Annotated[str | None, option("Stop after this long, such as 90m.", "TIME")] = None,
    max_boots: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many boots.")] = None,
    min_free_memory: Annotated[str | None, option("Stop a server that leaves the host less; 0 never.", "SIZE")] = None,
    gpus: Gpus = None,
    launcher: Launcher = None,
    tags: Tags = None,
    skip_tags: Annotated[list[str] | None, option("Leave out scenarios with this tag.", "TAG", "--skip-tag")] = None,
    shard: Annotated[str | None, option("Run the I-th of N parts of the suite.", "I/N")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run this many scenarios side by side.")] = None,
    slurm: Annotated[bool, option("Run each scenario as a Slurm job.", None, "--slurm")] = False,
    history: Annotated[Path | None, option("Earlier runs, for hints. A suite looks beside itself.", "DIR")] = None,
    url: Annotated[str | None, option("Probe the server that is running here.", "URL")] = None,
    container: Annotated[str | None, option("Probe the server in this running container.", "NAME")] = None,
    restart_command: Annotated[str | None, option("A shell command that restarts that server.", "CMD")] = None,
    log_command: Annotated[str | None, option("A shell command that prints its log.", "CMD")] = None,
    yes: Annotated[
        bool, option("Agree to probes that may kill that server, or reset this host.", None, "--yes", "-y")
    ] = False,
) -> None:
    """Climb a scenario's ladder, bisect the failure, and write the report.

    Several scenarios, or a folder, are a suite, which also gets summary.md and junit.xml.

    \b
    Exit status: 0 nothing failed; 1 a failure was seen; 2 bad usage or scenario;
    125 could not be tested; 130 interrupted. With `expect`, 0 is as expected and 1 is not.
    """
    here = site()
    from harness.base import folders
    from harness.records.comparisons import for_git_bisect
    from harness.scenario.container import parse_bytes
    from harness.scenario.overrides import parse_assignments
    from harness.scenario.values import parse_count, parse_duration
    from harness.workflows.suite.selection import parse_shard

    attach = None
    if url or container or restart_command or log_command:
        if runtime:
            raise UsageError("--runtime starts a server, and --url or --container probes one; give only one")
        attach = harness.Attach(url, container, restart_command, log_command)
    assignments = [*(settings or ()), *["scan=true"] * scan]
    options = {
        "runtime": attach or runtime,
        "launcher": launcher or here.launcher,
        "gpus": gpus or (None if slurm else here.gpus),
        "strategy": strategy,
        "tolerance": parsed("--tolerance", parse_count, tolerance),
        "config_hints": not no_hints,
        "diagnose": diagnose,
        "minimize": minimize,
        "git_bisect": git_bisect,
        "max_time": parsed("--max-time", parse_duration, max_time),
        "max_boots": max_boots,
        "min_free_memory": parsed("--min-free-memory", parse_bytes, min_free_memory),
        "risk_host_reset": yes,
    }
    if len(paths) == 1 and not (paths[0].is_dir() or tags or skip_tags or shard or slurm):
        scenario = load(paths[0], assignments)
        if attach:
            _ask_first(container or url, yes)
        if git_bisect:
            # Each commit gets a run folder of its own.
            folder = folders.new(scenario.name, folder or folders.RESULTS)
            raise typer.Exit(for_git_bisect(run_one(scenario, folder, False, history, **options)))
        raise typer.Exit(run_one(scenario, folder, resume, history, **options).exit_status)
    if git_bisect:
        raise UsageError("--git-bisect takes one scenario")
    raise typer.Exit(
        _run_suite(
            paths,
            out=folder,
            settings=parse_assignments(assignments),
            tags=_listed(tags),
            skip_tags=_listed(skip_tags),
            shard=parsed("--shard", parse_shard, shard) or (1, 1),
            jobs=jobs or here.jobs,
            slurm=slurm,
            history=history or here.history,
            resume=resume,
            **options,
        )
    )


def _listed(given: list[str] | None) -> list[str]:
    return [word.strip() for each in given or () for word in each.split(",")]


def _ask_first(server: str | None, yes: bool) -> None:
    warning = Redactor().text(f"The probes may kill the server at {server}, and any requests that it is serving.")
    if yes:
        return
    if not sys.stdin.isatty():
        raise UsageError(f"{warning} Add --yes to go ahead.")
    if not typer.confirm(f"{warning} Go ahead?", err=True):
        raise UsageError("nothing was sent")


def run_one(scenario: "Scenario", folder: Path | None, resume: bool, history: Path | None, **given: Any) -> "Result":
    from harness.cli.display import progress_display
    from harness.report.remarks import closing
    from harness.runner.options import Options
    from harness.workflows.run import run_with

    options = Options(**given)
    if history:
        from harness.records.past_runs import read_records
        from harness.workflows.suite.run import earlier_findings

        past = [
            record for record in read_records([history], []) if record.folder.resolve() != (folder and folder.resolve())
        ]
        options = replace(options, earlier=earlier_findings(scenario, past, options))
    with progress_display() as show:
        result = run_with(scenario, options, folder, resume=resume, on_progress=show)
    out("\n" + closing(result))
    return result


def _run_suite(paths: list[Path], **arguments: Any) -> ExitStatus:
    from harness.cli.display import progress_display
    from harness.report.suite import headline, lines_of

    with progress_display() as show:
        suite = harness.run_suite(paths, on_progress=show, **arguments)
    out("")
    for entry in suite.entries:
        for line in lines_of(entry):
            out(f"{line.outcome.words:17}  {' '.join(filter(None, [line.scenario, line.variant]))}: {line.verdict}")
    out(f"\n{headline(suite).capitalize()}. Summary: {suite.folder / 'summary.md'}")
    return suite.exit_status
