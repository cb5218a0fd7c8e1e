"""Follows one search over many runs: what changed in each, and since when it has failed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness.records.result import Comparison, Finding
from harness.records.suite import Fall, Streak, Trend
from harness.rulings.comparisons import has_same_failure, is_an_answer, since
from harness.rulings.falls import RECENT, falls
from harness.runs.past_runs import PastFinding
from harness.scenario.differences import differences

_LOW_RUNS = 7  # after so many, a low figure is the usual one


def follow(series: Sequence[PastFinding]) -> Iterator[Trend]:
    """Yield the trend at each finding of one search over many runs, which come oldest first.

    Each is compared with the last run that gave an answer, and its speed and acceptance with the usual figures on its
    hardware. A streak is the runs in a row with one failure. A figure that fell is reported as the change only if
    nothing else changed.
    """
    last_answered: PastFinding | None = None
    last_good: PastFinding | None = None
    streak: Streak | None = None
    levels: dict[str, _Level] = defaultdict(_Level)  # by hardware
    had_answer = False
    for record in series:
        now = record.finding
        before = last_answered.finding if last_answered and not last_answered.is_left_behind_by(record) else None
        change = since(before, now) if before else None
        is_answer = is_an_answer(now, before)
        fallen, still_low = levels[record.hardware].add(now) if is_answer and record.hardware else ([], [])
        if is_answer and now.saw_failure:
            streak, last_answered = _extend_streak(streak, record, last_answered, last_good), record
        elif is_answer:
            streak, last_answered, last_good = None, record, record
        yield Trend(
            change=fallen[0].change if fallen and change == Comparison.UNCHANGED else change,
            is_answer=is_answer,
            lost_answer=had_answer and not is_answer and change != Comparison.SKIPPED,
            falls=fallen,
            still_low=still_low,
            streak=streak,
            before=before,
        )
        had_answer = is_answer


class _Level:
    """The usual figures of one search on one kind of hardware. A run in which they are low does not change them."""

    def __init__(self) -> None:
        self._usual: list[Finding] = []
        self._low: list[Finding] = []  # the runs since

    def add(self, now: Finding) -> tuple[list[Fall], list[Fall]]:
        """Add a run. Return the figures, such as speed, that have fallen in it, and those that were low and still are.

        `_usual` holds the recent runs with normal figures, and `_low` the runs since. A figure that falls further
        counts as fallen again. After enough low runs in a row, those become the usual ones.
        """
        low = falls(self._usual, now)
        # The figures that were low in the previous run, without those that have now fallen below the low runs too.
        already_low = {fall.figure for last in self._low[-1:] for fall in falls(self._usual, last)}
        already_low -= {fall.figure for fall in falls(self._low, now)}
        self._low.append(now)
        if not low:
            self._usual, self._low = [*self._usual[-RECENT:], now], []
        elif len(self._low) >= _LOW_RUNS:
            self._usual, self._low = self._low, []
        fallen = [fall for fall in low if fall.figure not in already_low]
        still_low = [fall for fall in low if fall.figure in already_low]
        return fallen, still_low


def trend_of(record: PastFinding, past: Sequence[PastFinding]) -> Trend:
    """Return the trend at a new finding, with what was edited in the scenario since the run that it is compared with.

    Earlier runs on other hardware count only if none on its own gave an answer.
    """
    earlier = runs_before(record, past)
    same_hardware = [each for each in earlier if each.hardware == record.hardware and is_an_answer(each.finding, None)]
    *_, trend = follow([*(same_hardware or earlier), record])
    compared_with = next((each for each in earlier if each.finding is trend.before), None)
    if compared_with is None:
        return trend
    scenarios = (compared_with.settings, record.settings) if compared_with.settings and record.settings else None
    return trend.model_copy(update={"edits": _edits(compared_with, record), "scenarios": scenarios})


def runs_before(record: PastFinding, past: Sequence[PastFinding]) -> list[PastFinding]:
    """Return the earlier findings of the same search, oldest first."""
    return [each for each in past if each.subject == record.subject and each.started <= record.started]


def _edits(before: PastFinding, now: PastFinding) -> list[str]:
    """Describe what differs between the scenarios of two runs.

    If both name the same build of vLLM, also say if the digests of its installed files differ.
    """
    edits = list(differences(before.settings, now.settings)) if before.settings and now.settings else []
    old, new = (each.finding.environment for each in (before, now))
    is_one_build = before.finding.build == now.finding.build
    if is_one_build and old and new and old.installed and new.installed and old.installed != new.installed:
        edits.append("vLLM's installed files, or the packages beside it")
    return edits


def _extend_streak(
    streak: Streak | None, record: PastFinding, last: PastFinding | None, good: PastFinding | None
) -> Streak:
    """Return the streak, the runs in a row with one failure, that the failing run `record` begins or adds to.

    `last` is the last run that gave an answer, and `good` the last without a failure. `suspects` are the two builds
    between which the value that fails now stopped passing. They are renewed if the boundary moves to a value that
    passed in the last run.
    """
    now = record.finding
    if not (streak and last and has_same_failure(last.finding, now)):
        return Streak(
            since=record.started,
            first_bad=now.build,
            last_good=good and good.finding.build,
            suspects=(good.finding.build, now.build) if good and _passed_there(good, record) else None,
            folders=(record.folder,),
        )
    if since(last.finding, now) == Comparison.BOUNDARY_MOVED and _passed_there(last, record):
        # `folders` starts again too, so that it lists only the runs since the new suspects.
        streak = streak.model_copy(update={"suspects": (last.finding.build, now.build), "folders": ()})
    return streak.model_copy(update={"runs": streak.runs + 1, "folders": (*streak.folders, record.folder)})


def _passed_there(earlier: PastFinding, record: PastFinding) -> bool:
    """Return True if an earlier run on the same hardware passed the value at which `record` fails.

    For a whole number, a pass below it and a pass above it are enough.
    """
    value = record.finding.fails_at
    passed = [row.value for row in earlier.finding.tested if row.passes and not row.failures]
    is_around = type(value) is int and passed and min(passed) <= value <= max(passed)
    return earlier.hardware == record.hardware and bool(is_around or value in passed)
