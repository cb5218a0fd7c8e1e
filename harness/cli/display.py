"""Shows a run: a live status line on a terminal or plain lines anywhere else, and then the result."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from harness.base.text import count_of, show_duration
from harness.cli import terminal
from harness.commands.hunt.block import hunt_as_written
from harness.commands.run.command import run_with
from harness.commands.suite.command import with_history
from harness.public.files import with_short_home
from harness.public.views import public_hunt, public_suite
from harness.records.hunt import Hunt
from harness.records.result import Result
from harness.records.suite import Suite
from harness.report import hunt as hunt_report, morning
from harness.report.remarks import closing
from harness.report.suite import lines_of, totals
from harness.runner.options import Options
from harness.runner.progress import Progress, Show
from harness.runs.past_runs import hunts_of, read_hunts, read_records
from harness.scenario.schema import Scenario

_QUIET_SECONDS = 20  # between plain lines about one download


def run_and_print(
    scenario: Scenario, folder: Path | None, *, resume: bool = False, history: Path | None = None, **option_values: Any
) -> Result:
    """Run one scenario with its progress shown, print what it found, and return the result.

    `folder` is where it is saved. `history` is a folder of earlier runs to compare it with, of which this run's own
    folder is left out. The other keywords are fields of `Options`.
    """
    options = Options(**option_values)
    if history:
        own_folder = folder and folder.resolve()
        records = read_records([history], unread=[])  # runs that cannot be read are passed over in silence
        past = [each for each in records if each.folder.resolve() != own_folder]
        options = with_history(options, scenario, past)
    with progress_display() as show:
        result = run_with(scenario, options, folder, resume=resume, on_progress=show)
    terminal.out("\n" + closing(result, str(result.folder)))
    return result


def hunt_and_print(
    scenario: Scenario, folder: Path | None, *, resume: bool = False, history: Path | None = None, **option_values: Any
) -> Hunt:
    """Hunt on one scenario with its progress shown, print what it found, and return the result.

    `folder` is where it is saved. `history` is a folder of earlier hunts, which show what the scenario's `known` bugs
    are. The other keywords are fields of `Options`.
    """
    # Hunts that cannot be read are passed over in silence.
    earlier = hunts_of(read_hunts([history], unread=[]), scenario.name, folder) if history else None
    with progress_display() as show:
        hunt = hunt_as_written(
            scenario, Options(**option_values), folder, resume=resume, on_progress=show, earlier=earlier
        )
    print_hunt(hunt)
    return hunt


def print_hunt(hunt: Hunt) -> None:
    """Print what a hunt found."""
    terminal.out("\n" + with_short_home(hunt_report.closing(public_hunt(hunt), str(hunt.folder))))


def print_suite(suite: Suite) -> None:
    """Print one line for each variant of each scenario, and then what is new and the totals."""
    terminal.out("")
    view = public_suite(suite)
    for entry in view.entries:
        for line in lines_of(entry):
            name = f"{line.outcome.words:17}  {line.scenario} {line.variant}".rstrip()
            terminal.out(with_short_home(f"{name}: {line.verdict}"))
    if news := morning.lead(view, quote=str):  # what has changed since the last run, in plain text
        terminal.out(with_short_home(f"\nTonight: {news}."))
    terminal.out(f"\n{totals(view).capitalize()}. Summary: {suite.folder / 'summary.md'}")


@contextmanager
def progress_display() -> Iterator[Show]:
    """Yield a function that shows progress on standard error.

    On a terminal it keeps a status line with a spinner. Anywhere else it prints plain lines.
    """
    console = Console(stderr=True, highlight=False)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _PlainProgress().show
        return
    display = _LiveProgress(console)
    live = Live(get_renderable=display.status, console=console, transient=True, refresh_per_second=8)

    def show(progress: Progress) -> None:
        live.start()  # not before there is progress, since it would draw over a question
        display.show(progress)

    try:
        yield show
    finally:
        with suppress(OSError):
            live.stop()


def _summary(progress: Progress, since_update: float = 0) -> str:
    """Return a run's status in one line: the values between which its boundary lies, and what is spent and left.

    `since_update` is the age of `progress` in seconds, by which the times are corrected.
    """
    spent = f"{count_of(progress.boots, 'boot')} and {show_duration(progress.elapsed + since_update)} so far"
    parts = [progress.bracket, spent]
    if progress.boots_left and progress.seconds_left:
        left = max(progress.seconds_left - since_update, 0)
        parts.append(f"about {progress.boots_left} more and {show_duration(left)} to go")
    return "; ".join(filter(None, parts))


class _PlainProgress:
    """Progress as plain lines, for a log file or a pipe."""

    def __init__(self) -> None:
        self._topic, self._printed_at = "", 0.0

    def show(self, progress: Progress) -> None:
        """Print the line of something that has just happened. Without one, print the activity, but only now and then.

        The line that starts each boot after the first also gets the run's status. An activity is printed if its topic
        (the words before a colon) is new, or has not been printed for some time. "Probing" never is.
        """
        if progress.line:
            starts_later_boot = progress.line.endswith(progress.activity) and progress.boots > 1
            terminal.err(progress.line + (f" [{_summary(progress)}]" if starts_later_boot else ""))
        elif not progress.activity.startswith("probing"):
            topic = progress.activity.partition(": ")[0]
            if topic != self._topic or time.monotonic() - self._printed_at > _QUIET_SECONDS:
                self._topic, self._printed_at = topic, time.monotonic()
                terminal.err(progress.activity)


class _LiveProgress:
    """Progress on a terminal: coloured lines, above a status line with a spinner."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = Spinner("dots")
        self._progress, self._updated_at = Progress(), time.monotonic()

    def show(self, progress: Progress) -> None:
        """Update the status line, and print above it what has just happened, with its outcome in colour.

        A pass is green, a failure red, and a note or a probe without an answer yellow.
        """
        self._progress, self._updated_at = progress, time.monotonic()
        if progress.line:
            line = Text(terminal.printable(progress.line))
            line.highlight_regex(r"(?<=: )pass$", "green")
            line.highlight_regex(r"(?<=: )[A-Z-]{4,}(?=,)", "bold red")
            line.highlight_regex(r"(?:^|(?<=: ))(?:note|warning|rejected|untestable)(?=:)", "yellow")
            try:
                self._console.print(line)
            except OSError:  # the terminal has closed, and the run goes on without it
                terminal.discard(sys.stderr)

    def status(self) -> RenderableType:
        """Return the status line. Rich calls this for each refresh."""
        summary = _summary(self._progress, time.monotonic() - self._updated_at)
        self._spinner.update(text=Text.assemble(terminal.printable(self._progress.activity), (f"  {summary}", "dim")))
        return self._spinner
