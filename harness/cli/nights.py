"""`history`, `compare` and `doctor`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import harness
from harness.cli.shared import Gpus, Launcher, Settings, Tags, option, site
from harness.cli.terminal import err, out
from harness.errors import UsageError
from harness.exits import ExitStatus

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
    from harness.nightly import views
    from harness.report.folder import write_file
    from harness.scenario.values import unknown

    with _warnings_shown():
        frame = harness.history(*(folders or [Path(site().history or "results")]))
    if scenario is not None:
        if scenario not in (names := set(frame["scenario"])):
            raise UsageError(unknown("scenario", scenario, sorted(names)))
        frame = frame[frame["scenario"] == scenario]
    _print(frame, format, lambda: views.history_page(frame, last))
    if chart:
        write_file(chart, views.history_chart(frame))


def compare(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders with runs, the older first.")],
    format: Format = "md",
) -> None:
    """Show what differs between sets of runs. Of one folder, between the last two runs of each scenario."""
    from harness.nightly import views

    with _warnings_shown():
        frame = harness.compare(*folders)
    _print(frame, format, lambda: views.comparison_page(frame))


def doctor(
    paths: Annotated[list[Path] | None, typer.Argument(metavar="[SCENARIO]...", help="Also check these.")] = None,
    image: Annotated[str | None, option("An image to check.", "NAME")] = None,
    settings: Settings = None,
    tags: Tags = None,
    gpus: Gpus = None,
    launcher: Launcher = None,
) -> None:
    """Check the engine, the GPUs, images, disks and tokens, and say how to fix each. Exits with 1 on a problem."""
    here = site()
    from harness.nightly.doctor import examine
    from harness.nightly.selection import select
    from harness.options import Options
    from harness.scenario.overrides import parse_assignments

    members = select(paths, parse_assignments(settings or ()), tags or (), (), (1, 1)) if paths else []
    status = ExitStatus.OK
    for exam in examine(members, image, Options(gpus=gpus or here.gpus, launcher=launcher or here.launcher)):
        out(f"{exam.state:8} {exam.what}: {exam.found}" + f"\n         fix: {exam.fix}" * bool(exam.fix))
        status = ExitStatus.FAILED if exam.state == "problem" else status
    raise typer.Exit(status)


@contextmanager
def _warnings_shown() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            for warning in caught:
                err(f"warning: {warning.message}")


def _print(frame: "DataFrame", format: str, page: Callable[[], str]) -> None:
    from harness.nightly import views
    from harness.scenario.values import unknown

    formats: dict[str, Callable[[], str]] = {
        "md": page,
        "csv": lambda: views.as_csv(frame).rstrip("\n"),
        "json": lambda: frame.to_json(orient="records", date_format="iso", indent=2),
    }
    if format not in formats:
        raise UsageError(unknown("format", format, formats))
    out(formats[format]())
