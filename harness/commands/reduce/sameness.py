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
    """Return one or two cases whose counts and lengths lie between those of a larger and a smaller failing case.

    If these fail too, the two are likely to show one bug. The first has the geometric mean of each size that was
    lowered. If a prompt was shortened, a second lies two thirds of the way up.
    """
    larger_sizes, smaller_sizes = _sizes(larger), _sizes(smaller)
    lowered = {
        place: (smaller_sizes[place], size)
        for place, size in larger_sizes.items()
        if smaller_sizes.get(place, size) < size - 1  # lowered far enough for a value to lie between
    }
    wanted = [{place: max(round(sqrt(low * high)), low + 1) for place, (low, high) in lowered.items()}]
    # A second case costs a boot, and only a prompt's length has room for two bugs to lie far apart.
    if any(map(_is_prompt, lowered)):
        wanted.append({place: (low + 2 * high) // 3 for place, (low, high) in lowered.items()})
    cases = (smaller.changed(_values_for_sizes(larger, sizes)) for sizes in wanted)
    return [case for case in cases if case and case != smaller]


def milder(candidate: Candidate) -> Iterator[Point]:
    """Yield lighter traffic that a failing case's server may serve, the lightest first.

    That is a short plain request, and then the case's own traffic with its prompts cut to ever larger shares.
    """
    point = candidate.point
    if point.request.generated:
        yield Point(server=point.server, request=_PLAIN)
    prompts = {place: size for place, size in _sizes(candidate).items() if _is_prompt(place)}
    if not prompts or point.workload.replay:
        return
    for share in _SHARES:
        sizes = {place: max(int(size * share), 1) for place, size in prompts.items()}
        shorter = candidate.changed(_values_for_sizes(candidate, sizes))
        if shorter and shorter != candidate:
            yield shorter.point


def _is_prompt(place: Place) -> bool:
    return place[-1] in {"prompt", "prompt_tokens"}


def _sizes(candidate: Candidate) -> dict[Place, int]:
    """Return each count and length of a case's traffic, by its path of keys. A literal prompt gives its length."""
    values = {place: value for place, value in traffic_places(candidate.data()) if place[-1] in _SIZES}
    values["request", "prompt_tokens"] = candidate.point.request.longest
    sizes = {place: len(value) if isinstance(value, str | list) else value for place, value in values.items()}
    return {place: size for place, size in sizes.items() if type(size) is int}


def _values_for_sizes(candidate: Candidate, sizes: dict[Place, int]) -> dict[Place, Any]:
    """Return the values that give each place its size. A literal prompt is cut short."""
    return {place: candidate.at(place)[:size] if place[-1] == "prompt" else size for place, size in sizes.items()}
