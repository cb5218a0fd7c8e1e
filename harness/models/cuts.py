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
_ORIGINAL = "original_max_position_embeddings"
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
    """Return at most two cuts to fewer layers, the boldest first. `stages` is the size of the pipeline."""
    path, text = text_section(target)
    draft = draft or {}
    possible = [kept for kept in layers.possible_counts(text, stages) if kept >= taps.fewest_layers(draft, method)]
    counts = _bold_and_mild(possible, layers.layer_count(text) or 0)
    draft_cuts = _cuts_of_whole_draft(draft, method)
    if not counts:
        return [Cut({}, cut.target, f"{cut.label} in the draft") for cut in draft_cuts]
    if draft_cuts:
        draft_changes = [draft_cuts[0].target, draft_cuts[-1].target]
    elif draft and taps.has_taps(draft, method):
        draft_changes = [taps.moved_taps(draft, method, kept) for kept in counts]
    else:
        draft_changes = [{}, {}]
    return [
        Cut(nested(path, layers.first_layers(text, kept)), changes, f"{kept} layers")
        for kept, changes in zip(counts, draft_changes, strict=False)
    ]


def _cuts_of_whole_draft(draft: dict[str, Any], method: str | None) -> list[Cut]:
    """Return the cuts to fewer layers of a draft that is a whole model of its own. Any other draft has none."""
    if draft and method in (None, "draft_model") and not taps.has_taps(draft, method):
        return layer_cuts(draft, None, None)
    return []


def expert_cuts(target: dict[str, Any], draft: dict[str, Any] | None, ranks: int = 1) -> list[Cut]:
    """Return at most two cuts to fewer experts, the boldest first. Each number of experts divides by `ranks`."""
    own, drafts = _fewer_experts(target, ranks), _fewer_experts(draft or {}, ranks)
    if not own:
        return [Cut({}, changes, f"{kept} experts in the draft") for kept, changes in drafts]
    return [
        Cut(changes, drafts[min(index, len(drafts) - 1)][1] if drafts else {}, f"{kept} experts")
        for index, (kept, changes) in enumerate(own)
    ]


def position_cut(config: dict[str, Any], positions: int) -> dict[str, Any] | None:
    """Return the overrides that make `positions` the model's limit in every release, or None if there are none."""
    path, text = text_section(config)
    # The first proposal leaves RoPE as it is. The second is for a model whose limit is multiplied by RoPE's factor.
    plain = resized(text, tuple(key for key in text if model_limits({key: 1}, facts.newest()).length), positions)
    if (size(text, _ORIGINAL) or 0) > positions:
        plain[_ORIGINAL] = positions
    for changes in (plain, _scaled_positions(text, plain, positions)):
        overrides = nested(path, changes)
        try:
            derived = {model_limits(overridden(config, overrides), each) for each in facts.shipped().values()}
        except (OverflowError, TypeError, ValueError):  # RoPE settings that are not finite, or of the wrong type
            return None
        if overrides and all(each.length == positions >= (each.default_length or 0) for each in derived):
            return overrides
    return None


def needs_file(overrides: dict[str, Any]) -> bool:
    """Return True if overrides must be written into config.json, because --hf-overrides cannot set one of them."""
    # In transformers' class for Nemotron-H this is a read-only property. In the model's own class, its alternative is.
    return "hybrid_override_pattern" in text_section(overrides)[1]


def _scaled_positions(text: dict[str, Any], plain: dict[str, Any], positions: int) -> dict[str, Any]:
    """Return `plain` with the changes that scaled RoPE needs. A factor that does not divide the limit is lowered."""
    key = "rope_scaling" if section(text, "rope_scaling") else "rope_parameters"
    rope = section(text, key)
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    if not isinstance(factor, int | float) or not 1 <= factor < 2**53 or positions < 1:
        return plain
    factor = math.gcd(positions, int(factor))
    # --hf-overrides replace these settings after transformers has filled in their type and base.
    whole: dict[str, Any] = {name: text[name] for name in ("rope_theta", "partial_rotary_factor") if name in text}
    whole |= rope | {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "longrope"):
        return plain | {key: whole | {_ORIGINAL: positions // factor}}
    return dict.fromkeys(plain, positions // factor) | {key: whole}


def _fewer_experts(config: dict[str, Any], ranks: int) -> list[tuple[int, dict[str, Any]]]:
    """Return at most two smaller numbers of experts, each with its overrides."""
    path, text = text_section(config)
    count, per_token = size(text, *_EXPERT_KEYS), size(text, *_PER_TOKEN_KEYS)
    if not count or not per_token or count > _MOST_EXPERTS or ranks < 1:
        return []
    groups = size(text, "n_group", "num_expert_group") or 1
    chosen = min(size(text, "topk_group") or groups, groups)
    # A group's score is the sum of its best two experts, and the chosen groups must hold a token's experts.
    fewest = groups * max(2, math.ceil(per_token / chosen))
    step = math.lcm(groups, ranks)
    possible = [kept for kept in range(step, count, step) if kept >= fewest]
    return [(kept, nested(path, resized(text, _EXPERT_KEYS, kept))) for kept in _bold_and_mild(possible, count)]


def _bold_and_mild(possible: Sequence[int], whole: int) -> list[int]:
    """Return the smallest possible size, and a milder one: the first from a quarter of the whole to a half."""
    if not possible:
        return []
    mild = (kept for kept in possible if max(2 * possible[0], whole // _MILD_DIVISOR) <= kept <= whole // 2)
    return [possible[0], *list(mild)[:1]]
