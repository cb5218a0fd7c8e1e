"""The passes over a replay: the fewest of its requests, and those written out so that they need no file."""

from collections.abc import Sequence
from typing import Any

from harness.base.text import count_of
from harness.commands.reduce.candidate import Candidate, Place
from harness.commands.reduce.reducer import Reducer
from harness.commands.reduce.tester import Tester
from harness.commands.shared.retest import Retester
from harness.importer.requests.found import api_of, from_body
from harness.records.followups import Shrunk
from harness.runner.budget import Share
from harness.runner.runner import Runner
from harness.search.shrink import fewest_that_fail
from harness.traffic.input_files import read_captured

MOST_BOOTS = 20  # a failure at the n-th request, whichever they are, would take n
_MOST_WRITTEN_OUT = 8


def shrink(runner: Runner, retester: Retester) -> Shrunk:
    """Return the fewest lines of a run's replay that cause its failure. Its passing side keeps them all."""
    start = Candidate(retester.point(retester.case.failing, {}))
    reducer = Reducer(Tester(runner, retester, start))
    smallest = runner.budget.finishes_within(Share(MOST_BOOTS), lambda: fewest_lines(reducer))
    kept = _lines(reducer.best)
    requests = list(kept.values())
    masked = runner.redactor.data(requests) != requests
    return Shrunk(lines=list(kept), of=len(_lines(start)), requests=requests, smallest=smallest, masked=masked)


def fewest_lines(reducer: Reducer) -> None:
    """Keep the fewest lines of the replay. The requests that were in flight at the failure are tried first."""
    start, failure = reducer.best, reducer.failure
    lines = list(_lines(start))

    def fails(some: Sequence[int]) -> bool:
        label = f"{len(some)} of {count_of(len(lines), 'request')}"
        return reducer.stands(label, start.changed({("workload", "only"): list(some)}))

    in_flight = {each.which.line for each in failure.in_flight}
    for guess in ([line for line in lines if line in in_flight], lines[: failure.sent]):
        if 0 < len(guess) < len(lines) and fails(guess):
            break
    fewest_that_fail(list(_lines(reducer.best)), fails)


def write_out(reducer: Reducer, shrunk: Shrunk | None) -> None:
    """Turn a few replayed requests into the scenario's own, whose options can then be dropped.

    A scenario is for posting, so it gets their lookalikes. A failure that needs the real text stays a replay.
    """
    best = reducer.best
    if not (shrunk and shrunk.generated and shrunk.generated.fails_alike):
        return
    generated = dict(zip(shrunk.lines, shrunk.generated.requests, strict=True))
    requests = [generated[line] for line in _lines(best)]
    if not 0 < len(requests) <= _MOST_WRITTEN_OUT:
        return
    if blocks := _as_blocks(requests, at_once=best.point.workload.concurrency > 1):
        reducer.stands("generated requests written out", best.changed(blocks))


def _as_blocks(requests: Sequence[Any], *, at_once: bool) -> dict[Place, Any] | None:
    """Return the `request` and `workload` that send these captured requests, or None if they cannot say it all."""
    parts = []
    for request in requests:
        api = api_of(request["route"])
        part = from_body(0, api, request["body"]) if api else None
        if part is None or part.left_out:
            return None
        parts.append(part)
    if len(parts) == 1:
        return {("request",): parts[0].request, ("workload",): parts[0].workload}
    how = "mix" if at_once else "steps"
    return {("request",): {}, ("workload",): {how: [part.request | part.workload for part in parts]}}


def _lines(candidate: Candidate) -> dict[int, Any]:
    """Return the requests that a case replays, by their lines."""
    workload = candidate.point.workload
    captured = read_captured(workload.replay) if workload.replay else {}
    return {line: captured[line] for line in workload.only or captured}
