"""Shrinks a replay to the fewest requests that still cause its failure."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.base.text import count_of
from harness.probe.failure import Failure
from harness.probe.traffic.captured import read_captured
from harness.records.followups import Effect, Shrunk
from harness.search.shrink import fewest_that_fail
from harness.workflows.retest import Retester

MOST_BOOTS = 20  # a failure at the n-th request, whichever they are, would take n


class _OutOfBootsError(Exception):
    pass


def shrink(retester: Retester, failure: Failure) -> Shrunk:
    """Return the fewest lines of the replay that cause the failure. The requests in flight at it are tried first."""
    workload = retester.point(retester.case.failing, {}).workload
    captured = read_captured(workload.replay or "")
    lines = list(workload.only or captured)
    trials = _Trials(retester, len(lines), lines, retester.case.needs_fresh)
    in_flight = {int(each.request.rpartition(" ")[2]) for each in failure.in_flight}
    try:
        for guess in ([line for line in lines if line in in_flight], lines[: failure.sent]):
            if 0 < len(guess) < len(lines) and trials.fails(guess):
                break
        fewest, smallest = fewest_that_fail(trials.best, trials.fails), True
    except _OutOfBootsError:
        fewest, smallest = trials.best, False
    requests = [captured[line] for line in fewest]
    masked = retester.runner.redactor.data(requests) != requests
    return Shrunk(lines=fewest, of=len(lines), requests=requests, smallest=smallest, masked=masked)


@dataclass
class _Trials:
    """Tries subsets of a replay within a budget of boots, and keeps the smallest that fails."""

    retester: Retester
    of: int
    best: list[int]
    always_fresh: bool
    boots: set[int | None] = field(default_factory=set)

    def fails(self, lines: Sequence[int]) -> bool:
        """Return True if these lines cause the failure on a fresh server. A pass on a used one saves a boot."""
        if len(self.boots) >= MOST_BOOTS:
            raise _OutOfBootsError
        failed, was_fresh = self._try(lines, self.always_fresh)
        if failed and not was_fresh:
            failed = self._try(lines, True)[0]
            self.always_fresh = not failed  # earlier traffic counts, so a used server only misleads
        self.best = list(lines) if failed and len(lines) < len(self.best) else self.best
        return failed

    def _try(self, lines: Sequence[int], fresh: bool) -> tuple[bool, bool]:
        """Send the lines once. Return whether they failed the same way, and whether the server was fresh."""
        retester, case = self.retester, self.retester.case
        shots = [*case.history, *[case.failing] * (case.trials if case.by_chance else 1)]
        label = f"{len(lines)} of {count_of(self.of, 'request')}"
        attempts = retester.send(label, shots, {"only": list(lines)}, fresh=fresh)
        self.boots.add(attempts[0].boot)
        return retester.judge(attempts, 0).effect == Effect.SAME_FAILURE, attempts[0].fresh
