"""Follows one search over many runs: what changed in each, and since when it has failed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from harness.records.comparisons import has_same_failure, is_an_answer, since
from harness.records.falls import RECENT, Fall, falls
from harness.records.past_runs import PastFinding
from harness.records.result import Comparison, Finding
from harness.runtime.builds.build import Build


class Streak(BaseModel, frozen=True):
    """The runs in a row that have had one failure."""

    since: str  # when the first of them started
    runs: int = 1
    first_bad: Build
    last_good: Build | None = None
    suspects: tuple[Build, Build] | None = None  # between these, the value that fails now stopped passing
    folders: tuple[Path, ...] = Field(default=(), exclude=True)  # of the runs since then


class Trend(BaseModel, frozen=True):
    """One finding, in the light of those before it."""

    change: Comparison | None = None  # since the last run that gave an answer, if there was one
    is_answer: bool = False
    falls: list[Fall] = []
    streak: Streak | None = None  # also for a run without an answer, in the midst of one
    before: Finding | None = Field(default=None, exclude=True, repr=False)


def follow(series: Sequence[PastFinding]) -> Iterator[Trend]:
    """Yield the trend at each finding of one search. They come oldest first."""
    answers: list[PastFinding] = []
    last_good: Build | None = None
    streak: Streak | None = None
    for record in series:
        now, before = record.finding, answers[-1].finding if answers else None
        change, fallen = before and since(before, now), []
        if is_answer := is_an_answer(now, before):
            alike = [each.finding for each in answers[-RECENT:] if record.hardware and each.hardware == record.hardware]
            fallen = falls(alike, now)
            streak = _continued(streak, record, before, last_good) if now.saw_failure else None
            last_good = last_good if now.saw_failure else now.build
            answers.append(record)
        change = fallen[0].change if fallen and change == Comparison.UNCHANGED else change
        yield Trend(change=change, is_answer=is_answer, falls=fallen, streak=streak, before=before)


def trend_of(record: PastFinding, past: Sequence[PastFinding]) -> Trend:
    """Return the trend at a new finding. Runs on other hardware count only if none on its own gave an answer."""
    own = [each for each in past if each.subject == record.subject and each.started <= record.started]
    alike = [each for each in own if each.hardware == record.hardware and is_an_answer(each.finding, None)]
    *_, trend = follow([*(alike or own), record])
    return trend


def _continued(streak: Streak | None, record: PastFinding, before: Finding | None, last_good: Build | None) -> Streak:
    """Return the streak that a failing run begins or adds to."""
    now, build = record.finding, record.finding.build
    if not (streak and before and has_same_failure(before, now)):
        suspects = last_good and (last_good, build)
        return Streak(
            since=record.started, first_bad=build, last_good=last_good, suspects=suspects, folders=(record.folder,)
        )
    if since(before, now) == Comparison.BOUNDARY_MOVED and _used_to_pass(before, now):
        streak = streak.model_copy(update={"suspects": (before.build, build), "folders": ()})
    return streak.model_copy(update={"runs": streak.runs + 1, "folders": (*streak.folders, record.folder)})


def _used_to_pass(before: Finding, now: Finding) -> bool:
    """Return True if the value at which a failure now starts was on the passing side of the last run's edge."""
    if type(before.passes_at) is not int or type(now.fails_at) is not int:
        return any(row.value == now.fails_at and row.passes and not row.failures for row in before.tested)
    return now.fails_at >= before.passes_at if before.small_values_fail else now.fails_at <= before.passes_at
