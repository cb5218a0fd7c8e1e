"""The commands. Each imports what it needs only when it runs, so that `--help` is quick."""

import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import harness
from harness.cli import importing
from harness.cli.terminal import err, out
from harness.errors import UntestableError, UsageError
from harness.exits import ExitStatus
from harness.redact import Redactor
from harness.signals import interruptible

if TYPE_CHECKING:
    from harness import Scenario

app = typer.Typer(
    help="Reproduce a vLLM crash, and bisect it to the prompt length or k at which the engine dies.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A YAML file, or the name of an example.")]
RuntimeName = Annotated[str | None, _option("The default is docker if there is an image.", "docker|process")]
Out = Annotated[Path | None, _option("The run folder. The default is a new one under results/.", "DIR", "--out")]
Settings = Annotated[list[str] | None, _option("Change a setting. Repeatable.", "AXIS=VALUE", "--set")]
AsJson = Annotated[bool, _option("Print JSON.", None, "--json")]


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        out(f"crashladder {version('crashladder')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    scenario: ScenarioFile,
    runtime: RuntimeName = None,
    folder: Out = None,
    settings: Settings = None,
    resume: Annotated[bool, _option("Go on with the run in --out, or else the latest.", None, "--resume")] = False,
    scan: Annotated[bool, _option("Try every value from the first rung to the last.", None, "--scan")] = False,
    strategy: Annotated[str, _option("midpoint is the baseline: no prices, no hints.", "priced|midpoint")] = "priced",
    tolerance: Annotated[str, _option("Stop at a bracket this wide, such as 1k.", "N")] = "1",
    no_hints: Annotated[bool, _option("Take no hints from the models' configs.", None, "--no-config-hints")] = False,
    diagnose: Annotated[bool, _option("Repeat the failure with blocking CUDA calls.", None, "--diagnose")] = False,
    max_time: Annotated[str | None, _option("Stop after this long, such as 90m.", "TIME")] = None,
    max_boots: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many boots.")] = None,
    min_free_memory: Annotated[str | None, _option("Stop a server that leaves the host less; 0 never.", "SIZE")] = None,
    url: Annotated[str | None, _option("Probe the server that is running here.", "URL")] = None,
    container: Annotated[str | None, _option("Probe the server in this running container.", "NAME")] = None,
    restart_command: Annotated[str | None, _option("A shell command that restarts that server.", "CMD")] = None,
    log_command: Annotated[str | None, _option("A shell command that prints its log.", "CMD")] = None,
    yes: Annotated[
        bool, _option("Agree to probes that may kill that server, or reset this host.", None, "--yes", "-y")
    ] = False,
) -> None:
    """Climb a scenario's ladder, bisect the failure, and write the report.

    \b
    Exit status: 0 nothing failed; 1 a failure was seen; 2 bad usage or scenario;
    125 could not be tested; 130 interrupted. With `expect`, 0 is as expected and 1 is not.
    """
    from harness.scenario.container import parse_bytes
    from harness.scenario.values import parse_count, parse_duration

    loaded = _load(scenario, [*(settings or ()), *["scan=true"] * scan])
    seconds = _parsed("--max-time", parse_duration, max_time)
    width = _parsed("--tolerance", parse_count, tolerance)
    floor = _parsed("--min-free-memory", parse_bytes, min_free_memory)
    attach = None
    if url or container or restart_command or log_command:
        if runtime:
            raise UsageError("--runtime starts a server, and --url or --container probes one; give only one")
        attach = harness.Attach(url, container, restart_command, log_command)
        _ask_first(container or url, yes)
    _run(
        loaded,
        out=folder,
        runtime=attach or runtime,
        resume=resume,
        strategy=strategy,
        tolerance=width,
        config_hints=not no_hints,
        diagnose=diagnose,
        max_time=seconds,
        max_boots=max_boots,
        min_free_memory=floor,
        risk_host_reset=yes,
    )


