"""Derives a model's limits from its config.json, in the same way as vLLM."""

from dataclasses import dataclass
from typing import Any

from harness.releases.facts import Behaviour, Facts

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_UNSCALED_ROPE = {"su", "longrope", "llama3"}
_YARN = {"yarn", "deepseek_yarn", "deepseek_llama_scaling"}


@dataclass(frozen=True)
class ModelLimits:
    """The lengths and dimensions of one model that restrict how it can be served."""

    length: int | None  # the longest that vLLM allows; None where the config does not say
    default_length: int | None  # what vLLM serves without --max-model-len
    source: str  # how the length was derived
    heads: int | None
    kv_heads: int | None
    n_predict: int | None  # a larger k must be a multiple of this
    block_size: int | None  # of a DFlash draft


def model_limits(config: dict[str, Any], release: Facts, *, without_sliding_window: bool = False) -> ModelLimits:
    """Return the limits that a release of vLLM derives from a config."""
    # A checkpoint in the speculators format keeps its dimensions under the second key.
    text = _section(config, "text_config") or _section(config, "transformer_layer_config") or config
    given = {key: length for key in _LENGTH_KEYS if (length := _positive_int(text, key))}
    shortest = min(given, key=given.__getitem__, default="")
    source = "model_max_length" if _positive_int(text, "model_max_length") else shortest
    length = _positive_int(text, source)
    window = _positive_int(text, "sliding_window")
    if without_sliding_window and window and window < (length or window + 1):
        source, length = "sliding_window", window

    default = None
    if length and "gemma3" not in str(text.get("model_type", config.get("model_type"))):
        factor = 1.0
        for rope in _rope_settings(text):
            kind = rope.get("rope_type", rope.get("type"))
            original = _positive_int(rope, "original_max_position_embeddings")
            if kind == "longrope":
                default = _positive_int(text, "original_max_position_embeddings") or original
            if kind in _UNSCALED_ROPE or (kind in _YARN and release.does(Behaviour.YARN_IS_UNSCALED)):
                continue
            factor = rope["factor"] if isinstance(rope.get("factor"), int | float) else factor
            if kind == "yarn" and original:
                source, length = "original_max_position_embeddings", original
        if factor != 1:
            source, length = f"{source} {length} times the RoPE factor {factor:g}", int(length * factor)

    heads = _positive_int(text, "num_attention_heads") or _positive_int(text, "n_head")
    return ModelLimits(
        length=length,
        default_length=default or length,
        source=source,
        heads=heads,
        kv_heads=_positive_int(text, "num_key_value_heads") or heads,
        n_predict=_positive_int(config, "n_predict") or _positive_int(text, "n_predict"),
        block_size=_positive_int(config, "block_size")
        or _positive_int(_section(config, "dflash_config"), "block_size"),
    )


def overridden(config: dict[str, Any], overrides: Any) -> dict[str, Any]:
    """Return a config with `overrides` applied as --hf-overrides are: merge nested configs, replace the rest."""
    merged = dict(config)
    for key, value in overrides.items() if isinstance(overrides, dict) else ():
        nested = key.endswith("_config") and isinstance(value, dict) and _section(config, key)
        merged[key] = overridden(config[key], value) if nested else value
    return merged


def _rope_settings(text: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the RoPE settings of a config. Some models have one set for each type of layer."""
    rope = _section(text, "rope_scaling") or _section(text, "rope_parameters")
    return [inner for inner in rope.values() if isinstance(inner, dict)] or [rope]


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the mapping under `key`, or {} if there is none."""
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def _positive_int(config: dict[str, Any], key: str) -> int | None:
    """Return the value under `key` as a positive integer, or None if it is not a positive number."""
    value = config.get(key)
    return int(value) if isinstance(value, int | float) and value is not True and 0 < value < 2**53 else None
