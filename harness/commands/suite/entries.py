"""Makes a scenario's entry in a suite: its outcome against `expect`, `known` and the runs before, and its status."""

from collections.abc import Iterator, Sequence

from harness.base.errors import ExitStatus
from harness.commands.suite.ending import Ending
from harness.commands.suite.selection import SuiteFile
from harness.records.followups import Reason, Why
from harness.records.hunt import Hunt
from harness.records.result import Comparison, Finding, Result
from harness.records.suite import Entry, Trend
from harness.report.reasons import worded
from harness.rulings.status import Judgement, exit_status, of_findings, of_hunt
from harness.runs import nights
from harness.runs.past_runs import PastFinding
from harness.runs.trends import trend_of


def run_entry(
    file: SuiteFile, ending: Ending, result: Result | None, past: Sequence[PastFinding], *, on_cluster: bool = False
) -> Entry:
    """Return a scenario's entry in the suite's summary: each finding, judged against the `past` nights, and a status.

    `result` is None if the scenario did not run. The entry then has one outcome, "not tested".
    """
    ruled: list[Finding] = []  # each with its outcome in the suite
    trends: list[Trend] = []
    if result:
        for finding in result.findings:
            record = PastFinding.of(result, finding)
            outcome, reason = nights.rule_on(record, past, on_cluster=on_cluster)
            ruled.append(finding.model_copy(update={"outcome": outcome}))
            trends.append(trend_of(record, past).model_copy(update={"reason": reason}))
    verdicts = list(of_findings(ruled))
    # A run that something else interrupted, such as a lost node, is unfinished. The suite was not interrupted.
    if result is None or result.exit_status == ExitStatus.INTERRUPTED:
        verdicts.append(Comparison.NOT_TESTED)
    return Entry(
        scenario=file.name,
        folder=file.folder if result else None,
        exit_status=exit_status([*verdicts, *_of_ending(ending)]),
        outcomes=[finding.outcome or Comparison.NOT_TESTED for finding in ruled] or [Comparison.NOT_TESTED],
        changes=[trend.change for trend in trends] or [None],
        trends=trends or [Trend()],
        trouble=ending.trouble,
        note=ending.note,
        hunts=file.hunts,
        result=result,
    )


def hunt_entry(file: SuiteFile, ending: Ending, hunt: Hunt, earlier: Sequence[Hunt]) -> Entry:
    """Return the suite's entry for a scenario that hunted. It has regressed if it met a failure that is not known.

    A hunt that was skipped counts as not tested if one of the `earlier` hunts did run.
    """
    trouble = ending.trouble
    if Comparison.REGRESSED in of_hunt(hunt.finds, (), gave_up=False):  # an interrupted hunt's status would hide it
        outcome = Comparison.REGRESSED
    elif hunt.skipped and not any(old_hunt.requests for old_hunt in earlier):
        outcome = Comparison.SKIPPED
    elif hunt.skipped:
        outcome, trouble = Comparison.NOT_TESTED, worded(Reason(why=Why.RAN_BEFORE, detail=hunt.stopped_because or ""))
    elif hunt.exit_status or ending.status:
        outcome, trouble = Comparison.NOT_TESTED, trouble or hunt.stopped_because or ""
    else:
        outcome = Comparison.AS_EXPECTED
    return Entry(
        scenario=file.name,
        folder=file.folder,
        exit_status=exit_status([outcome, *_of_ending(ending)]),
        outcomes=[outcome],
        changes=[None],
        trouble=trouble,
        note=ending.note,
        hunts=True,
        hunt=hunt,
    )


def verdict_of(entry: Entry) -> Judgement:
    """Return what an entry counts for in its suite's status."""
    is_skipped = set(entry.outcomes) == {Comparison.SKIPPED} and not entry.trouble
    return Comparison.SKIPPED if is_skipped else entry.exit_status


def _of_ending(ending: Ending) -> Iterator[Judgement]:
    """Yield the status of a task that went wrong. That one ended well says nothing of what it found."""
    if ending.status:
        yield ending.status
