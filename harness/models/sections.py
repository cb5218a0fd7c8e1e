"""Finds the part of a config.json that describes the language model, and reads sizes from it."""

from typing import Any

_TEXT_KEYS = ("text_config", "transformer_layer_config", "llm_config", "language_config", "thinker_config")
_DEEPEST = 2  # thinker_config.text_config


def text_section(config: dict[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return the part of a config.json that describes the language model, as a path of keys and its settings.

    A multimodal model nests that part, so its path may be `("text_config",)`. For most models the path is empty.
    """
    path: tuple[str, ...] = ()
    while len(path) < _DEEPEST:
        key = next((key for key in _TEXT_KEYS if section(config, key)), None)
        if key is None:
            break
        path += (key,)
        config = config[key]
    return path, config


def nested(path: tuple[str, ...], changes: dict[str, Any]) -> dict[str, Any]:
    """Return changes to the section at `path` as overrides for the whole config."""
    if not changes:  # wrapped in their path, they would look like a change
        return changes
    for key in reversed(path):
        changes = {key: changes}
    return changes


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the mapping under `key`, or {} if there is none."""
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def size(config: dict[str, Any], *keys: str) -> int | None:
    """Return the first positive integer under any of the keys, or None if there is none."""
    for value in map(config.get, keys):
        if type(value) is int and 0 < value < 2**53:  # no bool, and nothing too large for a float to hold exactly
            return value
    return None


def resized(config: dict[str, Any], keys: tuple[str, ...], value: int) -> dict[str, Any]:
    """Return overrides that give a new value to each of the keys that holds a size."""
    return {key: value for key in keys if size(config, key)}


def indexes(value: Any) -> list[int]:
    """Return a value if it is a list of integers, and [] otherwise."""
    return value if isinstance(value, list) and all(type(item) is int for item in value) else []
