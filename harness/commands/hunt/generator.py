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
from harness.commands.hunt.space import BESIDE, PLAIN, Features, Goal, Space, goals_of, names_in, pair_of
from harness.records.hunt import Trigger

_MOST_IN_A_REQUEST = 8  # options. Real clients send no more, and each one lengthens a reduction
_MOST_IN_A_NEIGHBOUR = 4  # in each request of a batch, where the point is that they differ
_LONGEST_RANDOM_OUTPUT = 256
_SINGLE_CHANCE = 0.5  # that a random probe is one request, and no batch
_EDGE_CHANCE = _CROWD_CHANCE = 0.3  # that a random request lies on an edge, or is sent many times at once
_ASSUMED_MOST_RUNNING = 32  # for a server that does not say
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
        """Note a probe that was served. A random one has no features, and covers nothing."""
        if features:
            self.covered |= goals_of(features)

    def note_rejected(self, features: Features, reason: str, *, is_refusal: bool = True) -> None:
        """Note a probe that the server rejected, or, if it is no refusal, answered with too few tokens."""
        if (alone := self._sole_goal(features)) is not None:
            self.rejected[alone] = reason
            if not is_refusal:
                self.cut_short.add(alone)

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
        """Return True if a probe would set off a known failure that costs a boot."""
        return any(triggers.matches(each, parts) for each in self.triggers)

    def is_rejected(self, goal: Goal) -> bool:
        """Return True if the server has rejected this goal, one of its features, or even a plain request."""
        singles = [(name,) for name in names_in(goal)]
        return any(each in self.rejected for each in (goal, PLAIN, *singles))

    def is_open(self, goal: Goal) -> bool:
        """Return True if a goal is still to be tried."""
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
            if _has_room_for_more(space, known, goal):
                rng = random.Random(f"{seed}/{goal}")
                features = _filled(space, known, features, rng, wants_pairs=len(goal) > 1)
            yield GeneratedProbe(features, space.parts(features) or [])


def _has_room_for_more(space: Space, known: Known, goal: Goal) -> bool:
    """Return True if the probe for a goal may take on other options.

    The plain request and each edge are first tried bare. So is a goal that may not be served, since a probe which is
    not served covers nothing.
    """
    is_bare_edge = len(goal) == 1 and goal[0] in space.edges
    may_not_be_served = goal in known.doubted or known.gets_an_error(space.smallest(goal))
    return not (goal == PLAIN or is_bare_edge or may_not_be_served)


def _errors_last(space: Space, known: Known) -> Iterator[Goal]:
    """Yield each goal. Those that are known to get an error come last, since each needs a probe and a wait."""
    late = []
    for goal in space.goals:
        if known.is_open(goal) and known.gets_an_error(space.smallest(goal)):
            late.append(goal)
        else:
            yield goal
    yield from late


def _filled(space: Space, known: Known, features: Features, rng: random.Random, *, wants_pairs: bool) -> Features:
    """Return a probe with each further option that covers an open goal. A batch gets further requests too."""
    is_batch = len(features) > 1
    most_options = _MOST_IN_A_NEIGHBOUR if is_batch else _MOST_IN_A_REQUEST
    edge = [name for name in features[0] if name in space.edges]
    for index in range(space.most_in_a_batch if is_batch else 1):
        for option in rng.sample(sorted(space.options), len(space.options)):
            before, after = features[:index], features[index + 1 :]
            own = features[index] if index < len(features) else []
            if len(own) - len(edge) >= most_options or any(option in request for request in features):
                continue
            new = _NewGoals.of(option, own, [*before, *after])
            larger = [*before, [*own, option], *after]
            if any(map(known.is_open, new.wanted(edge, wants_pairs))) and _should_serve(space, known, larger, new):
                features = larger
        if len(features) <= index:  # no option was left for a further request
            break
    return features


@dataclass(frozen=True)
class _NewGoals:
    """The goals that one more option adds to a probe."""

    option: str
    together: list[Goal]  # with each feature of its own request
    beside: list[Goal]  # with each feature of the other requests

    @classmethod
    def of(cls, option: str, own: Sequence[str], other_requests: Features) -> "_NewGoals":
        together = [pair_of(option, name) for name in own]
        beside = [(BESIDE, *pair_of(option, name)) for request in other_requests for name in request]
        return cls(option, together, beside)

    def wanted(self, edge: Sequence[str], wants_pairs: bool) -> list[Goal]:
        """Return those for whose sake the option is added. They are of the kind that the probe was begun for."""
        if self.beside:
            return self.beside
        if edge:
            return [pair_of(self.option, edge[0])]
        return self.together if wants_pairs else [(self.option,)]


def _should_serve(space: Space, known: Known, features: Features, new: _NewGoals) -> bool:
    """Return True if a probe with some new goals can be sent, and nothing suggests a rejection or an error."""
    if not all(map(known.is_safe, [(new.option,), *new.together, *new.beside])):
        return False
    parts = sendable(space, known, features)
    return parts is not None and not known.gets_an_error(parts)


def at_random(space: Space, seed: str, known: Known, *, uniform: bool = False) -> Iterator[GeneratedProbe]:
    """Yield random probes for as long as any can be sent.

    Most of their lengths are short or near an edge. `uniform` draws each number evenly, as a baseline to compare with.
    """
    misses = 0
    for number in count():
        rng = random.Random(f"{seed}/{number}")
        size = 1 if rng.random() < _SINGLE_CHANCE else rng.randint(1, space.most_in_a_batch)
        shapes = [_random_edge(space, rng, alone=size == 1, uniform=uniform) for _ in range(size)]
        features = [_random_options(space, known, shape, rng) for shape in shapes]
        if parts := sendable(space, known, features, shapes):
            misses = 0
            yield GeneratedProbe([], parts)
        else:
            misses += 1
            if misses > _MOST_MISSES:
                return


def _random_edge(space: Space, rng: random.Random, *, alone: bool, uniform: bool) -> Edge:
    """Return random lengths for a request. Only one that is `alone` in its probe may be sent many times."""
    limits, edges = space.limits, list(space.edges.values())
    if not uniform and edges and rng.random() < _EDGE_CHANCE:
        edge = rng.choice(edges)
        return edge if alone or not edge.more else Edge(edge.prompt, edge.output)

    def draw(most: int) -> int:
        """Return a number from 1 to `most`. Unless it is `uniform`, each order of magnitude is as likely."""
        return rng.randint(1, most) if uniform else round(most ** rng.random())

    output = draw(min(_LONGEST_RANDOM_OUTPUT, max(limits.served // 2, 1))) if space.generates else 0
    prompt = space.random_prompt(output, draw)
    crowd = draw(limits.most_running or _ASSUMED_MOST_RUNNING) if alone and rng.random() < _CROWD_CHANCE else 1
    return Edge(prompt, output, (("concurrency", crowd),) if crowd > 1 else ())


def _random_options(space: Space, known: Known, shape: Edge, rng: random.Random) -> list[str]:
    """Return some random options that go together in a request of this shape, and set off no known bug."""
    chosen: list[str] = []
    for name in rng.sample(sorted(space.options), min(rng.randint(0, _MOST_IN_A_REQUEST), len(space.options))):
        goals = [(name,), *(pair_of(name, other) for other in chosen)]
        if all(map(known.is_safe, goals)) and sendable(space, known, [[*chosen, name]], [shape]):
            chosen.append(name)
    return chosen
