"""Many runs as data frames: how each scenario went over time, and what differs between sets of runs."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import pandas as pd

from harness.base.errors import UsageError
from harness.base.text import show_settings
from harness.public.door import Door
from harness.public.files import with_short_home
from harness.public.views import public_records
from harness.records.measures import Measures
from harness.records.result import Comparison, Finding
from harness.report import wording
from harness.rulings.comparisons import is_an_answer, since
from harness.rulings.coverage import gaps
from harness.rulings.falls import falls
from harness.runs.past_runs import PastFinding, read_records
from harness.runs.trends import follow

_MEASURE_BY_COLUMN = {"acceptance": "acceptance_rate", "tokens_per_second": "tokens_per_second", "ttft": "ttft_seconds"}
_COMPARISON_COLUMNS = [
    *("scenario", "variant", "change"),
    *(f"{name}_{side}" for name in ("build", "hardware", "result") for side in ("before", "after")),
    "measured_at",
    *(f"{name}_{side}" for name in _MEASURE_BY_COLUMN for side in ("before", "after")),
    *("folder_before", "folder_after"),
]


def history(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Return one row for each finding of each run under the folders, oldest first."""
    rows = [row for series in _group_into_series(_read(folders)).values() for row in _history_rows(series)]
    frame = _frame(rows, list(rows[0]))
    frame["date"] = pd.to_datetime(frame["date"], utc=True, format="ISO8601")
    return frame.sort_values(["date", "scenario"], kind="stable", ignore_index=True)


