"""Progress: a live status line on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from harness.base.text import count_of, show_duration
from harness.cli import terminal
from harness.runner.progress import Progress

_QUIET_SECONDS = 20  # between plain lines about one download


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True, highlight=False)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _Plain().show
        return
    display = _Live(console)
    live = Live(get_renderable=display.status, console=console, transient=True, refresh_per_second=8)
    live.start()
    try:
        yield display.show
    finally:
        with suppress(OSError):
            live.stop()


def _standing(progress: Progress, passed: float = 0) -> str:
    parts = [
        progress.bracket,
        f"{count_of(progress.boots, 'boot')} and {show_duration(progress.elapsed + passed)} so far",
    ]
    if progress.boots_left and progress.seconds_left:
        left = max(progress.seconds_left - passed, 0)
        parts.append(f"about {progress.boots_left} more and {show_duration(left)} to go")
    return "; ".join(filter(None, parts))


class _Plain:
    def __init__(self) -> None:
        self._topic, self._said_at = "", 0.0

    def show(self, progress: Progress) -> None:
        if progress.line:
            before_boot = progress.line.endswith(progress.activity) and progress.boots > 1
            terminal.err(progress.line + (f" [{_standing(progress)}]" if before_boot else ""))
        elif not progress.activity.startswith("probing"):
            topic = progress.activity.partition(": ")[0]
            if topic != self._topic or time.monotonic() - self._said_at > _QUIET_SECONDS:
                self._topic, self._said_at = topic, time.monotonic()
                terminal.err(progress.activity)


class _Live:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = Spinner("dots")
        self._progress, self._at = Progress(), time.monotonic()

    def show(self, progress: Progress) -> None:
        self._progress, self._at = progress, time.monotonic()
        if progress.line:
            line = Text(terminal.printable(progress.line))
            line.highlight_regex(r"(?<=: )pass$", "green")
            line.highlight_regex(r"(?<=: )[A-Z-]{4,}(?=,)", "bold red")
            line.highlight_regex(r"(?:^|(?<=: ))(?:note|warning|rejected|untestable)(?=:)", "yellow")
            try:
                self._console.print(line)
            except OSError:
                terminal.discard(sys.stderr)

    def status(self) -> RenderableType:
        standing = _standing(self._progress, time.monotonic() - self._at)
        self._spinner.update(text=Text.assemble(terminal.printable(self._progress.activity), (f"  {standing}", "dim")))
        return self._spinner
