"""The servers that a search may want next, so that they can boot meanwhile. A guess here only costs or saves time.

On a request axis they are all alike. On a server axis the search is run ahead on imagined outcomes, for a spread of
possible edges, and each server that it asks for is weighed by the share of those edges that lead to it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from harness.records.problem import Problem, Purpose
from harness.search import shape
from harness.search.estimate import estimate
from harness.search.evidence import Evidence
from harness.search.model import NextProbe, Score, ScoredProbe, Verdict
from harness.search.strategy import decide

_Server = TypeVar("_Server")
_EDGES = 16  # that are imagined between the two sides
_HINTED = 2.0  # the weight of an edge that something hints at, where all the others together have 1
_LATER = 0.9  # a server counts this much less for each boot that comes before it
_LEAST_WEIGHT = 0.1  # below this, a server is not worth its GPUs
_MOST_STEPS = 600  # calls of the search for one guess
_IMAGINED_BOOT = 10**6  # above any real boot's number
_UNSEEN = ScoredProbe(0, Purpose.RUNG, Score.PASS, boot=0, fresh=True, seed=0, seconds=1, boot_seconds=100, served=True)


@dataclass(frozen=True)
class Neighbours:
    """The other searches of a matrix."""

    edges: tuple[int, ...] = ()  # the first failing values that earlier ones found
    then: Problem | None = None  # the next one


def ahead(
    problem: Problem, observations: Sequence[ScoredProbe], trial: NextProbe, count: int, others: Neighbours
) -> list[tuple[int, bool]]:
    """Return up to `count` servers to have after the one for `trial`, the most wanted first.

    Each is a value, and whether it is for the next search of the matrix.
    """
    if problem.needs_boot:
        weights, ends = _Foresight(problem, observations, trial, count, others.edges).run()
        found = [(weight, value, False) for (value, _), weight in weights.items()]
    else:
        found = [(1.0, trial.value, False)] * _alike(problem, observations, trial, count)
        ends = float(len(found) < count)
    if others.then and ends and count and isinstance(first := decide(others.then, (), live=False), NextProbe):
        later = ahead(others.then, (), first, count - 1, Neighbours(others.edges))
        values = [first.value, *(value for value, _ in later)]
        found += [(ends * _LATER ** (count + place), value, True) for place, value in enumerate(values)]
    ranked = sorted(found, key=lambda each: -each[0])[:count]
    return [(value, is_next) for weight, value, is_next in ranked if weight >= _LEAST_WEIGHT]


def arrange(have: Sequence[_Server], wanted: Sequence[_Server], room: int) -> tuple[list[int], list[_Server]]:
    """Return which of the spares to stop, by index, and the servers to start. One stays until its room is needed."""
    unwanted, missing = list(range(len(have))), []
    for server in wanted[:room]:
        if (kept := next((index for index in unwanted if have[index] == server), None)) is None:
            missing.append(server)
        else:
            unwanted.remove(kept)
    return unwanted[: max(len(have) + len(missing) - room, 0)], missing


def _alike(problem: Problem, observations: Sequence[ScoredProbe], trial: NextProbe, most: int) -> int:
    """Return how many more servers a search along a request axis is likely to use."""
    evidence = Evidence(problem, observations, live=True)
    if not evidence.failures or evidence.mixed or problem.accumulates:
        return most
    edges = shape.edges(shape.runs(evidence))
    if not edges or abs(edges[0].fails_at - edges[0].passes_at) > problem.tolerance:
        return min(estimate(evidence).boots + 1, most) if edges else most
    # The edge is closed. Each side needs a fresh server, and one serves for both if the passing side goes first.
    edge = edges[0]
    if trial.value == edge.fails_at and (trial.fresh or evidence.fails[edge.fails_at] > 1):
        return 0 if evidence.passed_fresh(edge.passes_at) else 1
    return min(1, most)


@dataclass(frozen=True)
class _Branch:
    """One course that the search may take."""

    observations: tuple[ScoredProbe, ...]
    trial: NextProbe
    edges: dict[int, float]  # the first failing values that lead here, with their weights
    servers: tuple[int, ...] = ()  # the value of each boot after the first


class _Foresight:
    def __init__(
        self, problem: Problem, observations: Sequence[ScoredProbe], trial: NextProbe, depth: int, likely: Sequence[int]
    ) -> None:
        self._problem, self._depth = problem, depth
        self._evidence = evidence = Evidence(problem, observations, live=False)
        edge = next(iter(shape.edges(shape.runs(evidence))), None)
        self._direction = edge.step if edge else 1
        low = edge.passes_at if edge else max(evidence.passing_values, default=problem.rungs[0])
        high = edge.fails_at if edge else min(evidence.failing_values, default=problem.rungs[-1])
        self._open = [_Branch(tuple(observations), trial, self._spread(low, high, likely))]

    def _spread(self, low: int, high: int, likely: Sequence[int]) -> dict[int, float]:
        """Return the edges to imagine above `low` and up to `high`, with weights that add up to 1."""
        width = max(abs(high - low), 1)
        values = {low + self._direction * -(-width * part // _EDGES) for part in range(1, _EDGES + 1)}
        weights = dict.fromkeys(values, 1 / len(values))
        last = self._problem.last_boundary
        for limit in (*likely, *self._problem.limits, *([last.at_most] if last else ())):
            if low < limit <= high:
                weights[limit] = _HINTED
        return {edge: weight / sum(weights.values()) for edge, weight in weights.items()}

    def run(self) -> tuple[dict[tuple[int, int], float], float]:
        """Return the weight of the n-th server at each value, and the chance that the search ends within sight."""
        weights, ends = defaultdict[tuple[int, int], float](float), 0.0
        for _ in range(_MOST_STEPS):
            if not self._open:
                break
            branch = max(self._open, key=lambda each: sum(each.edges.values()) * _LATER ** len(each.servers))
            self._open.remove(branch)
            for fails in (False, True):
                edges = {e: w for e, w in branch.edges.items() if self._fails(branch.trial.value, e) == fails}
                if not edges:
                    continue
                seen = (*branch.observations, self._imagined(branch, fails=fails))
                trial, servers, weight = decide(self._problem, seen, not fails), branch.servers, sum(edges.values())
                if isinstance(trial, Verdict):
                    ends += weight
                    continue
                if fails or trial.fresh or trial.value != branch.trial.value:
                    weights[trial.value, servers.count(trial.value)] += weight * _LATER ** len(servers)
                    servers = (*servers, trial.value)
                if len(servers) < self._depth:
                    self._open.append(_Branch(seen, trial, edges, servers))
        return dict(weights), ends

    def _fails(self, value: int, edge: int) -> bool:
        """Return True if a value is imagined to fail. One that has been tried does again what it did most."""
        evidence = self._evidence
        if evidence.passes[value] or evidence.fails[value]:
            return evidence.fails[value] > evidence.boots_passed(value)
        return (value - edge) * self._direction >= 0

    def _imagined(self, branch: _Branch, *, fails: bool) -> ScoredProbe:
        """Return an observation of a branch's trial, like the real ones so far."""
        trial, evidence, before = branch.trial, self._evidence, branch.observations
        boot = _IMAGINED_BOOT + len(branch.servers)
        like = evidence.example if fails else next(reversed(evidence.served), None)
        like = like or replace(_UNSEEN, signature="imagined" if fails else "")
        return replace(
            like,
            value=trial.value,
            purpose=trial.purpose,
            outcome=Score.FAIL if fails else Score.PASS,
            boot=boot,
            fresh=not before or before[-1].boot != boot,
            seed=len(before) if trial.seed is None else trial.seed,
            replay=trial.replay,
            idle=trial.idle,
            at=(before[-1].at if before else 0) + trial.idle + like.seconds,
        )
