"""The passes over a replay: the fewest of its requests, and those written out so that they need no file."""

from collections.abc import Collection, Sequence
from itertools import islice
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
from harness.traffic.captured_file import read_captured

MOST_BOOTS = 20  # a failure at the n-th request, whichever they are, would take n
_MOST_WRITTEN_OUT = 8


def shrink(runner: Runner, retester: Retester) -> Shrunk:
    """Find the fewest lines of a replayed file of requests that still cause the run's failure, and return them.

    The value of the axis that passed is not tested again. If the boots run out, the fewest so far are returned.
    """
    start = Candidate(retester.point(retester.case.failing, {}))
    reducer = Reducer(Tester(runner, retester, start))
    finished = runner.budget.finishes_within(Share(MOST_BOOTS), lambda: fewest_lines(reducer))
    kept = _replayed_lines(reducer.best)
    captured = read_captured(start.point.workload.replay or "")
    requests = [captured[line] for line in kept]
    masked = runner.redactor.data(requests) != requests
    return Shrunk(lines=list(kept), of=len(_replayed_lines(start)), requests=requests, smallest=finished, masked=masked)


def fewest_lines(reducer: Reducer) -> None:
    """Make the reducer's best case replay as few lines of its file as still cause the failure.

    Two guesses come first: the requests that were in flight at the failure, and all those that had been sent by then.
    """
    start, failure = reducer.best, reducer.failure
    lines = _replayed_lines(start)

    def fails(kept_lines: Sequence[int]) -> bool:
        label = f"{len(kept_lines)} of {count_of(len(lines), 'request')}"
        return reducer.keep_if_it_fails(label, start.changed({("workload", "only"): list(kept_lines)}))

    in_flight = {request.which.line for request in failure.in_flight}
    for guess in ([line for line in lines if line in in_flight], list(islice(lines, failure.sent))):
        if 0 < len(guess) < len(lines) and fails(guess):
            break
    # Its answer is not needed, since `fails` makes each set of lines that fails the best case.
    fewest_that_fail(list(_replayed_lines(reducer.best)), fails)


def write_out(reducer: Reducer, shrunk: Shrunk | None) -> None:
    """Try the best case with its few replayed requests written into the scenario, so that their options can be dropped.

    A scenario is for posting, so it gets the copies with generated text from `shrunk`, never the captured text. Nothing
    is done if those copies did not fail alike, or if there are too many requests.
    """
    best = reducer.best
    if not (shrunk and shrunk.generated and shrunk.generated.fails_alike):
        return
    generated = dict(zip(shrunk.lines, shrunk.generated.requests, strict=True))
    requests = [generated[line] for line in _replayed_lines(best)]
    if not 0 < len(requests) <= _MOST_WRITTEN_OUT:
        return
    if blocks := _as_blocks(requests, at_once=best.point.workload.concurrency > 1):
        reducer.keep_if_it_fails("generated requests written out", best.changed(blocks))


def _as_blocks(requests: Sequence[Any], *, at_once: bool) -> dict[Place, Any] | None:
    """Return the `request` and `workload` blocks that send these captured requests, together or one after another.

    Return None if a request has a route or a field that a scenario cannot express.
    """
    parts = []
    for request in requests:
        api = api_of(request["route"])
        part = from_body(line=0, api=api, body=request["body"]) if api else None
        if part is None or part.left_out:
            return None
        parts.append(part)
    if len(parts) == 1:
        return {("request",): parts[0].request, ("workload",): parts[0].workload}
    workload_key = "mix" if at_once else "steps"
    return {("request",): {}, ("workload",): {workload_key: [part.request | part.workload for part in parts]}}


def _replayed_lines(candidate: Candidate) -> Collection[int]:
    """Return the lines that a case replays, in order and each once. No request is read for this."""
    workload = candidate.point.workload
    if workload.only or not workload.replay:
        return dict.fromkeys(workload.only)
    return read_captured(workload.replay)
