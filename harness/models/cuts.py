"""Proposes smaller versions of a model, as overrides of its config.json. They need dummy weights.

The overrides mean the same to `limits.overridden` and to vLLM's --hf-overrides: a nested config gets only the keys
that change, and any other mapping is given whole. `needs_file` finds the one exception.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.models import layers, taps
from harness.models.limits import model_limits, overridden
from harness.models.sections import nested, resized, section, size, text_section
from harness.releases import facts

_EXPERT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
_PER_TOKEN_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
_MILD_DIVISOR = 4  # the milder cut keeps about a quarter
_MOST_EXPERTS = 2**16  # more is taken for a damaged config


@dataclass(frozen=True)
class Cut:
    """One way to make a server's models smaller."""

    target: dict[str, Any]  # overrides for the target's config; {} if none
    draft: dict[str, Any]  # overrides for the draft's config; {} if none
    label: str  # such as "2 layers" or "8 experts"


def shape_of(config: dict[str, Any]) -> tuple[int | None, int | None]:
    """Return the numbers of layers and of routed experts. Each is None where the config does not give it."""
    _, text = text_section(config)
    return layers.layer_count(text), size(text, *_EXPERT_KEYS)


def layer_cuts(target: dict[str, Any], draft: dict[str, Any] | None, method: str | None, stages: int = 1) -> list[Cut]:
    """Return at most two ways to cut a server's models to fewer layers, the smallest first.

    `target` and `draft` are the two configs, `method` is the speculative method, and `stages` is the pipeline's size.
    A draft that is a whole model is cut along with the target, or alone if the target cannot be cut. A draft that reads
    hidden states from the target's layers (its taps) has those moved to layers that are kept.
    """
    path, text_config = text_section(target)
    draft = draft or {}
    possible = [
        kept for kept in layers.possible_counts(text_config, stages) if kept >= taps.fewest_layers(draft, method)
    ]
    layer_counts = _smallest_and_mild(possible, layers.layer_count(text_config) or 0)
    draft_cuts = _cuts_of_whole_draft(draft, method)
    # Each of `draft_cuts` treats the draft as a model by itself, so it has the draft's overrides in `target`.
    if not layer_counts:
        return [Cut(target={}, draft=cut.target, label=f"{cut.label} in the draft") for cut in draft_cuts]
    # The target's smallest cut goes with the draft's smallest, and its milder cut, if any, with the draft's mildest.
    if draft_cuts:
        draft_changes = [draft_cuts[0].target, draft_cuts[-1].target]
    elif draft and taps.has_taps(draft, method):
        draft_changes = [taps.moved_taps(draft, method, kept) for kept in layer_counts]
    else:
        draft_changes = [{}, {}]
    return [
        Cut(target=nested(path, layers.first_layers(text_config, kept)), draft=changes, label=f"{kept} layers")
        for kept, changes in zip(layer_counts, draft_changes, strict=False)
    ]


def _cuts_of_whole_draft(draft: dict[str, Any], method: str | None) -> list[Cut]:
    """Return the cuts to fewer layers of a draft that is a whole model of its own. Any other draft has none."""
    if draft and method in (None, "draft_model") and not taps.has_taps(draft, method):
        return layer_cuts(target=draft, draft=None, method=None)
    return []


def expert_cuts(target: dict[str, Any], draft: dict[str, Any] | None, ranks: int = 1) -> list[Cut]:
    """Return at most two ways to cut a server's MoE models to fewer experts, the smallest first.

    `target` and `draft` are the two configs. The draft is cut along with the target, or alone if the target cannot be
    cut. Each number of experts is a multiple of `ranks`, so that the GPUs can share them equally.
    """
    target_options, draft_options = _fewer_experts(target, ranks), _fewer_experts(draft or {}, ranks)
    if not target_options:
        return [Cut(target={}, draft=changes, label=f"{kept} experts in the draft") for kept, changes in draft_options]
    draft_changes = [changes for _, changes in draft_options] or [{}]
    # If the draft has only one cut, that goes with both of the target's.
    return [
        Cut(target=changes, draft=draft_changes[min(index, len(draft_changes) - 1)], label=f"{kept} experts")
        for index, (kept, changes) in enumerate(target_options)
    ]


