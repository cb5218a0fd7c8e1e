"""The passes over a replay: the fewest of its requests, and those written out so that they need no file."""

from collections.abc import Sequence
from typing import Any

from harness.base.text import count_of
from harness.commands.reduce.candidate import Candidate
from harness.commands.reduce.reducer import Reducer
from harness.commands.shared.retest import Retester
from harness.importer.requests.found import api_of, from_body
from harness.probe.traffic.captured import read_captured
from harness.records.followups import Shrunk
from harness.runner.budget import Share
from harness.runner.runner import Runner
from harness.search.shrink import fewest_that_fail

MOST_BOOTS = 20  # a failure at the n-th request, whichever they are, would take n
_MOST_WRITTEN_OUT = 8


def shrink(runner: Runner, retester: Retester) -> Shrunk:
    """Return the fewest lines of a run's replay that cause its failure. Its passing side keeps them all."""
    start = Candidate(retester.point(retester.case.failing, {}))
    reducer = Reducer(runner, retester, start)
    smallest = reducer.run([fewest_lines], Share(MOST_BOOTS))
    kept = _lines(reducer.best)
    requests = list(kept.values())
    masked = runner.redactor.data(requests) != requests
    return Shrunk(lines=list(kept), of=len(_lines(start)), requests=requests, smallest=smallest, masked=masked)


def fewest_lines(reducer: Reducer) -> None:
    """Keep the fewest lines of the replay. The requests that were in flight at the failure are tried first."""
    start, failure = reducer.best, reducer.retester.case.failure
    lines = list(_lines(start))

    def fails(some: Sequence[int]) -> bool:
        label = f"{len(some)} of {count_of(len(lines), 'request')}"
        return reducer.stands(label, start.changed({("workload", "only"): list(some)}))

    in_flight = {each.request.rpartition(" ")[2] for each in failure.in_flight}
    for guess in ([line for line in lines if str(line) in in_flight], lines[: failure.sent]):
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
    found = [from_body(0, api, each["body"]) for each in requests if (api := api_of(each["route"]))]
    if len(found) < len(requests) or any(each.left_out for each in found):
        return
    if len(found) == 1:
        request, workload = found[0].request, found[0].workload
    else:
        how = "mix" if best.point.workload.concurrency > 1 else "steps"
        request, workload = {}, {how: [each.request | each.workload for each in found]}
    reducer.attempt("generated requests written out", best.changed({("request",): request, ("workload",): workload}))


def _lines(candidate: Candidate) -> dict[int, Any]:
    """Return the requests that a case replays, by their lines."""
    workload = candidate.point.workload
    captured = read_captured(workload.replay) if workload.replay else {}
    return {line: captured[line] for line in workload.only or captured}
