"""`crashladder history`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.base.errors import UsageError
from harness.cli.shared import option, site
from harness.cli.terminal import err, out

if TYPE_CHECKING:
    from pandas import DataFrame

Format = Annotated[str, typer.Option(metavar="md|csv|json", help="What to print.")]


def history(
    folders: Annotated[list[Path] | None, typer.Argument(help="Folders with runs. The default is results/.")] = None,
    scenario: Annotated[str | None, option("Only this scenario.", "NAME")] = None,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="Show this many runs of each, and all changes.")] = 10,
    chart: Annotated[Path | None, option("Also draw it into this PNG.", "FILE")] = None,
    format: Format = "md",
) -> None:
    """Show how each scenario went, by date, build and hardware, with the last good and first bad build."""
    from harness.base.files import write_file
    from harness.base.text import unknown
    from harness.report import history_views

    with warnings_shown():
        frame = harness.history(*(folders or [Path(site().history or "results")]))
    if scenario is not None:
        if scenario not in (names := set(frame["scenario"])):
            raise UsageError(unknown("scenario", scenario, sorted(names)))
        frame = frame[frame["scenario"] == scenario]
    print_frame(frame, format, lambda: history_views.history_page(frame, last))
    if chart:
        write_file(chart, history_views.history_chart(frame))


@contextmanager
def warnings_shown() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            for warning in caught:
                err(f"warning: {warning.message}")


def print_frame(frame: "DataFrame", format: str, page: Callable[[], str]) -> None:
    from harness.base.text import unknown
    from harness.report import history_views

    formats: dict[str, Callable[[], str]] = {
        "md": page,
        "csv": lambda: history_views.as_csv(frame).rstrip("\n"),
        "json": lambda: frame.to_json(orient="records", date_format="iso", indent=2),
    }
    if format not in formats:
        raise UsageError(unknown("format", format, formats))
    out(formats[format]())
