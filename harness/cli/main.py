"""The commands. Each imports what it needs only when it runs, so that `--help` is quick."""

import os
import sys
import traceback
from typing import Annotated, Any, NoReturn

import typer

from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.redact import Redactor
from harness.base.signals import interruptible
from harness.cli import check, compare, demo, doctor, examples, explain, history, import_, report, run, verify
from harness.cli.terminal import err, out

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


_COMMANDS = (run.run, verify.verify, demo.demo, examples.examples, check.check, explain.explain, import_.import_)
for command in (*_COMMANDS, report.report, history.history, compare.compare, doctor.doctor):
    app.command(command.__name__.rstrip("_"))(command)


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
