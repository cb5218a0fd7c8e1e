"""`probes.csv`: one row for each probe."""

import csv
import io
from typing import Any

from harness.base.text import show_value
from harness.records.measures import Measures
from harness.records.result import ProbeRow
from harness.report.markup import showable
from harness.report.view import PublicResult


def render_csv(result: PublicResult) -> str:
    """Return `probes.csv`: a row for each probe, with its own fields and then what was measured in it."""
    columns = [name for name, field in ProbeRow.model_fields.items() if not field.exclude and name != "measures"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*columns, *Measures.model_fields])
    for probe in result.probe_log:
        writer.writerow(map(cell, [*(getattr(probe, name) for name in columns), *dict(probe.measures).values()]))
    return text.getvalue()


def cell(item: Any) -> str:
    """Return a value as a CSV cell that a spreadsheet will not run as a formula."""
    if item is None:
        return ""
    if not isinstance(item, str):
        return showable(show_value(item))
    text = showable(item)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
