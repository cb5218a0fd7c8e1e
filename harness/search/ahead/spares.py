"""The servers that a search may want next, so that they can boot meanwhile. A guess here only costs or saves time.

Where the value is no part of the launch, the servers are all alike, and only their number is guessed. Where it is, a
spread of edges is supposed, and each server is weighed by the share of them for which bisection would need it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf
from typing import NamedTuple, TypeVar

from harness.records.problem import Hint, Problem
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


class Spare(NamedTuple):
    value: int
    is_for_next_search: bool


class _Course(NamedTuple):
    """One way in which a search may go on."""

    chance: float
    boots: list[int]  # the value of each
    edge: int | None = None  # the first failing value that it ends with, if that is foreseen


def ahead(evidence: Evidence, probe: NextProbe, count: int, then: Problem | None) -> list[Spare]:
    """Return up to `count` spare servers to boot after the one for `probe`, the most wanted first.

    A server's weight is the sum of the chances of the courses that need it, less the later it comes. A course that ends
    early is filled up with the first servers of `then`, the next search of a matrix.
    """
    # A value may need several servers, so the key also says how many of the same came before.
    weights: defaultdict[tuple[Spare, int], float] = defaultdict(float)
    for course in _courses(evidence, probe, count):
        spares = [Spare(value, is_for_next_search=False) for value in course.boots[:count]]
        if then and len(spares) < count:
            spares += _first_servers_of(then, count - len(spares), course.edge)
        for place, spare in enumerate(spares):
            weights[spare, spares[:place].count(spare)] += course.chance * _LATER**place
    ranked = sorted(weights.items(), key=lambda item: item[1], reverse=True)
    return [spare for (spare, _), weight in ranked[:count] if weight >= _LEAST_WEIGHT]


def arrange(have: Sequence[_Server], wanted: Sequence[_Server], room: int) -> tuple[list[int], list[_Server]]:
    """Return the indexes of the spare servers in `have` to stop, and the servers of `wanted` to start.

    At most `room` may exist at once. A spare that is no longer wanted is stopped only if its room is needed.
    """
    unwanted, missing = list(range(len(have))), []
    for server in wanted[:room]:
        if (kept := next((index for index in unwanted if have[index] == server), None)) is None:
            missing.append(server)
        else:
            unwanted.remove(kept)
    return unwanted[: max(len(have) + len(missing) - room, 0)], missing


def _first_servers_of(problem: Problem, count: int, edge: int | None) -> list[Spare]:
    """Return up to `count` first servers of a search that has not begun, if the one before it ends at this `edge`."""
    if edge is not None and problem.rungs[0] < edge <= problem.rungs[-1] and not problem.versions:
        problem = replace(problem, neighbour=Hint(edge - 1, edge))
    first = decide(problem, (), live=False)
    assert isinstance(first, NextProbe)
    later = ahead(read_evidence(problem, (), live=False), first, count - 1, None)
    values = [first.value, *(spare.value for spare in later)]
    return [Spare(value, is_for_next_search=True) for value in values]


def _courses(evidence: Evidence, probe: NextProbe, count: int) -> list[_Course]:
    """Return the courses that the search may take after this probe.

    `count` is how many spare servers there is room for. Only bisection over a setting of the server has several
    courses, one for each place where the edge may lie.
    """
    axis, values = evidence.axis, evidence.values
    if not axis.sets_up_server:
        return [_Course(1, [probe.value] * _more_servers_needed(evidence, probe, count))]
    if values.mixed:  # the search goes back and forth between the two sides
        answer = best_answer(evidence)
        sides = [side for side in (answer.passes_at, answer.fails_at) if side is not None]
        return [_Course(1, sides * count)]
    rungs_left = [rung for rung in axis.rungs if values.is_untried(rung) and rung != probe.value]
    if axis.lowest in values.failing and not values.passing:  # every rung is tried, to see if any passes
        return [_Course(1, rungs_left)]
    if evidence.goal.every_value and rungs_left:
        if values.edges:
            rungs_left += _to_confirm(evidence, values.edges[0].passes_at, values.edges[0].fails_at, planned=[])
        return [_Course(1, rungs_left)]
    weights = _supposed_edges(evidence)
    total = sum(weights.values())
    return [_Course(weight / total, _boots_for(evidence, probe, edge), edge) for edge, weight in weights.items()]


def _supposed_edges(evidence: Evidence) -> dict[int, float]:
    """Return guesses at the first failing value, each with a weight.

    Some are spread evenly between the passing and the failing value, and share a weight of 1. Those that a prediction
    points to weigh more.
    """
    values = evidence.values
    if values.edges:
        passes_at, fails_at = values.edges[0].passes_at, values.edges[0].fails_at
    else:
        passes_at = max(values.passing, default=evidence.axis.lowest)
        fails_at = max(min(values.failing, default=evidence.axis.highest), passes_at + 1)
    width, direction = abs(fails_at - passes_at), _direction(evidence)
    spread = {passes_at + direction * ceil(width * part / _EDGES) for part in range(1, _EDGES + 1)}
    inside = [hint.at_most for hint in evidence.goal.predictions if passes_at < hint.at_most <= fails_at]
    return dict.fromkeys(spread, 1 / len(spread)) | dict.fromkeys(inside, _HINTED)


def _boots_for(evidence: Evidence, probe: NextProbe, edge: int) -> list[int]:
    """Return the value of each boot after this probe's, by simulating a search whose first failing value is `edge`.

    It tries the hints and the rungs until one passes and one fails, then the midpoints, and then the two sides again.
    """
    axis, values, direction = evidence.axis, evidence.values, _direction(evidence)
    hinted = [end for hint in hints.in_play(evidence) for end in (hint.above, hint.at_most)]
    ladder = [*hinted[::-1], axis.highest] if axis.starts_at_top else [*hinted, *axis.rungs]
    boots = [probe.value]
    while True:
        passes_at, fails_at = _sides(values.answered.union(boots), edge, direction)
        if passes_at is None or fails_at is None:
            low = -inf if passes_at is None else passes_at
            high = inf if fails_at is None else fails_at
            below = [axis.value_below(fails_at)] if axis.starts_at_top and fails_at is not None else []
            value = next((each for each in (*ladder, *below) if low < each < high and each not in values.blocked), None)
            if value is None:
                return boots[1:]
        elif (value := axis.value_between(values, passes_at, fails_at)) is None:
            return boots[1:] + _to_confirm(evidence, passes_at, fails_at, boots)
        boots.append(value)


def _sides(tried: set[int], edge: int, direction: int) -> tuple[int | None, int | None]:
    """Return the tried values nearest to `edge`, a supposed first failing value: the passing one, and the failing one.

    Either is None if no tried value is on its side. `direction` is 1 if large values fail, and -1 if small ones do.
    """
    failing = {value for value in tried if (value - edge) * direction >= 0}
    passes_at = min(tried - failing, key=lambda value: abs(value - edge), default=None)
    fails_at = min(failing, key=lambda value: abs(value - edge), default=None)
    return passes_at, fails_at


def _to_confirm(evidence: Evidence, passes_at: int, fails_at: int, planned: list[int]) -> list[int]:
    """Return the value of each further boot that it takes to confirm a boundary between these two values.

    Boots that a value has had, or that are in the `planned` list of values, are subtracted.
    """
    to_pass = evidence.boots_to_pass if evidence.failures else _BOOTS_TO_PASS
    passing_boots_left = to_pass - evidence.boots_passed(passes_at) - planned.count(passes_at)
    failing_boots_left = _BOOTS_TO_FAIL - evidence.fails[fails_at] - planned.count(fails_at)
    return [passes_at] * passing_boots_left + [fails_at] * failing_boots_left


def _direction(evidence: Evidence) -> int:
    """Return -1 if small values have been seen to fail, and otherwise 1."""
    return evidence.values.edges[0].direction if evidence.values.edges else 1


def _more_servers_needed(evidence: Evidence, probe: NextProbe, most: int) -> int:
    """Return how many more servers a search is likely to use, where any server will do for any value.

    Return `most`, the number that there is room for, where the end of the search cannot be foreseen.
    """
    if not evidence.values.edges or evidence.values.mixed or evidence.axis.is_always_fresh:
        return most
    edge = evidence.values.edges[0]
    if edge.width > evidence.axis.tolerance:
        # The estimate leaves out the server that is up, and counts this probe's boot only if none is.
        return estimate(evidence).boots + (1 if evidence.live else 0)
    # The edge is closed. Each side needs a fresh server, and one serves for both if the passing side goes first.
    # The failing side needs two failures, one on a fresh server. None is left to boot if this probe completes that.
    is_last_failure = probe.value == edge.fails_at and (probe.fresh or evidence.fails[edge.fails_at] > 1)
    return 0 if is_last_failure and evidence.passed_fresh(edge.passes_at) else 1
