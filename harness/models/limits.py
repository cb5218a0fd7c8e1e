"""Derives a model's limits from its config.json, in the same way as vLLM."""

from dataclasses import dataclass
from typing import Any

from harness.models.sections import section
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
_ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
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
    """Return the limits that a release of vLLM derives from a model's config.json: its length, heads and so on.

    `without_sliding_window` stands for --disable-sliding-window, with which the window also limits the length.
    """
    # A checkpoint in the speculators format keeps its dimensions under the second key.
    text_config = section(config, "text_config") or section(config, "transformer_layer_config") or config
    source = _length_key(text_config, without_sliding_window)  # the key, which also says where the length is from
    length = _positive_int(text_config, source)
    default_length = None
    # vLLM does not apply RoPE scaling to the length of a Gemma 3 model.
    ignores_rope = "gemma3" in str(text_config.get("model_type", config.get("model_type")))
    if length and not ignores_rope:
        length, source = _scaled_by_rope(length, source, text_config, release)
        default_length = _longrope_default(text_config)
    heads = _positive_int(text_config, "num_attention_heads") or _positive_int(text_config, "n_head")
    # This is the size of the block of tokens that a DFlash draft works on, and not that of a KV block.
    block_size = _positive_int(config, "block_size") or _positive_int(section(config, "dflash_config"), "block_size")
    return ModelLimits(
        length=length,
        default_length=default_length or length,
        source=source,
        heads=heads,
        kv_heads=_positive_int(text_config, "num_key_value_heads") or heads,
        n_predict=_positive_int(config, "n_predict") or _positive_int(text_config, "n_predict"),
        block_size=block_size,
    )


def _length_key(text_config: dict[str, Any], without_sliding_window: bool) -> str:
    """Return the key from which vLLM takes the model's length, or "" if the config has none.

    That is `model_max_length`, or else the usual key with the smallest value. With --disable-sliding-window, it is
    `sliding_window` if that is smaller still.
    """
    if _positive_int(text_config, "model_max_length"):
        keys = ["model_max_length"]
    else:
        keys = [key for key in _LENGTH_KEYS if _positive_int(text_config, key)]
    if without_sliding_window and _positive_int(text_config, "sliding_window"):
        keys.append("sliding_window")
    return min(keys, key=lambda key: int(text_config[key]), default="")


def _scaled_by_rope(length: int, source: str, text_config: dict[str, Any], release: Facts) -> tuple[int, str]:
    """Return a model's length after the RoPE scaling in its config, and words that say where it comes from.

    `length` is the value of the config's key `source`. It is multiplied by RoPE's factor, except for the types that
    this release of vLLM does not scale. For YaRN, the original length is multiplied in its place.
    """
    factor = 1.0
    for rope in _rope_settings(text_config):  # there may be one for each type of layer, and the last factor counts
        kind = _rope_type(rope)
        if kind in _UNSCALED_ROPE or (kind in _YARN and release.does(Behaviour.YARN_IS_UNSCALED)):
            continue
        if isinstance(rope.get("factor"), int | float):
            factor = rope["factor"]
        original = _positive_int(rope, _ORIGINAL_LENGTH_KEY)
        if kind == "yarn" and original:
            length = original
            source = _ORIGINAL_LENGTH_KEY
    if factor == 1:
        return length, source
    return int(length * factor), f"{source} {length} times the RoPE factor {factor:g}"


def _longrope_default(text_config: dict[str, Any]) -> int | None:
    """Return the original length of a model with LongRoPE, which vLLM serves by default. For any other, return None."""
    # A model may have RoPE settings for each type of layer. The last with LongRoPE counts.
    for rope in reversed(_rope_settings(text_config)):
        if _rope_type(rope) == "longrope":
            return _positive_int(text_config, _ORIGINAL_LENGTH_KEY) or _positive_int(rope, _ORIGINAL_LENGTH_KEY)
    return None


def _rope_type(rope: dict[str, Any]) -> Any:
    """Return the type of one set of RoPE settings, which older configs keep under another key."""
    return rope.get("rope_type", rope.get("type"))


def overridden(config: dict[str, Any], overrides: Any) -> dict[str, Any]:
    """Return a config with `overrides` applied, as vLLM applies --hf-overrides.

    A nested config, such as `text_config`, is merged. Any other value is replaced whole. Overrides that are no mapping
    change nothing.
    """
    merged = dict(config)
    for key, value in overrides.items() if isinstance(overrides, dict) else ():
        is_nested_config = key.endswith("_config") and isinstance(value, dict) and section(config, key)
        merged[key] = overridden(config[key], value) if is_nested_config else value
    return merged


def _rope_settings(text_config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the RoPE settings of a config. Some models have one set for each type of layer."""
    rope = section(text_config, "rope_scaling") or section(text_config, "rope_parameters")
    return [inner for inner in rope.values() if isinstance(inner, dict)] or [rope]


def _positive_int(config: dict[str, Any], key: str) -> int | None:
    """Return the value under `key` as a positive integer, or None if it is not a positive number."""
    value = config.get(key)
    return int(value) if isinstance(value, int | float) and value is not True and 0 < value < 2**53 else None
