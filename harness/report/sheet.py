"""`probes.csv`: one row for each probe."""

import csv
import io
from typing import Any

from harness.probe.measures import Measures
from harness.report import wording
from harness.report.markup import showable
from harness.result import Probe, Result


def render_csv(result: Result) -> str:
    own = [name for name, field in Probe.model_fields.items() if not field.exclude and name != "measures"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*own, *Measures.model_fields])
    for probe in result.probe_log:
        writer.writerow(map(cell, [*(getattr(probe, name) for name in own), *dict(probe.measures).values()]))
    return text.getvalue()


def cell(item: Any) -> str:
    text = showable(wording.value(item)) if item is not None else ""
    # A spreadsheet would run this as a formula.
    return f"'{text}" if isinstance(item, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text
