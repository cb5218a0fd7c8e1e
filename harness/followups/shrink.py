"""Shrinks a replay to the fewest requests that still cause its failure."""

from collections.abc import Callable, Sequence

from harness.answers import Effect, Shrunk
from harness.diagnosis.failure import Failure
from harness.followups.bench import Bench
from harness.report import wording
from harness.traffic.captured import read_captured


def shrink(bench: Bench, failure: Failure) -> Shrunk:
    case = bench.case
    workload = bench.point(case.failing, {}).workload
    captured = read_captured(workload.replay or "")
    lines = list(workload.only or captured)
    shots = [*case.history, *[case.failing] * (case.trials if case.by_chance else 1)]

    def fails(some: Sequence[int]) -> bool:
        """A pass is taken from any server, which saves its boot. A failure counts only on a fresh one."""
        label, changes = f"{len(some)} of {wording.count(len(lines), 'request')}", {"workload.only": list(some)}
        attempts = bench.send(label, shots, changes, fresh=case.needs_fresh)
        if bench.judge(attempts, 0).effect == Effect.SAME_FAILURE and not attempts[0].fresh:
            attempts = bench.send(label, shots, changes, fresh=True)
        return bench.judge(attempts, 0).effect == Effect.SAME_FAILURE

    in_flight = {int(each.request.rpartition(" ")[2]) for each in failure.in_flight}
    guesses = ([line for line in lines if line in in_flight], lines[: failure.sent])
    start = next((guess for guess in guesses if 0 < len(guess) < len(lines) and fails(guess)), lines)
    fewest = fewest_that_fail(start, fails)
    return Shrunk(lines=fewest, of=len(lines), requests=[captured[line] for line in fewest])


def fewest_that_fail(items: Sequence[int], fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """A subsequence from which no single item can go.

    It finds the items one by one, from the last, each by bisecting for the shortest start that fails together
    with those found. One that suffices alone takes log n trials, and a count of requests takes about n.
    """
    needed: list[int] = []
    rest = list(items)  # rest + needed fails
    while rest and not (needed and fails(needed)):
        low, high = 0, len(rest)
        if needed and len(rest) > 1 and not fails(rest[:-1] + needed):
            low = high - 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails(rest[:middle] + needed) else (middle, high)
        needed, rest = [rest[high - 1], *needed], rest[: high - 1]
    return needed
