"""The cases that show a smaller case to be the same bug, where its log cannot and it has no passing side.

Many bugs end in the same illegal access. If a shorter request has this one, so have the lengths in between. If a
smaller server has this one, it still serves what the original served.
"""

from collections.abc import Iterator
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
    near = {place: max(round((low * high) ** 0.5), low + 1) for place, (low, high) in lowered.items()}
    # A second value costs a boot, and only a prompt's length has room for two bugs to lie far apart.
    far = {place: (low + 2 * high) // 3 for place, (low, high) in lowered.items()}
    wanted = [near, far] if any(str(place[-1]).startswith("prompt") for place in lowered) else [near]
    found = (smaller.changed({place: _cut(larger, place, size) for place, size in each.items()}) for each in wanted)
    return [each for each in found if each and each != smaller]


def milder(candidate: Candidate) -> Iterator[Point]:
    """Yield traffic that a case's server may serve, from a plain request up to nearly the case's own prompt."""
    point = candidate.point
    if point.request.generated:
        yield Point(server=point.server, request=_PLAIN)
    prompts = {place: size for place, size in _sizes(candidate).items() if str(place[-1]).startswith("prompt")}
    for share in _SHARES if prompts and not point.workload.replay else ():
        sizes = {place: _cut(candidate, place, max(int(size * share), 1)) for place, size in prompts.items()}
        if (shorter := candidate.changed(sizes)) and shorter != candidate:
            yield shorter.point


def _sizes(candidate: Candidate) -> dict[Place, int]:
    """Return each count and length of a case's traffic."""
    found = {place: value for place, value in traffic_places(candidate.data()) if place[-1] in _SIZES}
    found["request", "prompt_tokens"] = candidate.point.request.longest
    sizes = {place: len(value) if isinstance(value, str | list) else value for place, value in found.items()}
    return {place: size for place, size in sizes.items() if type(size) is int}


def _cut(candidate: Candidate, place: Place, size: int) -> Any:
    """Return the value that gives a place this size."""
    return candidate.at(place)[:size] if place[-1] == "prompt" else size
