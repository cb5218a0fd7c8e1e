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
_KV_BLOCK_RULES = {Rule.SEQUENCE_BLOCK, Rule.PROMPT_BLOCK}


def all_sums(configs: Configs, point: Point, resolved: Mapping[str, Any]) -> list[Sum]:
    """Return the sums of the models' limits, and then those of the sizes that the server has `resolved`."""
    limits = configs.limits(point.server, resolved.get("vllm"))
    return [*sums(point, limits), *capacity_sums(point, limits, capacity_of(point.server, limits, resolved))]


def crossings(
    configs: Configs, point_at: Callable[[int], Point], rungs: Sequence[int], resolved: Mapping[str, Any] | None
) -> dict[int, Sum]:
    """Return the values of an axis at which a limit is first exceeded, in rising order, each with that limit's sum.

    Bugs often start there, so a search tries them first. `rungs` are the axis's planned values, in rising order, and
    `point_at` gives the settings for a value. Only limits that hold at the first rung and are exceeded at the last
    count.
    `resolved` has the settings that the search's one server reported. If it is None, only the models' limits are used,
    and not the server's sizes.
    """

    @cache
    def exceeded(value: int) -> dict[Rule, Sum]:
        """Return, by rule, the sums that are over their limit at one value of the axis."""
        point = point_at(value)
        point_sums = (
            sums(point, configs.limits(point.server)) if resolved is None else all_sums(configs, point, resolved)
        )
        return {each.rule: each for each in point_sums if each.exceeded and each.rule not in _NEVER_HINTS}

    sum_by_value: dict[int, Sum] = {}
    values = range(rungs[0], rungs[-1] + 1)
    for rule in exceeded(rungs[-1]):
        if rule not in exceeded(rungs[0]):
            first = values[bisect_left(values, True, key=lambda value: rule in exceeded(value))]
            sum_by_value.setdefault(first, exceeded(first)[rule])
    return dict(sorted(sum_by_value.items()))


def match(passing: Sequence[Sum], failing: Sequence[Sum]) -> Sum | None:
    """Return the sum whose limit lies exactly at a boundary that a search found, or None if no limit does.

    A `Sum` compares some numbers with a limit of the server. `passing` has the sums at the last value that passed, and
    `failing` those at the first that failed. A match is exceeded only in `failing`.
    """
    exceeded_when_passing = {candidate.rule: candidate for candidate in passing if candidate.exceeded}
    exceeded_when_failing = [candidate for candidate in failing if candidate.exceeded]
    for candidate in exceeded_when_failing:
        if candidate.rule not in exceeded_when_passing:
            return candidate
    # Both sides are over one KV block, but the failing side may be the first to need a further one.
    further_blocks = (
        _next_block(exceeded_when_passing[candidate.rule], candidate)
        for candidate in exceeded_when_failing
        if candidate.rule in _KV_BLOCK_RULES
    )
    return next(filter(None, further_blocks), None)


def _next_block(passing: Sum, failing: Sum) -> Sum | None:
    """If `failing` needs more KV blocks than `passing`, return it with the tokens of those fewer blocks as its limit.

    Both sums count a request's tokens, on the two sides of a boundary, and have the size of one block as their limit.
    A block size that is a power of two gives None, since it divides most round numbers and would match by chance. vLLM
    chooses other sizes for hybrid models, and those have hundreds of tokens.
    """
    block_size = failing.limit
    blocks = ceil(passing.total / block_size)
    is_power_of_two = block_size.bit_count() == 1
    if is_power_of_two or block_size != passing.limit or failing.total <= blocks * block_size:
        return None
    return replace(
        failing, limit=blocks * block_size, limit_name=f"the {{}} tokens of {blocks} KV blocks of {block_size}"
    )
