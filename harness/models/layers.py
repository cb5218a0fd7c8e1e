"""Says how many of a model's layers can be kept, and which settings must change with that number.

A cut always keeps the first layers. A config class derives some per-layer lists before --hf-overrides are applied,
and those lists stay right only if no layer changes its index.
"""

import math
from collections.abc import Iterator
from typing import Any

from harness.models.sections import indexes, resized, section, size

_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_PATTERN_KEYS = ("hybrid_override_pattern", "layers_block_type", "layer_types")
_INDEX_KEYS = (
    "mlp_only_layers",
    "moe_layers",
    "full_attn_idxs",
    "full_attention_layers",
    "attn_layer_indices",
    "cross_attention_layers",
    "hybrid_layer_ids",
    "local_layer_ids",
)
_LINEAR_INDEX_KEYS = ("kda_layers", "full_attn_layers")  # in linear_attn_config, where layers count from 1
_DENSE_KEYS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_PERIOD_KEYS = (
    "full_attention_interval",
    "sliding_window_pattern",
    "_sliding_window_pattern",
    "global_attn_every_n_layers",
    "no_rope_layer_interval",
    "layer_group_size",
    "attn_layer_period",
    "expert_layer_period",
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_freq",
    "moe_layer_interval",
)
# The period that a config class assumes, by the start of its model_type, where config.json gives no layer_types.
_DEFAULT_PERIODS = {"gemma3n": 5, "gemma3": 6, "gemma4": 6, "llama4": 4, "qwen3_next": 4, "qwen3_5": 4, "cohere2": 4}
_SHARED_KV = "num_kv_shared_layers"
_MOST_LAYERS = 1024  # more is taken for a damaged config
_MOST_KINDS = 4  # a per-layer list with more distinct values holds measures, not kinds of layer


def layer_count(text_config: dict[str, Any]) -> int | None:
    """Return the number of layers, from its key or else the length of a per-layer list. Return None if unknown."""
    list_lengths = (len(text_config[key]) for key in _PATTERN_KEYS if isinstance(text_config.get(key), list | str))
    count = size(text_config, *_COUNT_KEYS) or next(list_lengths, 0)
    return count if 0 < count <= _MOST_LAYERS else None


def possible_counts(text_config: dict[str, Any], stages: int) -> list[int]:
    """Return, in rising order, the numbers of layers to which a model can be cut by keeping its first layers.

    Each of the pipeline's `stages` must get whole periods, a period being the run of layers after which the model's
    pattern repeats. Every kind of layer, such as sliding or full attention, must stay. And a whole period must come
    before the last layers that reuse an earlier layer's KV cache. No cut has fewer than two layers.
    """
    count = layer_count(text_config)
    if not count or not 0 < stages <= count:
        return []
    kind_lists = list(_layer_kinds(text_config, count))
    period = _period(text_config, count)
    step = period * stages
    sharing_cache = _shared_layers(text_config, count)
    return [
        kept
        for kept in range(step, count, step)
        if kept >= max(2, sharing_cache + period)
        and all(_keeps_kinds(kinds, kept, stages, sharing_cache) for kinds in kind_lists)
    ]


def fewest_of_every_kind(text_config: dict[str, Any]) -> int | None:
    """Return how many of a model's first layers have every kind of layer among them. None if its layers are unknown."""
    if not (count := layer_count(text_config)):
        return None
    return 1 + max((kinds.index(kind) for kinds in _layer_kinds(text_config, count) for kind in kinds), default=0)


def first_layers(text_config: dict[str, Any], kept: int) -> dict[str, Any]:
    """Return the overrides of a model's config that leave only its first `kept` layers.

    They set the count, shorten each per-layer list, and lower each setting that names or counts layers. A value that
    stays the same is left out.
    """
    count = layer_count(text_config) or kept
    changes = resized(text_config, _COUNT_KEYS, kept)
    changes |= {key: values[:kept] for key, values in _per_layer_settings(text_config, count).items()}
    changes |= _shortened_indexes(text_config, kept)
    changes |= {
        key: min(text_config[key], kept) for key in ("max_window_layers", *_DENSE_KEYS) if size(text_config, key)
    }
    # Of the last layers that reuse an earlier layer's KV cache, at most one period of the model's pattern stays.
    changes |= resized(text_config, (_SHARED_KV,), _shared_layers(text_config, count))
    if size(text_config, "moe_layer_end_index"):  # an index, and not a count, so at most `kept - 1`
        changes["moe_layer_end_index"] = min(text_config["moe_layer_end_index"], kept - 1)

    return {key: value for key, value in changes.items() if value != text_config[key]}


