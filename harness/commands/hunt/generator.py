"""The order of a hunt's probes: every goal, the cheapest first, and then random traffic.

Each probe starts from the first goal that is still open, and takes on every option that covers another open goal. A
library's covering array does not fit here, since the array changes with each rejection and each bug.

Both functions depend only on their arguments. They read what is `known` again before each probe.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from harness.commands.hunt import triggers
from harness.commands.hunt.edges import Edge
from harness.commands.hunt.options import Settings
from harness.commands.hunt.space import BESIDE, Features, Goal, Space, goals_of, names_in
from harness.records.hunt import Trigger

_MOST_IN_A_REQUEST = 8  # options. Real clients send no more, and each one lengthens a reduction
_MOST_IN_A_NEIGHBOUR = 4  # in each request of a batch, where the point is that they differ
_LONGEST_RANDOM_OUTPUT = 256
_MOST_MISSES = 2000  # random probes in a row that cannot be sent, after which nothing is left to send


@dataclass(frozen=True)
class GeneratedProbe:
    features: Features  # empty for a random probe, which covers no goal
    parts: list[Settings]


@dataclass
class Known:
    """What the probes so far have shown of one server."""

    covered: set[Goal] = field(default_factory=set)
    doubted: set[Goal] = field(default_factory=set)  # they were in a rejected probe, so each is tried alone
    rejected: dict[Goal, str] = field(default_factory=dict)  # when tried alone, with the server's reason
    lost: set[Goal] = field(default_factory=set)  # their probe failed, and no trigger explains that
    cut_short: set[Goal] = field(default_factory=set)  # of the rejected: those that got no refusal, and too little
    triggers: list[Trigger] = field(default_factory=list)  # of failures that cost a boot, which are kept out
    # A failure that the server survives is not kept out, since the same option may kill it at another length.
    harmless: list[Trigger] = field(default_factory=list)
    stopped_serving: str | None = None  # how it rejected a plain request, which it had served before

    def note_served(self, features: Features) -> None:
        self.covered |= goals_of(features) if features else set()

    def note_rejected(self, features: Features, reason: str, *, is_refusal: bool = True) -> None:
        if (alone := self._sole_goal(features)) is not None:
            self.rejected[alone] = reason
            self.cut_short |= set() if is_refusal else {alone}

    def note_survived(self, features: Features) -> None:
        """Note a probe that got a known error, which the server survived."""
        if (alone := self._sole_goal(features)) is not None:
            self.lost.add(alone)

    def _sole_goal(self, features: Features) -> Goal | None:
        """Return the goal that a probe which was not served tried alone. If there is none, doubt all of its goals."""
        goals = goals_of(features) if features else set()
        alone = next((goal for goal in goals if sorted(map(sorted, features)) == Space.alone(goal)), None)
        if alone is None:
            self.doubted |= goals - self.covered
        return alone

    def gets_an_error(self, parts: Sequence[Settings]) -> bool:
        """Return True if a probe is expected to get an error that the server survives."""
        return any(triggers.matches(each, parts) for each in self.harmless)

    def keeps_out(self, parts: Sequence[Settings]) -> bool:
        return any(triggers.matches(each, parts) for each in self.triggers)

    def is_rejected(self, goal: Goal) -> bool:
        return any(each in self.rejected for each in (goal, (), *((name,) for name in names_in(goal))))

    def is_open(self, goal: Goal) -> bool:
        return not (goal in self.covered or goal in self.lost or self.is_rejected(goal))

    def is_safe(self, goal: Goal) -> bool:
        """Return True if nothing suggests that the server rejects a goal."""
        return goal in self.covered or not (goal in self.doubted or goal in self.lost or self.is_rejected(goal))


def sendable(space: Space, known: Known, features: Features, shapes: Sequence[Edge] = ()) -> list[Settings] | None:
    """Return the requests of a probe, or None if they do not go together or would set off a known bug."""
    parts = space.parts(features, shapes)
    return None if parts is None or known.keeps_out(parts) else parts


def covering(space: Space, seed: int, known: Known) -> Iterator[GeneratedProbe]:
    """Yield probes until no goal is open. The caller notes what became of each before it asks for the next."""
    for goal in _errors_last(space, known):
        while known.is_open(goal) and sendable(space, known, features := space.alone(goal)):
            # Nothing else is covered by a probe that is not served.
            goes_alone = goal in known.doubted or known.gets_an_error(space.smallest(goal))
            if goal and not goes_alone and not (len(goal) == 1 and goal[0] in space.edges):
                _fill(space, known, features, random.Random(f"{seed}/{goal}"), pairs=len(goal) > 1)
            yield GeneratedProbe(features, space.parts(features) or [])


def _errors_last(space: Space, known: Known) -> Iterator[Goal]:
    """Yield each goal. Those that are known to get an error come last, since each needs a probe and a wait."""
    late = []
    for goal in space.goals:
        if known.is_open(goal) and known.gets_an_error(space.smallest(goal)):
            late.append(goal)
        else:
            yield goal
    yield from late


def _fill(space: Space, known: Known, features: list[list[str]], rng: random.Random, *, pairs: bool) -> None:
    """Add each option that covers an open goal. If the probe is a batch, add requests too."""
    is_batch = len(features) > 1
    most = _MOST_IN_A_NEIGHBOUR if is_batch else _MOST_IN_A_REQUEST
    edge = [name for name in features[0] if name in space.edges]
    for index in range(space.most_in_a_batch if is_batch else 1):
        for name in rng.sample(sorted(space.options), len(space.options)):
            own = features[index] if index < len(features) else []
            if len(own) - len(edge) >= most or any(name in each for each in features):
                continue
            together = [(name,), *(tuple(sorted((name, other))) for other in own)]
            beside = [(BESIDE, *sorted((name, other))) for each in features if each is not own for other in each]
            wanted = (
                beside
                if is_batch
                else [tuple(sorted((name, *edge)))]
                if edge
                else together[1:]
                if pairs
                else together[:1]
            )
            larger = [*features[:index], [*own, name], *features[index + 1 :]]
            fits = all(map(known.is_safe, together + beside)) and any(map(known.is_open, wanted))
            if fits and (parts := sendable(space, known, larger)) and not known.gets_an_error(parts):
                features[:] = larger
        if len(features) <= index:
            return


def at_random(space: Space, seed: str, known: Known, *, uniform: bool = False) -> Iterator[GeneratedProbe]:
    """Yield random probes for as long as any can be sent.

    Most of their lengths are short or near an edge. `uniform` draws each number evenly, as a baseline to compare with.
    """
    misses = 0
    for number in count():
        rng = random.Random(f"{seed}/{number}")
        size = 1 if rng.random() < 0.5 else rng.randint(1, space.most_in_a_batch)
        shapes = [_random_edge(space, rng, alone=size == 1, uniform=uniform) for _ in range(size)]
        features = [_random_options(space, known, shape, rng) for shape in shapes]
        misses = 0 if (parts := sendable(space, known, features, shapes)) else misses + 1
        if parts:
            yield GeneratedProbe([], parts)
        elif misses > _MOST_MISSES:
            return


def _random_edge(space: Space, rng: random.Random, *, alone: bool, uniform: bool) -> Edge:
    limits, edges = space.limits, list(space.edges.values())
    if not uniform and edges and rng.random() < 0.3:
        edge = rng.choice(edges)
        return edge if alone or not edge.more else Edge(edge.prompt, edge.output)

    def draw(most: int) -> int:
        return rng.randint(1, most) if uniform else round(most ** rng.random())

    output = draw(min(_LONGEST_RANDOM_OUTPUT, max(limits.served // 2, 1))) if space.generates else 0
    prompt = space.random_prompt(output, draw)
    crowd = draw(limits.most_running or 32) if alone and rng.random() < 0.3 else 1
    return Edge(prompt, output, (("concurrency", crowd),) if crowd > 1 else ())


def _random_options(space: Space, known: Known, shape: Edge, rng: random.Random) -> list[str]:
    chosen: list[str] = []
    for name in rng.sample(sorted(space.options), min(rng.randint(0, _MOST_IN_A_REQUEST), len(space.options))):
        goals = [(name,), *(tuple(sorted((name, other))) for other in chosen)]
        if all(map(known.is_safe, goals)) and sendable(space, known, [[*chosen, name]], [shape]):
            chosen.append(name)
    return chosen
