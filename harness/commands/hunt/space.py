"""What a hunt can send to one server, and the goals that cover it.

A feature is an option or an edge. A goal is a feature alone, two in one request, or two options in unlike requests of
one batch. A probe is a list of requests that are sent at once, each given by the names of its features.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import combinations, product
from typing import Any

from harness.commands.hunt import options
from harness.commands.hunt.edges import SHORT_OUTPUT, Edge, Limits, edges
from harness.commands.hunt.options import Option, Settings, merged
from harness.scenario.lengths import Lengths, number
from harness.scenario.schema import Point

Goal = tuple[str, ...]
Features = Sequence[Sequence[str]]  # of each request of a probe

BESIDE = "beside"  # starts a goal whose two options are in different requests
PLAIN: Goal = ()  # a short request with no option
_SHORT_PROMPT, _BATCH_OUTPUT = 32, 32
_CHECKED_PROMPT, _CHECKED_OUTPUT = 200, 32  # a check of the output needs room for its question and its answer
_MOST_IN_A_BATCH = 8
_DECODE_PRICE = 20  # a generated token takes about as long as so many of a prompt


def goals_of(features: Features) -> set[Goal]:
    """Return the goals that a probe covers if it is served."""
    found: set[Goal] = {PLAIN}
    for names in features:
        found |= {(name,) for name in names} | set(combinations(sorted(names), 2))
    for one, other in combinations(map(set, features), 2):
        found |= {(BESIDE, *sorted(pair)) for pair in product(one - other, other - one)}
    return found


class Space:
    """The features that fit a server and a scenario. What the scenario's `request` sets is in every request."""

    def __init__(self, limits: Limits, point: Point, given: Iterable[str], *, generates: bool) -> None:
        """`given` has the keys that the scenario's `request` sets."""
        self.limits, self.generates, self._point = limits, generates, point
        self._checked = bool(point.checks.model_dump(exclude_defaults=True))
        fixed = point.request.model_dump(mode="json", include=set(given))
        fixed = {key: value for key, value in fixed.items() if value is not None or key == "temperature"}
        self._fixed = {key: value for key, value in fixed.items() if key not in {"prompt_tokens", "max_tokens"}}
        self._fixed |= {} if generates else {"api": "embeddings"}
        self._fixed |= (
            {"api": "chat"}
            if point.request.messages
            else {"api": "completions"}
            if point.request.prompt and generates
            else {}
        )
        self._output = fixed.get("max_tokens")
        known = (self._fitted(each) for each in (options.GENERATION if generates else options.EMBEDDINGS))
        self.options = {each.name: each for each in known if each}
        shapes = (self._allowed(each) for each in edges(limits, generates=generates))
        self.edges = {each.name: each for each in shapes if each and self._request([], each) is not None}
        self.most_in_a_batch = min(limits.most_running or _MOST_IN_A_BATCH, _MOST_IN_A_BATCH)
        self.largest_batch = max((each.settings.get("concurrency", 1) for each in self.edges.values()), default=1)
        self.smallest = cache(lambda goal: self.parts(self.alone(goal)) or [])  # the requests that cover one goal

    @cached_property
    def goals(self) -> list[Goal]:
        """All the goals: each feature alone and then the pairs, the cheapest first."""
        singles = [(name,) for name in (*self.options, *self.edges)]
        pairs = [tuple(sorted(pair)) for pair in (*combinations(self.options, 2), *product(self.options, self.edges))]
        beside = [(BESIDE, *sorted(pair)) for pair in combinations(self.options, 2) if self.most_in_a_batch > 1]
        return [PLAIN, *self._by_price(singles), *self._by_price([*pairs, *beside])]

    def _by_price(self, goals: Sequence[Goal]) -> list[Goal]:
        return sorted((goal for goal in goals if self.smallest(goal)), key=self.price)

    @staticmethod
    def alone(goal: Goal) -> list[list[str]]:
        """Return the smallest probe that covers a goal."""
        return [[name] for name in goal[1:]] if goal[:1] == (BESIDE,) else [list(goal)]

    def price(self, goal: Goal) -> int:
        """Return roughly what a goal's edge costs, in prompt tokens. Options are taken to be free."""
        edge = next((self.edges[name] for name in goal if name in self.edges), None)
        if edge is None:
            return 0
        count = max(edge.settings.get(key, 1) for key in ("requests", "concurrency"))
        return int(count * ((edge.prompt or _SHORT_PROMPT) + _DECODE_PRICE * edge.output))

    def parts(self, features: Features, shapes: Sequence[Edge] = ()) -> list[Settings] | None:
        """Return the settings of each request of a probe, or None if some features do not go together.

        `shapes` gives each request an edge that is none of the space's own.
        """
        found, usual = [], Edge(None, _BATCH_OUTPUT if len(features) > 1 else SHORT_OUTPUT)
        for index, names in enumerate(features):
            own = next((self.edges[name] for name in names if name in self.edges), usual)
            edge = self._allowed(shapes[index]) if shapes else own
            chosen = [self.options[name] for name in names if name in self.options]
            part = self._request(chosen, edge) if edge else None
            if part is None:
                return None
            found.append(part)
        return found

    def point(self, parts: Sequence[Settings]) -> Point:
        """Return the point that sends these requests at once."""
        return point_with(self._point, traffic_of(parts))

    def random_prompt(self, output: int, draw: Callable[[int], int]) -> int | None:
        """Return a length that the scenario allows, or None if its prompt is literal. `draw(n)` gives 1 to n."""
        low, high = self._prompt_range(output)
        return None if self._point.request.is_literal or high < low else low - 1 + draw(high - low + 1)

    def _fitted(self, option: Option) -> Option | None:
        """Return an option under the scenario's own settings, or None if nothing of it is left."""
        if self._checked and option.alters_output:
            return None
        settings = {
            key: value for key, value in option.settings.items() if key != "temperature" or key not in self._fixed
        }
        differs = merged(self._fixed, settings) not in (None, self._fixed)
        return replace(option, settings=settings) if differs else None

    def _allowed(self, edge: Edge) -> Edge | None:
        """Return an edge under the scenario's own lengths, or None if they rule it out."""
        request, output = self._point.request, self._output or edge.output
        if request.is_literal:
            return None if edge.prompt else replace(edge, output=output)
        low, high = self._prompt_range(output)
        return replace(edge, output=output) if edge.prompt is None or low <= edge.prompt <= high else None

    def _prompt_range(self, output: int) -> tuple[int, int]:
        given, longest = self._point.request.prompt_tokens, self.limits.served - output
        if given is None:
            return 1, longest
        low, high = (given.min, given.max) if isinstance(given, Lengths) else (given, given)
        return number(low, longest), min(number(high, longest), longest)

    def _request(self, chosen: Sequence[Option], edge: Edge) -> Settings | None:
        """Return the settings of one request, or None if its options and its edge do not go together."""
        groups = [each.group for each in chosen if each.group]
        found = merged(self._fixed, edge.settings, *(each.settings for each in chosen))
        output = self._output or max(edge.output, _CHECKED_OUTPUT if self._checked else 0) if self.generates else 0
        too_short = any(output < each.least_output for each in chosen) and self.generates
        if found is None or len(groups) > len(set(groups)) or too_short or output <= found.get("hang_up_after", -1):
            return None
        if self._checked and "hang_up_after" in found:
            return None
        found |= {"max_tokens": output} if self.generates else {}
        if self._point.request.is_literal:
            return found
        low, high = self._prompt_range(output)
        least = max([low, _CHECKED_PROMPT if self._checked else 1, *(each.least_prompt for each in chosen)])
        least = max(least, self._least_for_api())
        prompt = edge.prompt or max(min(_SHORT_PROMPT, high), least)
        return found | {"prompt_tokens": prompt} if least <= prompt <= high else None

    def _least_for_api(self) -> int:
        """Return the shortest prompt that the scenario's own choice of API allows."""
        is_open = self._point.request.prompt_tokens is None
        return options.TEMPLATE if is_open and self._fixed.get("api") == "chat" else 1


def traffic_of(parts: Sequence[Settings]) -> dict[str, Any]:
    """Return the `request` and `workload` blocks that send these requests at once."""
    if len(parts) > 1:
        return {"request": {}, "workload": {"mix": list(parts)}}
    workload = {key: value for key, value in parts[0].items() if key in {"requests", "concurrency"}}
    return {"request": {key: value for key, value in parts[0].items() if key not in workload}, "workload": workload}


def point_with(point: Point, traffic: dict[str, Any]) -> Point:
    """Return a point's server and checks with other traffic."""
    return Point.model_validate({"server": point.server, "checks": point.checks, **traffic})


def names_in(goal: Goal) -> Iterator[str]:
    """Yield the features of a goal."""
    return (name for name in goal if name != BESIDE)
