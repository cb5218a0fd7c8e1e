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
_SAMPLING = "temperature"  # an option
_MOST_MISSES = 2000  # random probes in a row that cannot be sent, after which nothing is left to send


@dataclass(frozen=True)
class GeneratedProbe:
    features: Features  # empty for a random probe, which covers no goal
    parts: list[Settings]
    recovers: bool = False  # it is for a server that goes on after an exception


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
    opened: set[str] = field(default_factory=set)  # the features that have been in a server's first request
    stopped_serving: str | None = None  # how it rejected a plain request, which it had served before

    def note_served(self, features: Features) -> None:
        """Note a probe that was served. A random one has no features, and covers nothing."""
        if features:
            self.covered |= goals_of(features)

    def note_rejected(self, features: Features, reason: str, *, is_refusal: bool = True) -> None:
        """Note a probe that was not served. If it tried only one goal, that goal is rejected for this `reason`.

        `is_refusal` is False if the server took the request, and answered with too few tokens.
        """
        if (goal := self._blame_one_or_doubt_all(features)) is not None:
            self.rejected[goal] = reason
            if not is_refusal:
                self.cut_short.add(goal)

    def note_survived(self, features: Features) -> None:
        """Note a probe that got a known error, which the server survived. If it tried only one goal, give that up."""
        if (goal := self._blame_one_or_doubt_all(features)) is not None:
            self.lost.add(goal)

    def _blame_one_or_doubt_all(self, features: Features) -> Goal | None:
        """Return the goal to blame for a probe that was not served, if the probe held that goal and nothing else.

        Otherwise any of its goals may be to blame. Then return None, and mark those that are not yet covered as
        doubted, so that each is tried alone. `features` names the options and the edge of each of the probe's requests.
        """
        goals = goals_of(features) if features else set()
        # `Space.alone` gives the features, sorted, of the probe that holds just one goal.
        only_goal = next((goal for goal in goals if sorted(map(sorted, features)) == Space.alone(goal)), None)
        if only_goal is None:
            self.doubted |= goals - self.covered
        return only_goal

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


def parts_if_sendable(
    space: Space, known: Known, features: Features, shapes: Sequence[Edge] = ()
) -> list[Settings] | None:
    """Return the requests of a probe, or None if they do not go together or would set off a known bug."""
    parts = space.parts(features, shapes)
    return None if parts is None or known.keeps_out(parts) else parts


def opening(space: Space, known: Known) -> GeneratedProbe | None:
    """Return the probe for a fresh server: the likeliest edge that has not yet been a first request. None if all have.

    It samples if it may, since a greedy step turns NaN into a harmless token.
    """
    for edge in space.first_edges:
        if edge in known.opened or known.is_rejected((edge,)):
            continue
        may_sample = _SAMPLING in space.options and known.is_safe((_SAMPLING,))
        features = [[edge, _SAMPLING] if may_sample else [edge]]
        if parts := parts_if_sendable(space, known, features):
            return GeneratedProbe(features, parts)
    return None


def covering(space: Space, seed: int, known: Known) -> Iterator[GeneratedProbe]:
    """Yield probes until each goal has been served, rejected or given up. A goal is a feature or a pair of features.

    A probe starts as the smallest for the next open goal, and takes on more options where that is safe. The caller must
    note in `known` what became of each probe before it asks for the next, or the same one comes again.
    """
    for goal in _goals_with_errors_last(space, known):
        while known.is_open(goal) and parts_if_sendable(space, known, features := space.alone(goal)):
            if _may_take_more_options(space, known, goal):
                rng = random.Random(f"{seed}/{goal}")
                features = _with_more_options(space, known, features, rng, wants_pairs=len(goal) > 1)
            parts = space.parts(features) or []  # never None, since these features were found to be sendable
            yield GeneratedProbe(features, parts)


def _may_take_more_options(space: Space, known: Known, goal: Goal) -> bool:
    """Return True if the probe for a goal may take on further options, to cover other goals at the same time.

    The plain request is first sent with no options, and so is each edge (a length or batch size worth trying). So is a
    goal that may be rejected or get an error, since a probe which is not served covers nothing.
    """
    is_bare_edge = len(goal) == 1 and goal[0] in space.edges
    may_not_be_served = goal in known.doubted or known.gets_an_error(space.smallest(goal))
    return not (goal == PLAIN or is_bare_edge or may_not_be_served)


def _goals_with_errors_last(space: Space, known: Known) -> Iterator[Goal]:
    """Yield each goal of the space in order, but keep for last those that are expected to get a known error.

    Each of those needs a probe of its own and a wait, so they are the slowest to try.
    """
    postponed = []
    for goal in space.goals:
        if known.is_open(goal) and known.gets_an_error(space.smallest(goal)):
            postponed.append(goal)
        else:
            yield goal
    yield from postponed