@app.command()
def demo(
    name: Annotated[str, typer.Argument(help="One of the cpu-* examples.")] = "cpu-short-draft",
    folder: Out = None,
    settings: Settings = None,
    setup_only: Annotated[bool, _option("Set up vLLM and the models, and stop.", None, "--setup-only")] = False,
) -> None:
    """Reproduce and bisect vLLM #57941 on real vLLM on the CPU, setting up what it needs."""
    from harness.demo import rig
    from harness.scenario import examples

    if not name.startswith("cpu-"):
        names = ", ".join(known for known in examples.shipped() if known.startswith("cpu-"))
        raise UsageError(f"the demo runs one of {names}")
    scenario = _load(examples.find(name), settings)
    rig.set_up(err)
    if setup_only:
        return
    result = _run(scenario, out=folder, then_exit=False)
    # Here the crash is what was asked for.
    if all(finding.confirmed for finding in result.findings):
        return
    if result.exit_status != ExitStatus.INTERRUPTED:
        err(f"The demo did not end with a confirmed failure. Its logs are in {result.folder / 'logs'}.")
    raise typer.Exit(result.exit_status or ExitStatus.FAILED)


@app.command()
def examples(name: Annotated[str | None, typer.Argument(help="The one to print.")] = None) -> None:
    """List the shipped scenarios, or print one."""
    from harness.scenario import examples

    if name:
        out(examples.find(name).read_text(), end="")
        return
    files = examples.shipped()
    for stem, file in files.items():
        out(f"{stem:{max(map(len, files))}}  {harness.load_scenario(file).description}")


@app.command()
def check(
    scenario: ScenarioFile,
    runtime: RuntimeName = None,
    settings: Settings = None,
    strict: Annotated[bool, _option("Exit with 1 if there is a warning.", None, "--strict")] = False,
    as_json: AsJson = False,
) -> None:
    """Validate a scenario, show the exact launch, and warn of limits that do not fit. Starts nothing."""
    from harness.cli.checks import render_check

    found = harness.check(_load(scenario, settings), runtime=runtime)
    out(found.model_dump_json(indent=2) if as_json else render_check(found))
    if strict and found.warnings:
        raise typer.Exit(ExitStatus.FAILED)


@app.command()
def explain(
    log: Annotated[Path, typer.Argument(help="A log file, or - for standard input.", allow_dash=True)],
    as_json: AsJson = False,
) -> None:
    """Print the root cause in a vLLM log."""
    from harness.report import causes

    cause = harness.explain(sys.stdin.buffer if str(log) == "-" else log)
    out(cause.model_dump_json(indent=2) if as_json else causes.explanation(cause))


app.command("import")(importing.import_launch)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    format: Annotated[str, typer.Option(metavar="md|html|csv|json|sh", help="What to render.")] = "md",
) -> None:
    """Render a run, finished or not, to standard output."""
    out(harness.render(harness.load_result(folder), format), end="")


def _load(file: Path, assignments: list[str] | None) -> "Scenario":
    from harness.scenario import examples
    from harness.scenario.overrides import parse_assignments

    if not file.exists():
        file = examples.shipped().get(str(file), file)
    return harness.load_scenario(file, parse_assignments(assignments or ()))


def _parsed(flag: str, parse: Any, text: str | None) -> Any:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def _ask_first(server: str | None, yes: bool) -> None:
    warning = Redactor().text(f"The probes may kill the server at {server}, and any requests that it is serving.")
    if yes:
        return
    if not sys.stdin.isatty():
        raise UsageError(f"{warning} Add --yes to go ahead.")
    if not typer.confirm(f"{warning} Go ahead?", err=True):
        raise UsageError("nothing was sent")


def _run(scenario: "Scenario", then_exit: bool = True, **options: Any) -> "harness.Result":
    from harness.cli.display import progress_display
    from harness.report import wording

    with progress_display() as show:
        result = harness.run(scenario, on_progress=show, **options)
    out("\n" + wording.closing(result))
    if then_exit:
        raise typer.Exit(result.exit_status)
    return result


def main() -> NoReturn:
    try:
        with interruptible():
            app(prog_name="crashladder")
    except SystemExit as leaving:
        # Status 1 means that vLLM failed. Typer also uses it when a prompt is aborted.
        aborted = isinstance(leaving.__context__, typer.Abort)
        sys.exit(ExitStatus.INTERRUPTED if aborted else leaving.code)
    except KeyboardInterrupt:
        sys.exit(ExitStatus.INTERRUPTED)
    except (UsageError, UntestableError) as error:
        err(Redactor(os.environ.items()).text(f"error: {error}"))
        sys.exit(ExitStatus.USAGE if isinstance(error, UsageError) else ExitStatus.UNTESTABLE)
    except Exception:
        err(Redactor(os.environ.items()).text(traceback.format_exc()))
        err("This is a bug in crashladder, not a finding about vLLM. A run can go on with --resume.")
        sys.exit(ExitStatus.INTERNAL_ERROR)
    sys.exit(ExitStatus.OK)
