"""Options and helpers that several commands use. `--help` loads this module, so it imports little."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import harness
from harness.base.errors import UsageError
from harness.base.redact import Redactor
from harness.base.text import unknown
from harness.cli.terminal import err, out

if TYPE_CHECKING:
    from pandas import DataFrame

    from harness.runner.site import Site


def option(help: str, metavar: str | None = None, *names: str) -> Any:
    """Declare an option whose help does not show its default."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A YAML file, or the name of an example.")]
Scenarios = Annotated[
    list[Path], typer.Argument(metavar="SCENARIO...", help="YAML files, folders of them, or names of examples.")
]
RuntimeName = Annotated[str | None, option("The default is docker if there is an image.", "docker|process")]
Out = Annotated[Path | None, option("The run folder. The default is a new one under results/.", "DIR", "--out")]
Settings = Annotated[list[str] | None, option("Change a setting. Repeatable.", "AXIS=VALUE", "--set")]
AsJson = Annotated[bool, option("Print JSON.", None, "--json")]
Launcher = Annotated[str | None, option("Run images with this, not Docker: 'apptainer exec --nv {image}'.", "CMD")]
MaxTime = Annotated[str | None, option("Stop after this long, such as 90m.", "TIME")]
FrameFormat = Annotated[str, typer.Option(metavar="md|csv|json", help="What to print.")]
Gpus = Annotated[str | None, option("Use only these GPUs, by index or UUID.", "0,1")]
Servers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Keep this many servers up or booting, to wait less for each.")
]
Url = Annotated[str | None, option("Probe the server that is running here.", "URL")]
Container = Annotated[str | None, option("Probe the server in this running container.", "NAME")]
RestartCommand = Annotated[str | None, option("A shell command that restarts that server.", "CMD")]
LogCommand = Annotated[str | None, option("A shell command that prints its log.", "CMD")]
Yes = Annotated[bool, option("Agree to probes that may kill that server, or reset this host.", None, "--yes", "-y")]
Tags = Annotated[list[str] | None, option("Only scenarios with this tag. Repeatable.", "TAG", "--tag")]


def apply_site() -> "Site":
    """Load the site file and set its variables. Call this first: the Hub's library reads them when imported."""
    from harness.runner.site import load_site

    found = load_site()
    found.apply()
    return found


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the values of `--set`."""
    from harness.scenario.overrides import parse_assignments

    return parse_assignments(assignments or ())


def load(file: Path, assignments: list[str] | None) -> "harness.Scenario":
    """Load a scenario file, or the example of that name, with the values of `--set` applied."""
    from harness.scenario import examples

    if not file.exists():
        file = examples.shipped().get(str(file), file)
    return harness.load_scenario(file, parse_settings(assignments))


def parse_option(flag: str, parse: Any, text: str | None) -> Any:
    """Parse an option's text, if it was given. Raises UsageError with the name of the flag."""
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def attach_for(runtime: str | None, *given: str | None) -> "harness.Attach | None":
    """Return the running server that --url, --container and their two commands name, or None if none is given."""
    if any(given) and runtime:
        raise UsageError("--runtime starts a server, and --url or --container probes one; give only one")
    return harness.Attach(*given) if any(given) else None


def require_honoured(assignments: list[str] | None, runtime: "str | harness.Attach | None") -> None:
    """Raise UsageError if `--set` chooses a vLLM that the chosen runtime would not run."""
    chosen = {name.removeprefix("server.") for name, value in parse_settings(assignments).items() if value is not None}
    if runtime == "process" and "image" in chosen:
        raise UsageError("--set image chooses a container, and --runtime process runs none; give only one")
    if isinstance(runtime, harness.Attach) and (unusable := sorted(chosen & {"vllm", "image", "venv", "patch"})):
        raise UsageError(f"--set {unusable[0]} cannot change a server that crashladder did not start")


def confirm_probing(server: str | None) -> None:
    """Ask before probing a server that the user started. Raises UsageError unless the user agrees."""
    warning = Redactor().text(f"The probes may kill the server at {server}, and any requests that it is serving.")
    if not sys.stdin.isatty():
        raise UsageError(f"{warning} Add --yes to go ahead.")
    if not typer.confirm(f"{warning} Go ahead?", err=True):
        raise UsageError("nothing was sent")


def confirm_other_machine(preview: str, *, yes: bool) -> None:
    """Show what a run from another machine would start and, on a terminal, ask first. Raises UsageError on a no."""
    err(preview)
    if _can_ask() and not yes and not typer.confirm("Run this here?", err=True):
        raise UsageError("nothing was started")


def _can_ask() -> bool:
    return sys.stdin.isatty()


@contextmanager
def warnings_shown() -> Iterator[None]:
    """Print the Python warnings of the block as plain lines on standard error."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            for warning in caught:
                err(f"warning: {warning.message}")


def print_frame(frame: "DataFrame", format: str, markdown: Callable[["DataFrame"], str]) -> None:
    """Print a history or a comparison as Markdown, CSV or JSON."""
    from harness.public.history import with_public_folders
    from harness.report.history_views import as_csv, as_json

    formats = {"md": markdown, "csv": as_csv, "json": as_json}
    if format not in formats:
        raise UsageError(unknown("format", format, formats))
    out(formats[format](with_public_folders(frame)).rstrip("\n"))
