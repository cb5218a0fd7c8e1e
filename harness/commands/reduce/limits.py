"""The steps that scale a server's limits down together with the request, so that 131,072 becomes 512."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import ceil, log
from typing import Any

from harness.commands.reduce.candidate import Candidate, Place, Try, traffic_places
from harness.commands.reduce.model import overriding
from harness.models import cuts
from harness.models.configs import Configs
from harness.models.matches import all_sums, match
from harness.models.rules import Sum
from harness.scenario import axes
from harness.scenario.schema import Point, Server
from harness.scenario.speculative import K
from harness.scenario.workload import leaves

_SMALL_LIMITS = (512, 4096)  # the second is for a model whose KV blocks are longer than the first
_NEAR = 256  # a length within this of the limit keeps its distance from it
_SHORT = 128  # no length is scaled below this
_TEMPLATE_TOKENS = 200
_LENGTHS = {"prompt_tokens", "max_tokens", "shared_prefix"}
_BUDGET = "max-num-batched-tokens"


@dataclass(frozen=True)
class LimitSteps:
    configs: Configs
    resolved: Mapping[str, Any]  # what the run's server made of its settings

    def at_the_edge(self, candidate: Candidate) -> Iterator[Try]:
        """Lower the limit that the request only just reaches."""
        return self._scaled_down(candidate, near=True)

    def further_off(self, candidate: Candidate) -> Iterator[Try]:
        """Lower the limit that is nearest to the request, though it may have nothing to do with the failure."""
        return self._scaled_down(candidate, near=False)

    def fit_length(self, candidate: Candidate) -> Iterator[Try]:
        """Lower max_model_len to the power of two that holds the longest request. It needs less memory."""
        reaches = [_reach(point) for point in (candidate.point, candidate.passing) if point]
        served = self._limits(candidate.point.server).get("served")
        if served and all(reaches):
            length = max(2 ** max(reaches).bit_length(), _SMALL_LIMITS[0])
            if length < served:
                yield f"max_model_len {length}", candidate.changed({("server", "max_model_len"): length})

    def follow_edge(self, old: Candidate, new: Candidate) -> Candidate:
        """Move a case's two sides so that they stay at the limit that they matched.

        For example, a draft that reads k tokens ahead overruns its limit at a longer prompt once k is lower.
        """
        if old.axis not in axes.LENGTH_AXES or not old.passing or abs(new.fails_at - new.passes_at) != 1:
            return new
        before = match(self._sums(old.passing), self._sums(old.point))
        if not before or before.total != before.limit + 1:  # the failing side was not the first past a limit
            return new
        after = next((each for each in self._sums(new.point) if each.rule == before.rule), None)
        # Dropping a setting can raise a limit, and a longer request is no reduction.
        if not after or after.limit > before.limit:
            return new
        shift = after.limit + 1 - after.total
        return new.between(new.passes_at + shift, new.fails_at + shift) or new

    def _sums(self, point: Point) -> list[Sum]:
        """Return a point's sums. Of the run's server, only the sizes that no step changes are used."""
        kept = ["block_size"] if _BUDGET in point.server.args else ["block_size", "max_num_batched_tokens"]
        return all_sums(self.configs, point, {name: self.resolved.get(name) for name in kept})

    def _limits(self, server: Server) -> dict[str, int]:
        """Return the limits that a request can reach, by name."""
        known, draft = self.configs.limits(server), server.draft or {}
        sizes = {
            "draft": known.draft.length if known.draft and "model" in draft else None,
            "target": known.target.length if known.target else None,
            "speculative": draft.get("max_model_len"),
            "budget": server.args.get(_BUDGET) or self.resolved.get("max_num_batched_tokens"),
        }
        limits = {name: size for name, size in sizes.items() if type(size) is int}
        if served := known.served or self.resolved.get("max_model_len"):  # no request reaches a limit above this
            return {name: size for name, size in limits.items() if size < served} | {"served": served}
        return limits

    def _scaled_down(self, candidate: Candidate, *, near: bool) -> Iterator[Try]:
        """Yield the case scaled so that the limit nearest to its request, the anchor, is a small one.

        With `near` this is done only if the request just reaches the anchor, and otherwise only if it does not.
        """
        reach, limits = _reach(candidate.point), self._limits(candidate.point.server)
        if not (reach and limits and candidate.longest_prompt):
            return
        anchor = min(limits.values(), key=lambda limit: abs(log(limit / reach)))
        is_near = abs(anchor - reach) <= _NEAR
        if is_near != near or anchor > 2 * reach:
            return
        for small in (each for each in _SMALL_LIMITS if each < anchor):
            scale = _Scale(anchor, small)
            settings = self._limit_settings(candidate.point.server, limits, scale)
            scaled = _scaled(candidate, settings, scale, near=near) if settings else None
            yield f"a limit of {small} for {anchor}", scaled

    def _limit_settings(self, server: Server, limits: dict[str, int], scale: "_Scale") -> dict[Place, Any] | None:
        """Return the settings that scale the anchor and the limits above it. Return None if one cannot be set."""
        new = {name: scale(size) for name, size in limits.items() if size >= scale.anchor}
        changed = {
            name: cuts.position_cut(config, new[name]) if config and name in new else {}
            for name, config in zip(("target", "draft"), self.configs.of(server), strict=True)
        }
        if changed["target"] is None or changed["draft"] is None:
            return None
        places: dict[str, Place] = {
            "served": ("server", "max_model_len"),
            "speculative": ("server", "speculative", "max_model_len"),
            "budget": ("server", "args", _BUDGET),
        }
        flags = {place: new[name] for name, place in places.items() if name in new}
        return overriding(server, changed["target"], changed["draft"]) | flags


@dataclass(frozen=True)
class _Scale:
    """Maps lengths so that `anchor` becomes `small`. It keeps their order, and their distance if they are near it."""

    anchor: int
    small: int

    def __call__(self, length: int) -> int:
        beyond = length - self.anchor
        if beyond > _NEAR:
            return self.small + _NEAR + ceil((beyond - _NEAR) * self.small / self.anchor)
        if beyond >= -_NEAR:
            return self.small + beyond
        return max(length * (self.small - _NEAR) // (self.anchor - _NEAR), min(length, _SHORT))


def _scaled(candidate: Candidate, settings: dict[Place, Any], scale: _Scale, *, near: bool) -> Candidate | None:
    """Return a case with these settings and with every length scaled."""
    lengths: dict[Place, Any] = {}
    for place, value in traffic_places(candidate.data()):
        if place[-1] in _LENGTHS and value:
            lengths[place] = {end: scale(n) for end, n in value.items()} if isinstance(value, dict) else scale(value)
    axis = candidate.axis or ""
    if axis.rpartition(".")[2] not in _LENGTHS:
        return candidate.changed(settings | lengths)
    if not (scaled := Candidate(candidate.point).changed(settings | lengths)):
        return None
    fails_at, passes_at = scale(candidate.fails_at), scale(candidate.passes_at)
    if passes_at == fails_at or (passes_at < fails_at and not near):
        passes_at = min(fails_at, scale.small) // 2  # the edge does not scale exactly, so it gets a wide berth
    return replace(scaled, axis=axis).between(passes_at, fails_at)


def _reach(point: Point) -> int:
    """Return a bound on the last position that any request of a point reads, or 0 if that is not known."""
    found = 0
    for request, workload in leaves(point.request, point.workload):
        if workload.replay or workload.script:
            return 0
        # No token is shorter than a byte.
        literal = len(json.dumps([request.prompt, request.messages, request.extra_body])) + _TEMPLATE_TOKENS
        turns = (request.turns - 1) * (request.turn_tokens + request.generated + _TEMPLATE_TOKENS)
        found = max(found, (request.longest or literal) + turns + request.generated)
    return found + ((point.server.draft or {}).get(K) or 0)
