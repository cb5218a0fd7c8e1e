"""Notes how far a replay got, and carries it on past errors that are not looked for, which could hide a failure."""

from collections.abc import Callable, Sequence, Set

from harness.records.failure import Failure
from harness.records.outcome import Outcome, Status
from harness.records.requests import RequestId
from harness.traffic.captured_file import CapturedFile


class Unsent:
    """The lines of a probe's replays that have not been sent. It keeps those that have, which are often far fewer."""

    def __init__(self) -> None:
        self._replays: list[tuple[CapturedFile, Sequence[int], set[int]]] = []

    def begin(self, file: CapturedFile, only: Sequence[int], skipped: Set[int]) -> set[int]:
        """Note a replay of a whole file, or of `only` some lines, apart from those that are `skipped`.

        Return the set to which the caller adds each line as it sends it.
        """
        dealt_with = set(skipped)
        self._replays.append((file, only, dealt_with))
        return dealt_with

    def ranges(self) -> tuple[tuple[int, int], ...]:
        """Return the first and the last line of each run of requests that some replay has not sent."""
        found: list[tuple[int, int]] = []
        for file, only, dealt_with in self._replays:
            if only:
                found += [(line, line) for line in only if line not in dealt_with]
            else:
                found += file.ranges_without(dealt_with.copy())  # the sender's thread may still add to it
        joined: list[tuple[int, int]] = []
        for first, last in sorted(found):
            if joined and first <= joined[-1][1] + 1:
                joined[-1] = (joined[-1][0], max(joined[-1][1], last))
            else:
                joined.append((first, last))
        return tuple(joined)


def past_other_errors(send: Callable[[Set[RequestId]], Outcome]) -> Outcome:
    """Send a probe. If a replayed request ends it with an error that is not looked for, go on with the rest.

    That is repeated for as long as the server survives such errors, and the rounds are returned as one outcome. `send`
    takes the requests to leave out, and returns an outcome that has been triaged.
    """
    rounds, skipped = [send(frozenset())], set[RequestId]()
    while (request := _line_to_pass_over(rounds[-1])) and request not in skipped:
        skipped |= {request, *rounds[-1].replayed}
        rounds.append(send(frozenset(skipped)))
    return _merge_rounds(rounds, len(skipped)) if skipped else rounds[0]


def _merge_rounds(rounds: list[Outcome], dealt_with: int) -> Outcome:
    """Return one outcome for a replay that was sent in rounds, each going on after an error in the one before.

    It is that of the last round, with the earlier errors as `passed_over`, and with the rejections and seconds of all.
    `dealt_with` is how many requests came before the last round.
    """
    *earlier, last = rounds
    if last.status == Status.PASS and not any(each.generated_tokens or each.replayed for each in rounds):
        return rounds[0].model_copy(update={"unsent": ()})  # nothing was served, so this is no pass
    failures: list[Failure] = [each.failure for each in earlier if each.failure]
    sent = dealt_with + (last.failure.sent if last.failure else 0)
    return last.model_copy(
        update={
            "passed_over": tuple(failures),
            "failure": last.failure and last.failure.model_copy(update={"sent": sent}),
            "rejected": tuple(sorted({request for each in rounds for request in each.rejected}, key=str)),
            "seconds": round(sum(each.seconds for each in rounds), 4),
        }
    )


def _line_to_pass_over(outcome: Outcome) -> RequestId | None:
    """Return the replayed request that got an error which is not looked for, if the server has survived it."""
    failure = outcome.failure
    if failure is None or outcome.wanted or failure.fatal or not failure.in_flight:
        return None
    failed = failure.in_flight[0].which
    return None if failed.line is None else failed
