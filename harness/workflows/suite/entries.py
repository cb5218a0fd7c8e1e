"""Makes a scenario's entry in a suite: its outcome against `expect`, `known` and the runs before, and its status."""

from collections.abc import Sequence

from harness.base.errors import ExitStatus
from harness.records.hunt import Hunt
from harness.records.past_runs import PastFinding
from harness.records.result import Comparison, Finding, Result
from harness.records.suite import Entry, worst
from harness.records.trends import Trend, trend_of
from harness.workflows.suite.ending import Ending
from harness.workflows.suite.selection import SuiteFile

_MOVES = {Comparison.REGRESSED, Comparison.FIXED, Comparison.BOUNDARY_MOVED, Comparison.DIFFERENT_FAILURE}


def run_entry(file: SuiteFile, ending: Ending, result: Result | None, past: Sequence[PastFinding]) -> Entry:
    """Return the entry of a scenario that ran, or that was to run."""
    outcomes, trends, own = [Comparison.NOT_TESTED], [Trend()], ExitStatus.OK
    if result:
        trends = [trend_of(PastFinding.of(result, finding), past) for finding in result.findings]
        outcomes, own = [finding.outcome or Comparison.NOT_TESTED for finding in result.findings], result.exit_status
        if result.settings.get("known") and own in {ExitStatus.OK, ExitStatus.FAILED}:
            outcomes = list(map(_of_known_bug, result.findings, trends))
            own = ExitStatus.OK if _MOVES.isdisjoint(outcomes) else ExitStatus.FAILED
    # A run that something else interrupted, such as a lost node, is unfinished. The suite was not interrupted.
    if own == ExitStatus.INTERRUPTED or (own == ExitStatus.OK and Comparison.NOT_TESTED in outcomes):
        own = ExitStatus.UNTESTABLE
    return Entry(
        scenario=file.name,
        folder=file.folder if result else None,
        exit_status=worst([ending.status, own]),
        outcomes=outcomes,
        changes=[trend.change for trend in trends],
        trends=trends,
        trouble=ending.trouble,
        note=ending.note,
        hunts=file.hunts,
        result=result,
    )


def _of_known_bug(finding: Finding, trend: Trend) -> Comparison:
    """Return the outcome of a variant whose bug is open: how it has moved since the last run, or else `known`."""
    if finding.as_expected is None and trend.change in _MOVES:
        return trend.change
    if finding.as_expected is None and finding.saw_failure:
        return Comparison.KNOWN if finding.known else Comparison.DIFFERENT_FAILURE
    return finding.outcome or Comparison.NOT_TESTED


def hunt_entry(file: SuiteFile, ending: Ending, hunt: Hunt) -> Entry:
    """Return the entry of a scenario that hunted. It has regressed if it met a failure that is not known."""
    own = ExitStatus.UNTESTABLE if hunt.exit_status == ExitStatus.INTERRUPTED else hunt.exit_status
    # An interrupt hides a new failure from the hunt's own status.
    is_new = any(not find.known for find in (*hunt.bugs, *hunt.strays))
    status, trouble = worst([ending.status, ExitStatus.FAILED if is_new else own]), ending.trouble
    if is_new:
        outcome = Comparison.REGRESSED
    elif hunt.skipped:
        outcome = Comparison.SKIPPED
    elif status:
        outcome, trouble = Comparison.NOT_TESTED, trouble or hunt.stopped_because or ""
    else:
        outcome = Comparison.AS_EXPECTED
    return Entry(
        scenario=file.name,
        folder=file.folder,
        exit_status=status,
        outcomes=[outcome],
        changes=[None],
        trouble=trouble,
        note=ending.note,
        hunts=True,
        hunt=hunt,
    )
