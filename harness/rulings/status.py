"""The one way from outcomes to an exit status. 0 is earned: an outcome that no table has, or none at all, is 125."""

from collections.abc import Iterable, Iterator, Sequence

from harness.base.errors import ExitStatus
from harness.records.followups import Ruling
from harness.records.hunt import Coverage, Fate, Find
from harness.records.result import Comparison, Finding, Result
from harness.rulings.coverage import shows_no_failure

Judgement = Comparison | Ruling | ExitStatus

# Two tables, since a fix is what `verify` hopes for, and what a scenario that expects the failure does not.
_OF_A_COMPARISON = {
    Comparison.AS_EXPECTED: ExitStatus.OK,
    Comparison.KNOWN: ExitStatus.OK,
    Comparison.REGRESSED: ExitStatus.FAILED,
    Comparison.FIXED: ExitStatus.FAILED,
    Comparison.BOUNDARY_MOVED: ExitStatus.FAILED,
    Comparison.DIFFERENT_FAILURE: ExitStatus.FAILED,
    Comparison.DRAFTING_STOPPED: ExitStatus.FAILED,
}
_OF_A_RULING = {
    Ruling.FIXED: ExitStatus.OK,
    Ruling.UNHARMED: ExitStatus.OK,
    Ruling.STILL_FAILS: ExitStatus.FAILED,
    Ruling.MOVED: ExitStatus.FAILED,
    Ruling.DIFFERENT_FAILURE: ExitStatus.FAILED,
}
_WORST_FIRST = (
    ExitStatus.INTERRUPTED,
    ExitStatus.INTERNAL_ERROR,
    ExitStatus.FAILED,
    ExitStatus.USAGE,
    ExitStatus.UNTESTABLE,
    ExitStatus.OK,
)


def exit_status(judgements: Iterable[Judgement], *, interrupted: bool = False) -> ExitStatus:
    """Return the status of the worst judgement. What was skipped does not count, unless nothing else does."""
    statuses = [_status_of(each) for each in judgements if each is not Comparison.SKIPPED]
    if interrupted:
        return ExitStatus.INTERRUPTED
    return min(statuses, key=_WORST_FIRST.index, default=ExitStatus.UNTESTABLE)


def _status_of(judgement: Judgement) -> ExitStatus:
    """Return the exit status for one ruling or comparison. One that no table knows gives "untestable"."""
    if isinstance(judgement, ExitStatus):
        return judgement
    status = _OF_A_RULING.get(judgement) if isinstance(judgement, Ruling) else _OF_A_COMPARISON.get(judgement)
    return ExitStatus.UNTESTABLE if status is None else status


def of_findings(findings: Sequence[Finding]) -> Iterator[Judgement]:
    """Yield the judgements of a run's findings, the worst of which sets the exit status.

    A finding that contradicts `expect` fails, even where the run could not show what holds instead.
    """
    for finding in findings:
        yield finding.outcome or Comparison.NOT_TESTED
        if finding.as_expected is False:
            yield ExitStatus.FAILED
        if finding.dropped:  # a limit has cut short its follow-ups
            yield Comparison.NOT_TESTED


def of_git_bisect(result: Result) -> Iterator[Judgement]:
    """Yield the judgements for `git bisect run`: bad on the failure, good if all was exercised, and else skip."""
    for finding in result.findings:
        if finding.failure:
            yield Comparison.REGRESSED
        else:
            yield Comparison.AS_EXPECTED if shows_no_failure(finding) else Comparison.NOT_TESTED


def of_reduction(result: Result) -> Iterator[Judgement]:
    """Yield the judgement of `reduce`, which is to hand over a smaller case of the same bug."""
    is_handed_over = result.shows_reduced_bug and not result.write_error
    yield Comparison.AS_EXPECTED if is_handed_over else Comparison.NOT_TESTED


def of_find(find: Find) -> Comparison:
    """Return the judgement of one of a hunt's failures. One that only a changed server has shown proves nothing."""
    if find.known:
        return Comparison.AS_EXPECTED
    return Comparison.NOT_TESTED if find.is_hint else Comparison.REGRESSED


def of_hunt(finds: Sequence[Find], coverage: Sequence[Coverage], *, gave_up: bool) -> Iterator[Comparison]:
    """Yield what decides a hunt's exit status: any new bug among its `finds`, and whether each server was tested.

    `coverage` has an entry for each server. `gave_up` says that the hunt ended early, other than at its own limit.
    """
    yield from (of_find(find) for find in finds if find.fate != Fate.REPEAT and not find.known)
    for each in coverage:
        is_tested = each.covered and not (each.trouble or each.unserved or gave_up)
        yield Comparison.AS_EXPECTED if is_tested else Comparison.NOT_TESTED


def of_check(warnings: int, unread_configs: int) -> Iterator[Judgement]:
    """Yield the judgements of `check --strict`. A config that could not be read may hold what it would warn of."""
    yield ExitStatus.FAILED if warnings else ExitStatus.OK
    if unread_configs:
        yield Comparison.NOT_TESTED