def _with_more_options(
    space: Space, known: Known, features: Features, rng: random.Random, *, wants_pairs: bool
) -> Features:
    """Add options to a probe, in random order, wherever one covers a goal that is still open and should be served.

    `features` has a list for each request, with the names of its options and of its edge, if any. A probe of several
    requests may get further requests too. No option is used twice. `wants_pairs` says that the probe was begun for a
    pair of features, so an option is added only for the sake of another pair.
    """
    is_batch = len(features) > 1
    most_options = _MOST_IN_A_NEIGHBOUR if is_batch else _MOST_IN_A_REQUEST
    edge_names = [name for name in features[0] if name in space.edges]
    for index in range(space.most_in_a_batch if is_batch else 1):
        for option in rng.sample(sorted(space.options), len(space.options)):
            before, after = features[:index], features[index + 1 :]
            this_request = features[index] if index < len(features) else []
            is_full = len(this_request) - len(edge_names) >= most_options  # an edge is no option
            if is_full or any(option in request for request in features):
                continue
            new_goals = _NewGoals.of(option, this_request, [*before, *after])
            with_option = [*before, [*this_request, option], *after]
            covers_an_open_goal = any(map(known.is_open, new_goals.wanted(edge_names, wants_pairs)))
            if covers_an_open_goal and _should_serve(space, known, with_option, new_goals):
                features = with_option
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
    def of(cls, option: str, same_request: Sequence[str], other_requests: Features) -> "_NewGoals":
        """Return the goals gained by adding `option` to the request whose features are `same_request`."""
        together = [pair_of(option, name) for name in same_request]
        beside = [(BESIDE, *pair_of(option, name)) for request in other_requests for name in request]
        return cls(option, together, beside)

    def wanted(self, edge_names: Sequence[str], wants_pairs: bool) -> list[Goal]:
        """Return the new goals that make the option worth adding: those of the kind that the probe was begun for.

        In a batch, they pair the option with the other requests' features. In a request that has an edge, the goal
        pairs it with that edge. Otherwise they pair it with the request's other options if `wants_pairs`, or else the
        goal is the option alone.
        """
        if self.beside:
            return self.beside
        if edge_names:
            return [pair_of(self.option, edge_names[0])]
        return self.together if wants_pairs else [(self.option,)]


def _should_serve(space: Space, known: Known, features: Features, new_goals: _NewGoals) -> bool:
    """Return True if a probe that has just gained an option can be sent, and the server is expected to serve it.

    That is so if none of the goals that the option adds is in doubt, and the probe sets off no known bug or error.
    """
    if not all(map(known.is_safe, [(new_goals.option,), *new_goals.together, *new_goals.beside])):
        return False
    parts = parts_if_sendable(space, known, features)
    return parts is not None and not known.gets_an_error(parts)


def at_random(space: Space, seed: str, known: Known, *, uniform: bool = False) -> Iterator[GeneratedProbe]:
    """Yield random probes without end, or until many in a row could not be sent.

    A probe cannot be sent if its settings do not go together, or would set off a known bug. Most lengths are short, or
    near one of the server's limits. `uniform` draws each number evenly instead, as a baseline for benchmarks.
    """
    misses = 0
    for number in count():
        rng = random.Random(f"{seed}/{number}")
        request_count = 1 if rng.random() < _SINGLE_CHANCE else rng.randint(1, space.most_in_a_batch)
        shapes = [_random_edge(space, rng, alone=request_count == 1, uniform=uniform) for _ in range(request_count)]
        features = [_random_options(space, known, shape, rng) for shape in shapes]
        if parts := parts_if_sendable(space, known, features, shapes):
            misses = 0
            yield GeneratedProbe([], parts)
        else:
            misses += 1
            if misses > _MOST_MISSES:
                return


def _random_edge(space: Space, rng: random.Random, *, alone: bool, uniform: bool) -> Edge:
    """Return a random shape for one request: one of the server's own edges, or random prompt and output lengths.

    `alone` says that it is the only request of its probe. Only then may it have further settings, such as being sent
    many times at once. With `uniform`, the server's edges are not used and each number is drawn evenly.
    """
    limits, edges = space.limits, list(space.edges.values())
    if not uniform and edges and rng.random() < _EDGE_CHANCE:
        edge = rng.choice(edges)
        return edge if alone or not edge.more else Edge(edge.prompt, edge.output)

    def draw(most: int) -> int:
        """Return a number from 1 to `most`. Unless it is `uniform`, each order of magnitude is as likely."""
        return rng.randint(1, most) if uniform else round(most ** rng.random())

    output = draw(min(_LONGEST_RANDOM_OUTPUT, max(limits.served // 2, 1))) if space.generates else 0
    prompt = space.random_prompt(output, draw)
    concurrency = draw(limits.most_running or _ASSUMED_MOST_RUNNING) if alone and rng.random() < _CROWD_CHANCE else 1
    return Edge(prompt, output, (("concurrency", concurrency),) if concurrency > 1 else ())


def _random_options(space: Space, known: Known, shape: Edge, rng: random.Random) -> list[str]:
    """Return the names of some random options for a request with the lengths in `shape`.

    An option is left out if it does not go with those chosen before it, may be rejected, or would set off a known bug.
    """
    chosen: list[str] = []
    for name in rng.sample(sorted(space.options), min(rng.randint(0, _MOST_IN_A_REQUEST), len(space.options))):
        goals = [(name,), *(pair_of(name, other) for other in chosen)]
        if all(map(known.is_safe, goals)) and parts_if_sendable(space, known, [[*chosen, name]], [shape]):
            chosen.append(name)
    return chosen