def compare(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Compare each folder's latest findings with those of the folder before. For one folder, its last two runs."""
    pairs: list[tuple[PastFinding | None, PastFinding | None]]
    if len(folders) == 1:
        all_series = _group_into_series(_read(folders)).values()
        pairs = [(_last_answer(series[:-1]), series[-1]) for series in all_series]
    else:
        latest_by_folder = [
            [series[-1] for series in _group_into_series(_read([folder])).values()] for folder in folders
        ]
        pairs = [pair for before, after in pairwise(latest_by_folder) for pair in _pair_up(before, after)]
    return _frame([_comparison_row(before, after) for before, after in pairs], _COMPARISON_COLUMNS)


def with_public_folders(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame for posting, with what is private hidden in its folder columns.

    All its other columns are public already. The folders are not, because a program needs them as they are.
    """
    door = Door({})
    folder_columns = (name for name in frame.columns if name.startswith("folder"))
    return frame.assign(
        **{
            name: frame[name].map(lambda folder: with_short_home(door.text(folder)), na_action="ignore")
            for name in folder_columns
        }
    )


def _read(folders: Sequence[str | os.PathLike[str]]) -> list[PastFinding]:
    """Return the findings under the folders. Warn of damaged runs, and raise UsageError if there is no run."""
    unread: list[str] = []
    findings = read_records(map(Path, folders), unread)
    for complaint in unread:
        warnings.warn(complaint, stacklevel=3)  # points at the caller of `history` or `compare`
    if not findings:
        raise UsageError(f"there is no run under {', '.join(map(str, folders)) or 'no folder'}")
    return findings


def _frame(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    """Return rows as a frame with nullable types, so that a column of integers with blanks stays integer.

    The home folder is written as `~`. A column of measurements is always of floats, even if all are whole or blank.
    """
    rows = [
        {name: with_short_home(cell) if isinstance(cell, str) else cell for name, cell in row.items()} for row in rows
    ]
    frame = pd.DataFrame(rows, columns=columns, dtype=object)
    measure_columns = [name for name in columns if name.startswith(tuple(_MEASURE_BY_COLUMN))]
    return frame.astype(dict.fromkeys(measure_columns, "Float64")).convert_dtypes()


def _group_into_series(records: Sequence[PastFinding]) -> dict[object, list[PastFinding]]:
    """Group findings by scenario, variant, axis and hardware, each group oldest first."""
    by_key: dict[object, list[PastFinding]] = defaultdict(list)
    for record in records:
        if record.finding.boot:
            by_key[record.subject, record.hardware].append(record)
    # A run that never booted may not record its variants or hardware, so it joins every series that it could be in.
    for record in (record for record in records if not record.finding.boot):
        possible_series = [
            candidate
            for candidate in by_key.values()
            if not record.hardware and candidate[0].scenario == record.scenario
        ]
        for series in possible_series or [by_key[record.subject, record.hardware]]:
            # In each series, it takes the variant, the axis and the hardware of the first record there.
            first = series[0] if series else record
            variant_and_axis = {"variant": first.finding.variant, "axis": first.finding.axis}
            series.append(
                replace(record, hardware=first.hardware, finding=record.finding.model_copy(update=variant_and_axis))
            )
    return {key: sorted(series, key=lambda record: record.started) for key, series in by_key.items()}


def _last_answer(series: Sequence[PastFinding]) -> PastFinding | None:
    """Return the latest conclusive finding of a series.

    It goes from the oldest on, since a pass after a failure is conclusive only if it shows that failure to be fixed.
    """
    last: PastFinding | None = None
    for record in series:
        if is_an_answer(record.finding, last.finding if last else None):
            last = record
    return last


def _history_rows(series: Sequence[PastFinding]) -> Iterator[dict[str, Any]]:
    """Yield a row for each run of one series, with its change since the last conclusive run.

    A series has the findings of one scenario, variant, axis and hardware, oldest first. The column `failing` is None
    unless the run saw a failure, or gave an answer and left nothing untested.
    """
    public_series = list(public_records(series))
    # A trend's streak names the builds of other runs by their private names, so those are looked up here.
    public_build_names = {
        private.finding.build.name: public.finding.build.name
        for private, public in zip(series, public_series, strict=True)
    }
    for record, trend in zip(public_series, follow(series), strict=True):
        finding = record.finding
        environment = record.finding.environment
        streak = trend.streak
        is_failing_known = trend.is_answer and (finding.saw_failure or not gaps(finding))

        yield {
            "date": record.started,
            "scenario": record.scenario,
            "variant": show_settings(finding.variant),
            "hardware": record.hardware,
            "build": finding.build.name,
            "image": environment and environment.image,
            "digest": environment and environment.digest,
            "vllm": finding.resolved.get("vllm"),
            "axis": finding.axis,
            "conclusion": str(finding.conclusion),
            "passes_at": finding.passes_at,
            "fails_at": finding.fails_at,
            "failure": finding.failure.signature if finding.failure else None,
            "failing": finding.saw_failure if is_failing_known else None,
            "result": wording.brief(finding),
            "outcome": finding.outcome and str(Comparison.KNOWN if finding.known else finding.outcome),
            "change": trend.change and str(trend.change),
            "last_good": public_build_names[streak.last_good.name] if streak and streak.last_good else None,
            "first_bad": streak and public_build_names[streak.first_bad.name],
            **_lowest_pass(finding),
            "boots": record.boots,
            "wall_seconds": record.seconds,
            "folder": str(record.folder),
        }


def _lowest_pass(finding: Finding) -> dict[str, Any]:
    """Return the column `measured_at`, with the lowest value that passed, and the columns of what was measured there.

    If no value passed, all of them are None.
    """
    for row in finding.tested:
        if row.passes:
            return {"measured_at": row.value} | _figures(row.measures)
    return {"measured_at": None} | _figures(Measures())


def _figures(measures: Measures, suffix: str = "") -> dict[str, Any]:
    """Return the acceptance, the speed and the wait for the first token, by their columns with `suffix` added."""
    return {column + suffix: getattr(measures, name) for column, name in _MEASURE_BY_COLUMN.items()}


def _pair_up(
    before: Sequence[PastFinding], after: Sequence[PastFinding]
) -> Iterator[tuple[PastFinding | None, PastFinding | None]]:
    """Yield pairs of an earlier and a later finding with the same scenario, variant and axis.

    Of several earlier ones, prefer the same hardware, and then the latest. A finding without a match is paired with
    None.
    """
    for new in after:
        candidates = [old for old in before if old.subject == new.subject]
        yield max(candidates, key=lambda old: (old.hardware == new.hardware, old.started), default=None), new
    subjects = {new.subject for new in after}
    yield from ((old, None) for old in before if old.subject not in subjects)


def _comparison_row(before: PastFinding | None, after: PastFinding | None) -> dict[str, Any]:
    """Return the row that compares two findings, of which one may be missing.

    Acceptance and speed are compared only on equal hardware. If one of them fell, and the finding is otherwise
    unchanged, that fall is the row's `change`.
    """
    row: dict[str, Any] = {"change": str(Comparison.NOT_TESTED)}
    if before:
        row |= _side_columns(before, "before")
    if after:
        row |= _side_columns(after, "after")
    if not (before and after):
        return row
    change = since(before.finding, after.finding)
    if before.hardware and before.hardware == after.hardware:
        row |= _last_shared_pass(before, after)
        if change == Comparison.UNCHANGED and (fallen := falls([before.finding], after.finding)):
            change = fallen[0].change
    return row | {"change": str(change)}


def _side_columns(record: PastFinding, side: str) -> dict[str, Any]:
    """Return the public name of a finding, and the columns that describe it as the `side` "before" or "after"."""
    (public,) = public_records([record])
    return {
        "scenario": public.scenario,
        "variant": show_settings(public.finding.variant),
        f"build_{side}": public.finding.build.name,
        f"result_{side}": wording.brief(public.finding),
        f"hardware_{side}": public.hardware,
        f"folder_{side}": str(public.folder),
    }


def _last_shared_pass(before: PastFinding, after: PastFinding) -> dict[str, Any]:
    """Return the columns for the last value that passed in both findings: `measured_at`, and each side's figures."""
    for old, new in reversed(list(product(before.finding.tested, after.finding.tested))):
        if old.value == new.value and old.passes and new.passes:
            (public_after,) = public_records([after])
            public_value = public_after.finding.tested[after.finding.tested.index(new)].value
            return {"measured_at": public_value} | _figures(old.measures, "_before") | _figures(new.measures, "_after")
    return {}
