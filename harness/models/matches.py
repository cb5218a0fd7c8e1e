"""Relates the values of an axis to a server's limits: where to look first, and which limit a boundary lies at.

A wrong hint costs about three passing probes, or two boots on a server axis. So few limits are hints. The others are
only compared with the boundary once it is found, which costs nothing.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import ceil
from typing import Any

from harness.models.capacity import capacity_of, capacity_sums
from harness.models.configs import Configs
from harness.models.rules import Rule, Sum, sums
from harness.scenario.schema import Point

_NEVER_HINTS = {Rule.PROMPT_BLOCK, Rule.BATCH_SIZE, Rule.FULL_LENGTH}
_BLOCKS = {Rule.SEQUENCE_BLOCK, Rule.PROMPT_BLOCK}


def all_sums(configs: Configs, point: Point, resolved: Mapping[str, Any]) -> list[Sum]:
    """Return the sums of the models' limits, and then those of the sizes that the server has `resolved`."""
    limits = configs.limits(point.server, resolved.get("vllm"))
    return [*sums(point, limits), *capacity_sums(point, limits, capacity_of(point.server, limits, resolved))]


def crossings(
    configs: Configs, point_at: Callable[[int], Point], rungs: Sequence[int], resolved: Mapping[str, Any] | None
) -> dict[int, Sum]:
    """Return the values that are worth trying first, in order, each with the sum that is first exceeded there.

    Only rules that hold at the first rung and are broken at the last are considered. `resolved` is what the one server
    of the search says of itself. If it is None, only the models' limits are used.
    """

    @cache
    def exceeded(value: int) -> dict[Rule, Sum]:
        """Return, by rule, the sums that are over their limit at one value of the axis."""
        point = point_at(value)
        found = sums(point, configs.limits(point.server)) if resolved is None else all_sums(configs, point, resolved)
        return {each.rule: each for each in found if each.exceeded and each.rule not in _NEVER_HINTS}

    firsts: dict[int, Sum] = {}
    values = range(rungs[0], rungs[-1] + 1)
    for rule in exceeded(rungs[-1]):
        if rule not in exceeded(rungs[0]):
            first = values[bisect_left(values, True, key=lambda value: rule in exceeded(value))]
            firsts.setdefault(first, exceeded(first)[rule])
    return dict(sorted(firsts.items()))


def match(passing: Sequence[Sum], failing: Sequence[Sum]) -> Sum | None:
    """Return a sum that is exceeded on the failing side of an exact boundary, and not on its passing side."""
    before = {each.rule: each for each in passing if each.exceeded}
    exceeded = [each for each in failing if each.exceeded]
    for each in exceeded:
        if each.rule not in before:
            return each
    # Both sides are over one KV block, but the failing side may be the first to need a further one.
    further_blocks = (_next_block(before[each.rule], each) for each in exceeded if each.rule in _BLOCKS)
    return next(filter(None, further_blocks), None)


def _next_block(passing: Sum, failing: Sum) -> Sum | None:
    """Return the failing sum against a whole number of blocks, if it has just begun one more block than the passing.

    A block size that is a power of two never matches here, since it divides most round numbers. vLLM chooses other
    sizes for hybrid models, and those have hundreds of tokens.
    """
    size = failing.limit
    full = ceil(passing.total / size)
    if size.bit_count() == 1 or size != passing.limit or failing.total <= full * size:
        return None
    return replace(failing, limit=full * size, limit_name=f"the {{}} tokens of {full} KV blocks of {size}")
