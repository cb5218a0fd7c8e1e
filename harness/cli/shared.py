"""Helpers that several commands use. `--help` loads this module, so it imports little."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import harness
from harness.base.errors import UsageError
from harness.base.redact import Redactor
from harness.base.text import unknown
from harness.cli.terminal import err, out

if TYPE_CHECKING:
    from pandas import DataFrame

    from harness.runner.site import Site


def apply_site() -> "Site":
    """Load the site file (this machine's settings), put its variables into the environment, and return it.

    Call this first, since the Hugging Face library reads those variables when it is imported.
    """
    from harness.runner.site import load_site

    site = load_site()
    site.apply()
    return site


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
        raise UsageError("--runtime starts a server, and --url or --container probes one", cure="give only one")
    return harness.Attach(*given) if any(given) else None


def require_honoured(assignments: list[str] | None, runtime: "str | harness.Attach | None") -> None:
    """Raise UsageError if `--set` chooses a vLLM that the runtime would ignore.

    The runtime `process` runs no image. For a server that the user started (`Attach`), no build can be chosen.
    """
    names_set = {
        name.removeprefix("server.") for name, value in parse_settings(assignments).items() if value is not None
    }
    if runtime == "process" and "image" in names_set:
        raise UsageError("--set image chooses a container, and --runtime process runs none", cure="give only one")
    if isinstance(runtime, harness.Attach) and (unusable := sorted(names_set & {"vllm", "image", "venv", "patch"})):
        raise UsageError(f"--set {unusable[0]} cannot change a server that crashladder did not start")


def confirm_probing(runtime: "str | harness.Attach | None", *, yes: bool) -> None:
    """Ask before probing a server that the user started. Raises UsageError unless the user agrees."""
    if yes or not isinstance(runtime, harness.Attach):
        return
    server = runtime.container or runtime.url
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
    """Print a table of runs as "md", "csv" or "json", with its folders in a form that is safe to post.

    `markdown` turns the table into Markdown. Raises UsageError for any other format.
    """
    from harness.public.history import with_public_folders
    from harness.report.history_views import as_csv, as_json

    formats = {"md": markdown, "csv": as_csv, "json": as_json}
    if format not in formats:
        raise UsageError(unknown("format", format, formats))
    out(formats[format](with_public_folders(frame)).rstrip("\n"))
