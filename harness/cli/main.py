"""The commands. Each imports what it needs only when it runs, so that `--help` is quick."""

import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import harness
from harness.cli import importing, nights, running
from harness.cli.shared import AsJson, Launcher, RuntimeName, ScenarioFile, Settings, load, option, site
from harness.cli.terminal import err, out
from harness.errors import UntestableError, UsageError
from harness.exits import ExitStatus
from harness.redact import Redactor
from harness.signals import interruptible

app = typer.Typer(
    help="Reproduce a vLLM crash, and bisect it to the prompt length or k at which the engine dies.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


app.command()(running.run)
app.command()(running.verify)
app.command()(running.demo)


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
    launcher: Launcher = None,
    strict: Annotated[bool, option("Exit with 1 if there is a warning.", None, "--strict")] = False,
    as_json: AsJson = False,
) -> None:
    """Validate a scenario, show the exact launch, and warn of limits that do not fit. Starts nothing."""
    here = site()
    from harness.cli.checks import render_check

    found = harness.check(load(scenario, settings), runtime=runtime, launcher=launcher or here.launcher)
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
    format: Annotated[str, typer.Option(metavar="md|html|csv|json|junit|sh", help="What to render.")] = "md",
) -> None:
    """Render a run, finished or not, to standard output."""
    out(harness.render(harness.load_result(folder), format), end="")


for command in (nights.history, nights.compare, nights.doctor):
    app.command()(command)


def main() -> NoReturn:
    status = _status()
    ours = status in {ExitStatus.USAGE, ExitStatus.INTERNAL_ERROR}
    sys.exit(ExitStatus.ABORT_BISECTION if ours and "--git-bisect" in sys.argv else status)


def _status() -> Any:
    try:
        with interruptible():
            app(prog_name="crashladder")
    except SystemExit as leaving:
        # Status 1 means that vLLM failed. Typer also uses it when a prompt is aborted.
        aborted = isinstance(leaving.__context__, typer.Abort)
        return ExitStatus.INTERRUPTED if aborted else leaving.code
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
    except (UsageError, UntestableError) as error:
        err(Redactor(os.environ.items()).text(f"error: {error}"))
        return ExitStatus.USAGE if isinstance(error, UsageError) else ExitStatus.UNTESTABLE
    except Exception:
        err(Redactor(os.environ.items()).text(traceback.format_exc()))
        err("This is a bug in crashladder, not a finding about vLLM. A run can go on with --resume.")
        return ExitStatus.INTERNAL_ERROR
    return ExitStatus.OK