def _shortened_indexes(text_config: dict[str, Any], kept: int) -> dict[str, Any]:
    """Return the settings that list layers by their index, without the layers after the first `kept`."""
    changes: dict[str, Any] = {}
    for key in _INDEX_KEYS:
        if listed := indexes(text_config.get(key)):
            changes[key] = [index for index in listed if index < kept]
    if linear := section(text_config, "linear_attn_config"):  # its layers count from 1
        lists = {
            key: [number for number in indexes(linear[key]) if number <= kept]
            for key in _LINEAR_INDEX_KEYS
            if key in linear
        }
        changes["linear_attn_config"] = linear | lists
    return changes


def _per_layer_settings(text_config: dict[str, Any], count: int) -> dict[str, list[Any] | str]:
    """Return the config's lists and pattern strings that have one entry for each of the `count` layers.

    Lists of architectures, token ids or layer indexes are left out, since they have that length only by chance.
    """
    return {
        key: value
        for key, value in text_config.items()
        if (isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern")))
        and len(value) == count
        and key not in ("architectures", *_INDEX_KEYS)
        and not key.endswith(("token_id", "token_ids", "_layer_ids"))
    }


def _listed_layer_kinds(text_config: dict[str, Any], count: int) -> Iterator[list[str]]:
    """Yield a list with the kind of each of the `count` layers, for each setting that tells layers apart.

    A per-layer setting gives its values as the kinds. A list of layer indexes gives two kinds: in it, or not. A list
    with only one kind is skipped, and so is one with many, which holds sizes and not kinds.
    """
    candidates: list[Any] = list(_per_layer_settings(text_config, count).values())
    candidates.append(indexes(text_config.get("compress_ratios"))[:count])  # it also has entries for the MTP layers
    for key in _INDEX_KEYS:
        listed = set(indexes(text_config.get(key)))
        candidates.append([layer in listed for layer in range(count)])
    full_attention = set(indexes(section(text_config, "linear_attn_config").get("full_attn_layers")))
    candidates.append([layer + 1 in full_attention for layer in range(count)])  # these count from 1
    for values in candidates:
        kinds = [str(value) for value in values]
        if len(kinds) == count and 1 < len(set(kinds)) <= _MOST_KINDS:
            yield kinds


def _layer_kinds(text_config: dict[str, Any], count: int) -> Iterator[list[str]]:
    """Yield a list with the kind of each of the `count` layers, for each way in which the layers differ.

    Most are listed in the config. One more, dense or MoE, follows from its number of leading dense layers.
    """
    yield from _listed_layer_kinds(text_config, count)
    if leading_dense := size(text_config, *_DENSE_KEYS):
        moe_interval = size(text_config, "moe_layer_freq") or 1
        yield ["moe" if layer >= leading_dense and layer % moe_interval == 0 else "dense" for layer in range(count)]


def _period(text_config: dict[str, Any], count: int) -> int:
    """Return the number of layers after which all the regular patterns in a model of `count` layers repeat.

    That is the least common multiple of the intervals in the config, of the one that the model's family assumes if the
    config lists no layer types, and of the shortest repeat in each per-layer list.
    """
    periods = [size(text_config, key) or 1 for key in _PERIOD_KEYS]
    if not text_config.get("layer_types"):
        family = str(text_config.get("model_type"))
        periods.append(next((period for name, period in _DEFAULT_PERIODS.items() if family.startswith(name)), 1))
    for kinds in _listed_layer_kinds(text_config, count):
        # The last layer often breaks the pattern, so it is not compared.
        # A list repeats after `step` layers if it equals itself shifted by that many.
        repeats = (step for step in range(2, count // 2 + 1) if kinds[step:-1] == kinds[: -step - 1])
        periods.append(next(repeats, 1))
    return math.lcm(*periods)


def _shared_layers(text_config: dict[str, Any], count: int) -> int:
    """Return how many of the last layers of a cut model reuse an earlier layer's KV cache."""
    return min(size(text_config, _SHARED_KV) or 0, _period(text_config, count))


def _keeps_kinds(kinds: list[str], kept: int, stages: int, shared: int) -> bool:
    """Return True if cutting a model to its first `kept` layers loses no kind of layer. `kinds` has each layer's.

    The last `shared` of the kept layers reuse an earlier layer's KV cache, so each kind must occur before them. And a
    kind that all of the pipeline's `stages` had must still be in all of them.
    """
    in_every_stage = set.intersection(*_kinds_by_stage(kinds, stages))
    keeps_every_kind = set(kinds[: kept - shared]) == set(kinds)
    return keeps_every_kind and all(in_every_stage <= stage for stage in _kinds_by_stage(kinds[:kept], stages))


def _kinds_by_stage(kinds: list[str], stages: int) -> list[set[str]]:
    """Return the kinds of layer in each stage of a pipeline, given the kind of every layer."""
    count = len(kinds)
    return [set(kinds[count * stage // stages : count * (stage + 1) // stages]) for stage in range(stages)]
