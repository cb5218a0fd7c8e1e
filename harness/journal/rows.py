"""Sums up the probes of a search, in one row for each value that was probed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from harness.journal.state import EndedProbe
from harness.probe.measuring import measures, total
from harness.records.events import Planned
from harness.records.measures import Counts
from harness.records.outcome import Outcome, Status
from harness.records.result import Death, ValueRow
from harness.search.evidence.tally import Evidence

_DRAFTING = ("generated", "first_tokens", "drafts", "drafted", "accepted")


def value_rows(
    plan: Planned, probes: Sequence[EndedProbe], evidence: Evidence, signature: str | None, deaths: Sequence[Death]
) -> list[ValueRow]:
    """Return a row for each value that was probed. `signature` is that of the finding's own failure."""
    tally = _Tally(plan, probes)
    tally.add_passes(evidence)
    tally.add_failures(evidence, signature)
    tally.add_deaths(deaths)
    tally.add_refusals()
    return [tally.row(position, evidence) for position in tally.positions]


def drafting_counts(counts: Counts) -> Counts:
    """Return those of a server's counts that show how it drafts."""
    return {name: counts[name] for name in _DRAFTING if name in counts}


class _Tally:
    """What happened at each position of the axis."""

    def __init__(self, plan: Planned, probes: Sequence[EndedProbe]) -> None:
        """Start with empty counts, each by position on the axis."""
        self._plan, self._probes = plan, probes
        self._passed: dict[int, list[Outcome]] = defaultdict(list)
        self._failed: dict[int, list[Outcome]] = defaultdict(list)  # in any way
        self._own_failures: Counter[int] = Counter()  # those that the finding is about
        self._restarts: Counter[int] = Counter()  # how often the server died or hung
        self._unserved: Counter[int] = Counter()  # probes that were rejected, empty or cut short
        self._notes: dict[int, str] = {}  # why a position could not be tested

    @property
    def positions(self) -> list[int]:
        return sorted({*self._passed, *self._failed, *self._notes, *self._restarts})

    def add_passes(self, evidence: Evidence) -> None:
        """Count the passes. Where only first requests count, a value that was never one has its other passes."""
        answered = evidence.values.answered
        never_first = (index for index in evidence.all_passed if evidence.probes[index].value not in answered)
        for index in (*evidence.passed, *never_first):
            passed = self._probes[index]
            self._passed[passed.probe.position].append(passed.outcome)

    def add_failures(self, evidence: Evidence, signature: str | None) -> None:
        """Count each failure at the position that is blamed for it, which is not always the one that showed it.

        `signature` is that of the finding's own failure, which is also counted apart.
        """
        for failure in evidence.all_failures:
            outcome = self._probes[failure.index].outcome
            self._failed[failure.value].append(outcome)
            if failure.signature == signature:
                self._own_failures[failure.value] += 1
            if outcome.ended_server:
                self._restarts[failure.value] += 1

    def add_deaths(self, deaths: Sequence[Death]) -> None:
        for death in deaths:
            if (position := self._plan.position(death.value)) is not None:
                self._restarts[position] += 1

    def add_refusals(self) -> None:
        """Count the probes that the server did not serve, and note for each position why it could not be tested.

        The rejection of one request of a replay is noted first, so that the reason of a whole probe replaces it.
        """
        for ended in self._probes:
            if ended.outcome.rejected:
                self._notes[ended.probe.position] = f"the server rejected {ended.outcome.rejected[-1]}"
        for ended in self._probes:
            position, outcome = ended.probe.position, ended.outcome
            if ended.probe.span:  # a sweep covers many values, and says nothing of its first
                continue
            if outcome.detail:
                self._notes[position] = outcome.detail
            # On an axis of max_tokens, a reply that the model ended is sent again. It says nothing against the server.
            if outcome.status == Status.REJECTED and not outcome.stopped_early:
                self._unserved[position] += 1

    def row(self, position: int, evidence: Evidence) -> ValueRow:
        """Return the summary of all the probes at one position of the axis.

        `failures` are those that the finding is about. The note on why it could not be tested is kept only if it never
        passed or failed.
        """
        problem, passes = self._plan.problem, evidence.passes[position]
        passed, failed = self._passed[position], self._failed[position]
        counts = total(outcome.counted for outcome in passed)
        failing_boots = {self._probes[each.index].boot for each in evidence.failures if each.value == position}
        return ValueRow(
            value=self._plan.value(position),
            rung=position in problem.rungs and not problem.scan,
            passes=passes or len(passed),
            failures=self._own_failures[position],
            other_failures=len(failed) - self._own_failures[position],
            restarts=self._restarts[position],
            seconds=_median_seconds(passed),
            note="" if passed or failed else self._notes.get(position, ""),
            # A server that lives through its failures has counters too.
            measures=measures(counts if passed else total(outcome.counted for outcome in failed)),
            drafts=int(counts.get("drafts", 0)),
            drafting=drafting_counts(counts),
            unserved=self._unserved[position],
            ended_early=sum(outcome.stopped_early for outcome in passed),
            passing_boots=evidence.boots_passed(position),
            failing_boots=len(failing_boots),
            rejected=max((len(outcome.rejected) for outcome in passed), default=0),
        )


def _median_seconds(outcomes: Sequence[Outcome]) -> float | None:
    return round(median(outcome.seconds for outcome in outcomes), 3) if outcomes else None
