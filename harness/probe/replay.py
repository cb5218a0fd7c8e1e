"""Carries a replay on past the errors that are not the one looked for, so that they hide no failure further down."""

from collections.abc import Callable, Set

from harness.records.failure import Failure
from harness.records.outcome import Outcome, Status
from harness.records.requests import RequestId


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
