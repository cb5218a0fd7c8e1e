"""The cases that show a smaller case to be the same bug, where its log cannot and it has no passing side.

Many bugs end in the same illegal access. If a shorter request has this one, so have the lengths in between. If a
smaller server has this one, it still serves what the original served.
"""

from collections.abc import Iterator
from math import sqrt
from typing import Any

from harness.commands.reduce.candidate import Candidate, Place, traffic_places
from harness.scenario.schema import Point
from harness.scenario.workload import Request

_SIZES = {"requests", "concurrency", "prompt_tokens", "max_tokens", "turns", "prompt"}
_PLAIN = Request(prompt_tokens=16, max_tokens=1)
_SHARES = (1 / 16, 1 / 2, 7 / 8)  # of the failing prompt's length


def between(larger: Candidate, smaller: Candidate) -> list[Candidate]:
    """Return cases whose sizes lie between those of two, the one nearer to the smaller first."""
    old, new = _sizes(larger), _sizes(smaller)
    lowered = {place: (new[place], size) for place, size in old.items() if new.get(place, size) < size - 1}
    wanted = [{place: max(round(sqrt(low * high)), low + 1) for place, (low, high) in lowered.items()}]
    # A second case costs a boot, and only a prompt's length has room for two bugs to lie far apart.
    if any(map(_is_prompt, lowered)):
        wanted.append({place: (low + 2 * high) // 3 for place, (low, high) in lowered.items()})
    cases = (smaller.changed(_cut(larger, sizes)) for sizes in wanted)
    return [case for case in cases if case and case != smaller]


def milder(candidate: Candidate) -> Iterator[Point]:
    """Yield traffic that a case's server may serve, from a plain request up to nearly the case's own prompt."""
    point = candidate.point
    if point.request.generated:
        yield Point(server=point.server, request=_PLAIN)
    prompts = {place: size for place, size in _sizes(candidate).items() if _is_prompt(place)}
    if not prompts or point.workload.replay:
        return
    for share in _SHARES:
        sizes = {place: max(int(size * share), 1) for place, size in prompts.items()}
        shorter = candidate.changed(_cut(candidate, sizes))
        if shorter and shorter != candidate:
            yield shorter.point


def _is_prompt(place: Place) -> bool:
    return place[-1] in {"prompt", "prompt_tokens"}


def _sizes(candidate: Candidate) -> dict[Place, int]:
    """Return each count and length of a case's traffic."""
    found = {place: value for place, value in traffic_places(candidate.data()) if place[-1] in _SIZES}
    found["request", "prompt_tokens"] = candidate.point.request.longest
    sizes = {place: len(value) if isinstance(value, str | list) else value for place, value in found.items()}
    return {place: size for place, size in sizes.items() if type(size) is int}


def _cut(candidate: Candidate, sizes: dict[Place, int]) -> dict[Place, Any]:
    """Return the values that give each place its size. A literal prompt is cut short."""
    return {place: candidate.at(place)[:size] if place[-1] == "prompt" else size for place, size in sizes.items()}