def position_cut(config: dict[str, Any], positions: int) -> dict[str, Any] | None:
    """Return overrides of a model's config that make `positions` its longest length, or None if none are found.

    Two proposals are tried. The first only sets the keys that give a length. The second also changes the RoPE scaling,
    whose factor can multiply the length. One is accepted if every known release of vLLM derives exactly `positions`
    from it, and would not serve more by default.
    """
    path, text_config = text_section(config)
    # A key gives a length if vLLM finds one in a config that has only that key.
    length_keys = tuple(key for key in text_config if model_limits({key: 1}, facts.newest()).length)
    length_changes = resized(text_config, length_keys, positions)
    if (size(text_config, _ORIGINAL_LENGTH_KEY) or 0) > positions:
        length_changes[_ORIGINAL_LENGTH_KEY] = positions
    for changes in (length_changes, _scaled_positions(text_config, length_changes, positions)):
        overrides = nested(path, changes)
        try:
            limits_by_release = {
                model_limits(overridden(config, overrides), release) for release in facts.shipped().values()
            }
        except (OverflowError, TypeError, ValueError):  # RoPE settings that are not finite, or of the wrong type
            return None
        fits_every_release = all(
            limits.length == positions and (limits.default_length or 0) <= positions for limits in limits_by_release
        )
        if overrides and fits_every_release:
            return overrides
    return None


def needs_file(overrides: dict[str, Any]) -> bool:
    """Return True if overrides must be written into config.json, because --hf-overrides cannot set one of them.

    That one is Nemotron-H's `hybrid_override_pattern`, a read-only property in transformers' class for its config. The
    other key for the same thing is read-only in the model's own class, so neither key works for both.
    """
    _, text_overrides = text_section(overrides)
    return "hybrid_override_pattern" in text_overrides


def _scaled_positions(text_config: dict[str, Any], length_changes: dict[str, Any], positions: int) -> dict[str, Any]:
    """Return the overrides that give a model with scaled RoPE a length of `positions`.

    Such a model's length is a base length times RoPE's factor. So the factor is lowered until it divides `positions`,
    and the base is set to the quotient. YaRN and LongRoPE have the base among their RoPE settings, and other types have
    it in the usual keys.
    `length_changes` sets those usual keys to `positions`. It is returned as it is if there is no usable factor.
    """
    rope_key = "rope_scaling" if section(text_config, "rope_scaling") else "rope_parameters"
    rope = section(text_config, rope_key)
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    if not isinstance(factor, int | float) or not 1 <= factor < 2**53 or positions < 1:
        return length_changes
    factor = math.gcd(positions, int(factor))
    # --hf-overrides replace the RoPE settings whole, after transformers has filled in their type and theta.
    # So those must be given again.
    new_rope: dict[str, Any] = {
        name: text_config[name] for name in ("rope_theta", "partial_rotary_factor") if name in text_config
    }
    new_rope |= rope | {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "longrope"):
        return length_changes | {rope_key: new_rope | {_ORIGINAL_LENGTH_KEY: positions // factor}}
    return dict.fromkeys(length_changes, positions // factor) | {rope_key: new_rope}


def _fewer_experts(config: dict[str, Any], ranks: int) -> list[tuple[int, dict[str, Any]]]:
    """Return at most two smaller numbers of experts for a model, the smallest first, each with its overrides.

    Some models route a token to a few groups of experts first. So each number is a multiple of the groups, and also of
    `ranks`, the GPUs that share the experts. The list is empty if the model has no experts to spare.
    """
    path, text_config = text_section(config)
    count, per_token = size(text_config, *_EXPERT_KEYS), size(text_config, *_PER_TOKEN_KEYS)
    if not count or not per_token or count > _MOST_EXPERTS or ranks < 1:
        return []
    groups = size(text_config, "n_group", "num_expert_group") or 1
    groups_per_token = min(size(text_config, "topk_group") or groups, groups)
    # A group's score is the sum of its best two experts, and the chosen groups must hold a token's experts.
    fewest = groups * max(2, math.ceil(per_token / groups_per_token))
    step = math.lcm(groups, ranks)
    possible = [kept for kept in range(step, count, step) if kept >= fewest]
    return [
        (kept, nested(path, resized(text_config, _EXPERT_KEYS, kept))) for kept in _smallest_and_mild(possible, count)
    ]


def _smallest_and_mild(possible: Sequence[int], uncut: int) -> list[int]:
    """Return the smallest of the `possible` sizes, which are in rising order, and then a milder cut if there is one.

    That is the first that is at least twice the smallest, and from a quarter to a half of the `uncut` size.
    """
    if not possible:
        return []
    mild = (kept for kept in possible if max(2 * possible[0], uncut // _MILD_DIVISOR) <= kept <= uncut // 2)
    return [possible[0], *list(mild)[:1]]
