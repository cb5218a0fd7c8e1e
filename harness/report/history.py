"""Many runs as data frames: how each scenario went over time, and what differs between sets of runs."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from harness.base.errors import UsageError
from harness.base.text import show_settings
from harness.probe.measures import Measures
from harness.records.comparisons import is_an_answer, refused_rungs, since
from harness.records.past_runs import PastFinding, read_records
from harness.records.result import Comparison
from harness.report import wording

_COMPARED = {"acceptance": "acceptance_rate", "tokens_per_second": "tokens_per_second", "ttft": "ttft_seconds"}
_COMPARISON = [
    *("scenario", "variant", "change"),
    *(f"{name}_{side}" for name in ("build", "hardware", "result") for side in ("before", "after")),
    "measured_at",
    *(f"{name}_{side}" for name in _COMPARED for side in ("before", "after")),
    *("folder_before", "folder_after"),
]


def history(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """One row for each finding of each run under the folders, oldest first."""
    rows = [row for series in _series(_read(folders)).values() for row in _over_time(series)]
    frame = _frame(rows, list(rows[0]))
    frame["date"] = pd.to_datetime(frame["date"], utc=True, format="ISO8601")
    return frame.sort_values(["date", "scenario"], kind="stable", ignore_index=True)


def compare(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Each folder's latest findings against those of the folder before. Of one folder: its last two runs of each."""
    pairs: list[tuple[PastFinding | None, PastFinding | None]]
    if len(folders) == 1:
        series = _series(_read(folders)).values()
        pairs = [(_last_answer(each[:-1]), each[-1]) for each in series]
    else:
        sides = [[each[-1] for each in _series(_read([folder])).values()] for folder in folders]
        pairs = [pair for before, after in pairwise(sides) for pair in _paired(before, after)]
    return _frame([_difference(before, after) for before, after in pairs], _COMPARISON)


def _read(folders: Sequence[str | os.PathLike[str]]) -> list[PastFinding]:
    unread: list[str] = []
    found = read_records(map(Path, folders), unread)
    for complaint in unread:
        warnings.warn(complaint, stacklevel=3)
    if not found:
        raise UsageError(f"there is no run under {', '.join(map(str, folders)) or 'no folder'}")
    return found


def _frame(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """Whole numbers stay whole beside blanks."""
    frame = pd.DataFrame(rows, columns=columns, dtype=object)
    figures = [name for name in columns if name.startswith(tuple(_COMPARED))]
    return frame.astype(dict.fromkeys(figures, "Float64")).convert_dtypes()


def _series(records: Sequence[PastFinding]) -> dict[object, list[PastFinding]]:
    found: dict[object, list[PastFinding]] = defaultdict(list)
    for record in records:
        if record.finding.boot:
            found[record.subject, record.hardware].append(record)
    # One that never got as far as a boot may know neither its variants nor its hardware.
    for record in (record for record in records if not record.finding.boot):
        own = [series for series in found.values() if _belongs(record, series[0])]
        for series in own or [found[record.subject, record.hardware]]:
            like = series[0] if series else record
            same = {"variant": like.finding.variant, "axis": like.finding.axis}
            series.append(replace(record, hardware=like.hardware, finding=record.finding.model_copy(update=same)))
    return {key: sorted(series, key=lambda record: record.started) for key, series in found.items()}


def _belongs(record: PastFinding, other: PastFinding) -> bool:
    if not record.hardware:
        return record.scenario == other.scenario
    return (record.subject, record.hardware) == (other.subject, other.hardware)


def _last_answer(series: Sequence[PastFinding]) -> PastFinding | None:
    last: PastFinding | None = None
    for record in series:
        last = record if is_an_answer(record.finding, last.finding if last else None) else last
    return last


def _over_time(series: Sequence[PastFinding]) -> Iterator[dict[str, Any]]:
    previous: PastFinding | None = None
    last_good: PastFinding | None = None
    first_bad: PastFinding | None = None
    for record in series:
        finding, facts = record.finding, record.finding.environment
        change = since(previous.finding, finding) if previous else None
        if answered := is_an_answer(finding, previous.finding if previous else None):
            if not finding.saw_failure:
                last_good, first_bad = record, None
            else:
                first_bad = first_bad or record
            previous = record
        lowest = next((row for row in finding.tested if row.passes), None)
        yield {
            "date": record.started,
            "scenario": record.scenario,
            "variant": show_settings(finding.variant),
            "hardware": record.hardware,
            "build": record.build,
            "image": facts and facts.image,
            "digest": facts and facts.digest,
            "vllm": finding.resolved.get("vllm"),
            "axis": finding.axis,
            "conclusion": str(finding.conclusion),
            "passes_at": finding.passes_at,
            "fails_at": finding.fails_at,
            "failure": finding.failure.signature if finding.failure else None,
            "failing": finding.saw_failure
            if answered and (finding.saw_failure or not refused_rungs(finding))
            else None,
            "result": wording.brief(finding),
            "outcome": finding.outcome and str(finding.outcome),
            "change": change and str(change),
            "last_good": last_good.build if last_good and first_bad else None,
            "first_bad": first_bad and first_bad.build,
            "measured_at": lowest and lowest.value,
            **{name: getattr(lowest.measures if lowest else Measures(), key) for name, key in _COMPARED.items()},
            "boots": record.boots,
            "wall_seconds": record.seconds,
            "folder": str(record.folder),
        }


def _paired(
    before: Sequence[PastFinding], after: Sequence[PastFinding]
) -> Iterator[tuple[PastFinding | None, PastFinding | None]]:
    """With the same hardware where both sides have it."""
    for new in after:
        same = [old for old in before if old.subject == new.subject]
        yield max(same, key=lambda old: (old.hardware == new.hardware, old.started), default=None), new
    subjects = {new.subject for new in after}
    yield from ((old, None) for old in before if old.subject not in subjects)


def _difference(before: PastFinding | None, after: PastFinding | None) -> dict[str, Any]:
    either = after or before
    assert either is not None
    row: dict[str, Any] = {"scenario": either.scenario, "variant": show_settings(either.finding.variant)}
    row["change"] = str(since(before.finding, after.finding) if before and after else Comparison.NOT_TESTED)
    for side, record in (("before", before), ("after", after)):
        if record:
            said = {"build": record.build, "hardware": record.hardware, "result": wording.brief(record.finding)}
            row |= {f"{name}_{side}": text for name, text in (said | {"folder": str(record.folder)}).items()}
    if before and after and before.hardware and before.hardware == after.hardware:
        shared = [(a, b) for a in before.finding.tested for b in after.finding.tested if a.value == b.value]
        if pair := next(((a, b) for a, b in reversed(shared) if a.passes and b.passes), None):
            row["measured_at"] = pair[0].value
            for side, tested in zip(("before", "after"), pair, strict=True):
                row |= {f"{name}_{side}": getattr(tested.measures, key) for name, key in _COMPARED.items()}
    return row
