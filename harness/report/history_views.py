"""History and comparisons as tables to paste, and as a chart."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from harness.base.text import show_value
from harness.records.result import Comparison
from harness.report import figures
from harness.report.csv import cell
from harness.report.markup import bullets, code, table
from harness.report.tables import Table, number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SERIES = ["scenario", "variant", "axis", "hardware"]
_MOST_SERIES = 60
_CHANGES = set(Comparison) - {Comparison.UNCHANGED, Comparison.NOT_TESTED, Comparison.SKIPPED}

Row = dict[Any, Any]


def as_csv(frame: pd.DataFrame) -> str:
    """Return a frame as CSV that a spreadsheet will not run as formulas."""
    return frame.astype(object).map(lambda item: cell(item) if isinstance(item, str) else item).to_csv(index=False)


def as_json(frame: pd.DataFrame) -> str:
    """Return a frame as a JSON list of rows."""
    return frame.to_json(orient="records", date_format="iso", indent=2)


def history_page(frame: pd.DataFrame, last: int) -> str:
    """Return Markdown with the `last` runs of each series, and every earlier run at which something changed.

    A series has the runs of one scenario, variant, axis and hardware, and gets a table of its own.
    """
    paragraphs = []
    for rows in _series(frame):
        shown = [row for row in rows[:-last] if row["change"] in _CHANGES] + rows[-last:]
        header = ["Date", "Build", "Result", "Outcome", "Change", "Acceptance", "Tokens/s"]
        cells = [
            [
                f"{row['date']:%Y-%m-%d %H:%M}",
                *(code(row[name] or "") for name in ("build", "result")),
                *(Comparison(row[name]).words if row[name] else "" for name in ("outcome", "change")),
                number(row["acceptance"], ".1%"),
                number(row["tokens_per_second"], ".1f"),
            ]
            for row in shown
        ]
        paragraphs += [f"## {code(_name(rows[0]))}", table(Table(header, cells).without_empty_columns())]
        notes = _good_and_bad_builds(rows)
        if len(shown) < len(rows):
            notes.append(f"{len(rows) - len(shown)} earlier runs changed nothing.")
        paragraphs.append(bullets(notes))
    return "\n\n".join(filter(None, paragraphs))


def comparison_page(frame: pd.DataFrame) -> str:
    """Return a comparison as a Markdown table, with an arrow in each cell that changed."""

    def both(row: Row, name: str, number_format: str) -> str:
        """Return the cell for `<name>_before` and `<name>_after`: one value if equal, or both with an arrow.

        `number_format` is empty for columns of text.
        """
        before, after = (row[f"{name}_{side}"] for side in ("before", "after"))
        texts = [number(value, number_format) if number_format else code(value or "") for value in (before, after)]
        return texts[0] if texts[0] == texts[1] else " → ".join(text or "none" for text in texts)

    rows = _rows(frame)
    # For each heading: the name of its pair of columns in the frame, and the format of their numbers.
    text_columns = {"Result": ("result", ""), "Build": ("build", ""), "Hardware": ("hardware", "")}
    number_columns = {
        "Acceptance": ("acceptance", ".1%"),
        "Tokens/s": ("tokens_per_second", ".1f"),
        "First token, s": ("ttft", ".2f"),
    }
    cells = [
        [
            code(f"{row['scenario']} {row['variant']}"),
            Comparison(row["change"]).words,
            *(both(row, *column) for column in text_columns.values()),
            "" if row["measured_at"] is None else code(show_value(row["measured_at"])),
            *(both(row, *column) for column in number_columns.values()),
        ]
        for row in rows
    ]
    text = table(
        Table(["Scenario", "Change", *text_columns, "Measured at", *number_columns], cells).without_empty_columns()
    )
    hardware = [(row["hardware_before"], row["hardware_after"]) for row in rows]
    if any(before is not None and after and before != after for before, after in hardware):
        text += "\n\nAcceptance and speed are compared only on like hardware."
    return text


def history_chart(frame: pd.DataFrame) -> bytes:
    """Return a PNG that shows which runs passed and failed over time, with the latest changes labelled.

    It has a row for each series: the runs of one scenario, variant, axis and hardware.
    """
    series = list(_series(frame))[:_MOST_SERIES]

    def draw(figure: "Figure") -> None:
        """Draw a row of marks for each series, one for each run, and label its last four changes."""
        from matplotlib import dates

        panel = figure.subplots()
        marks = {False: figures.PASSES, True: figures.FAILS, None: figures.UNTESTED}
        for y, rows in enumerate(series):
            for failing, mark in marks.items():
                times = [row["date"] for row in rows if row["failing"] is failing]
                # A crowded row gets smaller marks.
                style: Any = mark.style | ({"markersize": 4} if len(rows) > 60 else {})
                panel.plot(times, [y] * len(times), **style)
            latest_changes = [row for row in rows if row["change"] in _CHANGES][-4:]
            for n, row in enumerate(latest_changes):  # their labels go above and below the row in turn
                text = "\n".join(figures.shortened(str(row[part] or ""), 40) for part in ("result", "build"))
                placement: Any = {"xytext": (0, -23 if n % 2 else 7), "textcoords": "offset points", "ha": "center"}
                panel.annotate(text, (row["date"], y), fontsize=8, **placement)
        panel.set_yticks(range(len(series)), [figures.shortened(_name(rows[0]), 52) for rows in series])
        # The reversed y puts the first series at the top, and the margins leave room for the labels.
        panel.set(ylim=(len(series) - 0.4, -0.6), xmargin=0.15)
        panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(panel.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
        panel.grid(axis="y", color="#e4e4e4")
        figures.legend(figure, list(marks.values()))

    return figures.png(draw, width=11, height=1.4 + 0.8 * len(series))


def _rows(frame: pd.DataFrame) -> list[Row]:
    """Return a frame's rows as dicts, with None for each missing value."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _series(frame: pd.DataFrame) -> Iterator[list[Row]]:
    """Yield the rows of each scenario, variant, axis and hardware."""
    return (_rows(group) for _, group in frame.groupby(_SERIES, dropna=False))


def _name(row: Row) -> str:
    """Return the name of the series that a row belongs to."""
    return " ".join(filter(None, [row["scenario"], row["variant"], row["hardware"] and f"on {row['hardware']}"]))


def _good_and_bad_builds(rows: list[Row]) -> list[str]:
    """Return sentences that name the last good and the first bad build of the latest unbroken row of failures.

    `rows` are the runs of one scenario and variant, oldest first. If no build was ever good, there is a sentence only
    while the failure lasts.
    """
    row = next((row for row in reversed(rows) if row["first_bad"] is not None), None)
    if row is None:
        return []
    good, bad = row["last_good"], row["first_bad"]
    if good is None:
        return [f"It has failed since its first run, on {code(bad) or 'an unknown build'}."] if row is rows[-1] else []
    sentences = [f"Last good: {code(good)}. First bad: {code(bad)}."]
    if good == bad:
        sentences.append("The build is the same, so look at the scenario, the models or the host.")
    return sentences
