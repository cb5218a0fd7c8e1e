"""The servers that a search may want next, so that they can boot meanwhile. A guess here only costs or saves time.

Where the value is no part of the launch, the servers are all alike, and only their number is guessed. Where it is, a
spread of edges is supposed, and each server is weighed by the share of them for which bisection would need it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple, TypeVar

from harness.records.problem import Problem
from harness.search import hints
from harness.search.ahead.estimate import estimate
from harness.search.confidence.answer import best_answer
from harness.search.evidence.tally import Evidence, read_evidence
from harness.search.probes import NextProbe
from harness.search.strategy import decide

_Server = TypeVar("_Server")
_EDGES = 16  # that are supposed between the two sides, which is enough to tell four halvings apart
_HINTED = 2.0  # the weight of an edge that something hints at, where all the others together have 1
_LATER = 0.9  # a server counts this much less for each boot that comes before it
_LEAST_WEIGHT = 0.1  # below this, a server is not worth its GPUs
_BOOTS_TO_PASS, _BOOTS_TO_FAIL = 3, 2  # what a device fault needs, which is supposed until a failure has been seen


@dataclass(frozen=True)
class Neighbours:
    """The other searches of a matrix."""

    edges: tuple[int, ...] = ()  # the first failing values that earlier ones found
    then: Problem | None = None  # the next one


class Spare(NamedTuple):
    value: int
    is_for_next_search: bool


def ahead(evidence: Evidence, probe: NextProbe, count: int, others: Neighbours) -> list[Spare]:
    """Return up to `count` servers to have after the one for `probe`, the most wanted first."""
    weights: defaultdict[tuple[Spare, int], float] = defaultdict(float)  # of each spare's first server, its second...
    for chance, course in _courses(evidence, probe, count, others.edges):
        spares = [Spare(value, False) for value in course[:count]]
        if others.then and len(spares) < count:
            spares += _start_of(others.then, count - len(spares), others.edges)
        for place, spare in enumerate(spares):
            weights[spare, spares[:place].count(spare)] += chance * _LATER**place
    ranked = sorted(weights.items(), key=lambda item: item[1], reverse=True)
    return [spare for (spare, _), weight in ranked[:count] if weight >= _LEAST_WEIGHT]


def arrange(have: Sequence[_Server], wanted: Sequence[_Server], room: int) -> tuple[list[int], list[_Server]]:
    """Return which of the spares to stop, by index, and the servers to start. One stays until its room is needed."""
    unwanted, missing = list(range(len(have))), []
    for server in wanted[:room]:
        if (kept := next((index for index in unwanted if have[index] == server), None)) is None:
            missing.append(server)
        else:
            unwanted.remove(kept)
    return unwanted[: max(len(have) + len(missing) - room, 0)], missing


def _start_of(problem: Problem, count: int, likely: tuple[int, ...]) -> list[Spare]:
    """Return the first servers of a search that has not begun."""
    first = decide(problem, (), live=False)
    assert isinstance(first, NextProbe)
    later = ahead(read_evidence(problem, (), live=False), first, count - 1, Neighbours(likely))
    return [Spare(first.value, True), *(Spare(spare.value, True) for spare in later)]


def _courses(evidence: Evidence, probe: NextProbe, count: int, likely: Sequence[int]) -> list[tuple[float, list[int]]]:
    """Return the courses that the search may take after this probe: the chance of each, and the value of each boot."""
    axis, values = evidence.axis, evidence.values
    if not axis.sets_up_server:
        return [(1, [probe.value] * _servers_alike(evidence, probe, count))]
    if values.mixed:  # the search goes back and forth between the two sides
        answer = best_answer(evidence)
        sides = [side for side in (answer.passes_at, answer.fails_at) if side is not None]
        return [(1, sides * count)]
    rungs_left = [rung for rung in axis.rungs if values.is_untried(rung) and rung != probe.value]
    if axis.lowest in values.failing and not values.passing:  # every rung is tried, to see if any passes
        return [(1, rungs_left)]
    if evidence.goal.every_value and rungs_left:
        if values.edges:
            rungs_left += _to_confirm(evidence, values.edges[0].passes_at, values.edges[0].fails_at, planned=[])
        return [(1, rungs_left)]
    edges = _supposed_edges(evidence, likely)
    return [(weight / sum(edges.values()), _boots_for(evidence, probe, edge)) for edge, weight in edges.items()]


def _supposed_edges(evidence: Evidence, likely: Sequence[int]) -> dict[int, float]:
    """Return first failing values that are spread over the bracket, and those hinted at, each with a weight."""
    values = evidence.values
    if values.edges:
        passes_at, fails_at = values.edges[0].passes_at, values.edges[0].fails_at
    else:
        passes_at = max(values.passing, default=evidence.axis.lowest)
        fails_at = max(min(values.failing, default=evidence.axis.highest), passes_at + 1)
    width, direction = abs(fails_at - passes_at), _direction(evidence)
    spread = {passes_at + direction * ceil(width * part / _EDGES) for part in range(1, _EDGES + 1)}
    hinted = [*likely, *(hint.at_most for hint in evidence.goal.predictions)]
    inside = [edge for edge in hinted if passes_at < edge <= fails_at]
    return dict.fromkeys(spread, 1 / len(spread)) | dict.fromkeys(inside, _HINTED)


def _boots_for(evidence: Evidence, probe: NextProbe, edge: int) -> list[int]:
    """Return the value of each boot after this probe's, if `edge` is the first failing value.

    They are the hints and the rungs until one passes and one fails, then the midpoints, and then the two sides again.
    """
    axis, values, direction = evidence.axis, evidence.values, _direction(evidence)
    hinted = [end for hint in hints.in_play(evidence) for end in (hint.above, hint.at_most)]
    ladder = [value for value in (*hinted, *axis.rungs) if value not in values.blocked]
    boots = [probe.value]
    while True:
        passes_at, fails_at = _sides(values.answered.union(boots), edge, direction)
        if passes_at is None or fails_at is None:
            low = -inf if passes_at is None else passes_at
            high = inf if fails_at is None else fails_at
            value = next((value for value in ladder if low < value < high), None)
            if value is None:
                return boots[1:]
        elif (value := axis.value_between(values, passes_at, fails_at)) is None:
            return boots[1:] + _to_confirm(evidence, passes_at, fails_at, boots)
        boots.append(value)


def _sides(tried: set[int], edge: int, direction: int) -> tuple[int | None, int | None]:
    """Return the tried values that are nearest to a supposed edge: the one that would pass, and the one that fails."""
    failing = {value for value in tried if (value - edge) * direction >= 0}
    passes_at = min(tried - failing, key=lambda value: abs(value - edge), default=None)
    fails_at = min(failing, key=lambda value: abs(value - edge), default=None)
    return passes_at, fails_at


def _to_confirm(evidence: Evidence, passes_at: int, fails_at: int, planned: list[int]) -> list[int]:
    """Return the value of each boot that the two sides need, beyond those that they have had or that are planned."""
    to_pass = evidence.boots_to_pass if evidence.failures else _BOOTS_TO_PASS
    passes = to_pass - evidence.boots_passed(passes_at) - planned.count(passes_at)
    failures = _BOOTS_TO_FAIL - evidence.fails[fails_at] - planned.count(fails_at)
    return [passes_at] * passes + [fails_at] * failures


def _direction(evidence: Evidence) -> int:
    """Return -1 if small values have been seen to fail, and otherwise 1."""
    return evidence.values.edges[0].direction if evidence.values.edges else 1


def _servers_alike(evidence: Evidence, probe: NextProbe, most: int) -> int:
    """Return how many more servers a search is likely to use, where any server will do for any value."""
    if not evidence.values.edges or evidence.values.mixed or evidence.axis.is_always_fresh:
        return most
    edge = evidence.values.edges[0]
    if edge.width > evidence.axis.tolerance:
        # The estimate leaves out the server that is up, and counts this probe's boot only if none is.
        return estimate(evidence).boots + (1 if evidence.live else 0)
    # The edge is closed. Each side needs a fresh server, and one serves for both if the passing side goes first.
    is_last_failure = probe.value == edge.fails_at and (probe.fresh or evidence.fails[edge.fails_at] > 1)
    return 0 if is_last_failure and evidence.passed_fresh(edge.passes_at) else 1
