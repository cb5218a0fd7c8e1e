"""Triggers: the traffic that sets off a known bug, which the rest of a hunt keeps out.

A trigger starts as narrow as what was seen, so that it hides no other bug. It grows each time that its bug comes again.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import gcd

from harness.commands.hunt.options import Settings
from harness.records.hunt import Span, Trigger
from harness.scenario.schema import Point
from harness.scenario.workload import Request, leaves

_DEFAULTS = Request().model_dump(mode="json") | {"api": "completions"}
_CONTENT = {"prompt_tokens", "max_tokens", "prompt", "messages", "extra_body"}
_ONE_WINDOW = 64  # two values this close are taken for parts of one failing range
_SHORTEST_PERIOD = 4


def parts_of(point: Point) -> list[Settings]:
    """Return the settings of each part of a point that sends something."""
    sending = leaves(point.request, point.workload)
    return [
        request.model_dump(mode="json", exclude_defaults=True)
        | {"prompt_tokens": request.longest or 0, "max_tokens": request.generated, "concurrency": workload.concurrency}
        for request, workload in sending
    ]


def options_in(part: Settings) -> set[str]:
    """Return the names of a request's settings that do not have their defaults."""
    own = {key for key, value in part.items() if key not in _CONTENT and value != _DEFAULTS.get(key, value)}
    return own | set(part.get("extra_body", ()))


def sizes_of(part: Settings, parts: Sequence[Settings]) -> dict[str, int]:
    """Return the numbers of one request of a probe that a trigger can name."""
    prompt, output = part.get("prompt_tokens", 0), part.get("max_tokens", 0)
    at_once = sum(each.get("concurrency", 1) * each.get("extra_body", {}).get("n", 1) for each in parts)
    return {"prompt_tokens": prompt, "max_tokens": output, "length": prompt + output, "concurrency": at_once}


def matches(trigger: Trigger, parts: Sequence[Settings]) -> bool:
    """Return True if a probe has all that a trigger names."""
    return any(
        all(span.holds(sizes_of(part, parts)[name]) for name, span in trigger.sizes.items())
        for part in _with_its_options(trigger, parts)
    )


def widened(trigger: Trigger, parts: Sequence[Settings]) -> Trigger | None:
    """Return the trigger grown so that it holds a probe, or None if the probe lacks its options."""

    def misses(sizes: dict[str, int]) -> int:
        return sum(span.distance(sizes[name]) for name, span in trigger.sizes.items())

    sizes = min((sizes_of(part, parts) for part in _with_its_options(trigger, parts)), key=misses, default=None)
    if sizes is None:
        return None
    return trigger.model_copy(
        update={"sizes": {name: _grown(span, sizes[name]) for name, span in trigger.sizes.items()}}
    )


def _with_its_options(trigger: Trigger, parts: Sequence[Settings]) -> Iterator[Settings]:
    """Yield each request that has the options of the trigger's first, while others have those of the rest."""
    options = [options_in(part) for part in parts]
    first, *others = trigger.options
    for index, part in enumerate(parts):
        if not options[index].issuperset(first):
            continue
        # A request that is sent several times at once is its own neighbour.
        neighbours = options if part.get("concurrency", 1) > 1 else [*options[:index], *options[index + 1 :]]
        if any(all(map(set.issuperset, chosen, others)) for chosen in permutations(neighbours, len(others))):
            yield part


def _grown(span: Span, value: int) -> Span:
    """Return a span that also holds a value: as a wider range if that is near, and otherwise as one of a series."""
    if span.holds(value):
        return span
    if span.high is None:
        return span.model_copy(update={"low": value})
    seen = (*(span.seen or (span.low,)), value)
    period = gcd(*(each - value for each in seen))
    if len(seen) > 2 and period >= _SHORTEST_PERIOD:
        return span.model_copy(update={"seen": seen, "period": period})
    if span.distance(value) > max(_ONE_WINDOW, span.high - span.low):
        return span.model_copy(update={"seen": seen})
    # The range is likely to go on past the value, so it grows by as much again.
    return span.model_copy(
        update={"seen": seen, "low": min(span.low, value), "high": max(span.high, 2 * value - span.low)}
    )
