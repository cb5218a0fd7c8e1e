"""The formats that a result can be rendered in, and the files of a run folder."""

import json
from collections.abc import Callable

from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.files import write_file
from harness.base.text import unknown
from harness.records.followups import Shrunk
from harness.records.result import Result
from harness.report import junit
from harness.report.chart import render_chart
from harness.report.csv import render_csv
from harness.report.html import render_page
from harness.report.markdown import render_markdown
from harness.report.regression.module import render_test
from harness.report.repro.script import render_repro
from harness.rulings.status import exit_status

_FORMATS: dict[str, Callable[[Result], str]] = {
    "md": render_markdown,
    "html": lambda result: render_page(result, render_chart(result)),
    "csv": render_csv,
    "json": lambda result: result.model_dump_json(indent=2) + "\n",
    "junit": lambda result: junit.render_junit([junit.lines_of(result)]),
    "sh": render_repro,
    "pytest": render_test,
}
FILES = ("scenario.yaml", "report.md", "result.json", "logs", "probes.csv", "report.html", "chart.png", "repro.sh")
_ALWAYS = {"result.json": "json", "report.md": "md", "probes.csv": "csv"}


def render(result: Result, format: str = "md") -> str:
    """Return a result as `md`, `html`, `csv`, `json`, `junit`, `sh` or `pytest`.

    `sh` is the script that repeats its failure, and `pytest` a regression test for vLLM's repository.
    """
    if format not in _FORMATS:
        raise UsageError(unknown("format", format, _FORMATS))
    return _FORMATS[format](result)


def save(result: Result) -> Result:
    """Write the result's files and return the result. A failed write adds a note, and the status is then not 0."""
    try:
        for name, format in _ALWAYS.items():
            write_file(result.folder / name, render(result, format))
        for number, finding in enumerate(result.findings, 1):
            which = "" if len(result.findings) == 1 else f"-{number}"
            if finding.minimized:
                write_file(result.folder / f"minimal{which}.yaml", finding.minimized.scenario)
            if finding.shrunk:
                write_file(result.folder / f"shrunk{which}.jsonl", _as_batch(finding.shrunk))
        if any(result.cases):
            write_file(result.folder / "repro.sh", render_repro(result), executable=True)
        write_file(result.folder / "chart.png", chart := render_chart(result))
        write_file(result.folder / "report.html", render_page(result, chart))
    except UntestableError as error:
        status = exit_status([result.exit_status, ExitStatus.UNTESTABLE])
        notes = [*result.notes, str(error)]
        return result.model_copy(update={"notes": notes, "write_error": str(error), "exit_status": status})
    return result


def _as_batch(shrunk: Shrunk) -> str:
    """Return the requests of a shrunk replay in OpenAI's batch format."""
    records = (
        {"custom_id": f"line-{line}", "method": "POST", "url": request["route"], "body": request["body"]}
        for line, request in zip(shrunk.lines, shrunk.requests, strict=True)
    )
    return "".join(json.dumps(record) + "\n" for record in records)
