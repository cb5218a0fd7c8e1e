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


def layer_count(text: dict[str, Any]) -> int | None:
    """Return the number of layers, or None if the config does not say."""
    patterns = (len(text[key]) for key in _PATTERN_KEYS if isinstance(text.get(key), list | str))
    count = size(text, *_COUNT_KEYS) or next(patterns, 0)
    return count if 0 < count <= _MOST_LAYERS else None


def possible_counts(text: dict[str, Any], stages: int) -> list[int]:
    """Return, in rising order, the smaller layer counts that keep whole periods and every kind of layer."""
    count = layer_count(text)
    if not count or not 0 < stages <= count:
        return []
    columns = list(_kinds(text, count))
    period = _period(text, count)
    step = period * stages
    shared = _shared_layers(text, count)
    return [
        kept
        for kept in range(step, count, step)
        if kept >= max(2, shared + period) and all(_keeps_kinds(column, kept, stages, shared) for column in columns)
    ]


def first_layers(text: dict[str, Any], kept: int) -> dict[str, Any]:
    """Return the overrides that leave only the first `kept` layers."""
    count = layer_count(text) or kept
    changes = resized(text, _COUNT_KEYS, kept)
    changes |= {key: values[:kept] for key, values in _per_layer(text, count).items()}
    changes |= _shortened_indexes(text, kept)
    changes |= {key: min(text[key], kept) for key in ("max_window_layers", *_DENSE_KEYS) if size(text, key)}
    changes |= resized(text, (_SHARED_KV,), _shared_layers(text, count))
    if size(text, "moe_layer_end_index"):
        changes["moe_layer_end_index"] = min(text["moe_layer_end_index"], kept - 1)

    return {key: value for key, value in changes.items() if value != text[key]}


def _shortened_indexes(text: dict[str, Any], kept: int) -> dict[str, Any]:
    """Return the settings that list layers by their index, without the layers after the first `kept`."""
    changes: dict[str, Any] = {}
    for key in _INDEX_KEYS:
        if listed := indexes(text.get(key)):
            changes[key] = [index for index in listed if index < kept]
    if linear := section(text, "linear_attn_config"):  # its layers count from 1
        lists = {key: [n for n in indexes(linear[key]) if n <= kept] for key in _LINEAR_INDEX_KEYS if key in linear}
        changes["linear_attn_config"] = linear | lists
    return changes


def _per_layer(text: dict[str, Any], count: int) -> dict[str, list[Any] | str]:
    """Return the lists and pattern strings that have one entry for each layer."""
    return {
        key: value
        for key, value in text.items()
        if (isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern")))
        and len(value) == count
        and key not in ("architectures", *_INDEX_KEYS)
        and not key.endswith(("token_id", "token_ids", "_layer_ids"))
    }


def _listed_kinds(text: dict[str, Any], count: int) -> Iterator[list[str]]:
    """Yield the kind of every layer, once for each list in the config that tells layers apart."""
    columns: list[Any] = list(_per_layer(text, count).values())
    columns.append(indexes(text.get("compress_ratios"))[:count])  # it also has entries for the MTP layers
    for key in _INDEX_KEYS:
        listed = set(indexes(text.get(key)))
        columns.append([layer in listed for layer in range(count)])
    full = set(indexes(section(text, "linear_attn_config").get("full_attn_layers")))
    columns.append([layer + 1 in full for layer in range(count)])
    for column in columns:
        kinds = [str(value) for value in column]
        if len(kinds) == count and 1 < len(set(kinds)) <= _MOST_KINDS:
            yield kinds


def _kinds(text: dict[str, Any], count: int) -> Iterator[list[str]]:
    """Yield the listed kinds of every layer, and those that follow from a number of leading dense layers."""
    yield from _listed_kinds(text, count)
    if dense := size(text, *_DENSE_KEYS):
        step = size(text, "moe_layer_freq") or 1
        yield ["moe" if layer >= dense and layer % step == 0 else "dense" for layer in range(count)]


def _period(text: dict[str, Any], count: int) -> int:
    """Return the number of layers after which all of the model's regular patterns repeat."""
    periods = [size(text, key) or 1 for key in _PERIOD_KEYS]
    if not text.get("layer_types"):
        family = str(text.get("model_type"))
        periods.append(next((period for name, period in _DEFAULT_PERIODS.items() if family.startswith(name)), 1))
    for kinds in _listed_kinds(text, count):
        # The last layer often breaks the pattern, so it is not compared.
        repeats = (step for step in range(2, count // 2 + 1) if kinds[step:-1] == kinds[: -step - 1])
        periods.append(next(repeats, 1))
    return math.lcm(*periods)


def _shared_layers(text: dict[str, Any], count: int) -> int:
    """Return how many of the last layers of a cut model reuse an earlier layer's KV cache."""
    return min(size(text, _SHARED_KV) or 0, _period(text, count))


def _keeps_kinds(kinds: list[str], kept: int, stages: int, shared: int) -> bool:
    """Return True if every kind keeps a layer with its own cache, and every stage keeps the kinds that all had."""
    everywhere = set.intersection(*_by_stage(kinds, stages))
    complete = set(kinds[: kept - shared]) == set(kinds)
    return complete and all(everywhere <= stage for stage in _by_stage(kinds[:kept], stages))


def _by_stage(kinds: list[str], stages: int) -> list[set[str]]:
    """Return the kinds of layer in each stage of a pipeline, given the kind of every layer."""
    count = len(kinds)
    return [set(kinds[count * stage // stages : count * (stage + 1) // stages]) for stage in range(stages)]
