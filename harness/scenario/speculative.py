"""The `speculative` block, which has the same keys as vLLM's --speculative-config.

vLLM adds keys and methods in most releases. A name that is in no known release is therefore accepted, unless it
is so similar to a known one that it must be a typo.
"""

import re
from typing import Any

from harness.base.text import nearest
from harness.releases import facts
from harness.releases.facts import Sort
from harness.scenario.section import mistake_at
from harness.scenario.values import as_text, from_json, parse_count, shown, tidy_option

K = "num_speculative_tokens"

_ADVICE = {
    "speculative_max_model_len": "speculative_max_model_len appears in vLLM's messages but is not a key, "
    "and would abort start-up; write max_model_len inside speculative",
    "tensor_parallel_size": "inside speculative, the key is draft_tensor_parallel_size",
    "draft_model": "inside speculative, the draft's key is model",
    "k": f"the key is {K}",
}
_TYPO_SIMILARITY = 0.75  # num_spec_tokens has a similarity of 0.81 to the correct name


def tidy_speculative(value: Any) -> Any:
    """Check and normalise a speculative config. Return None if it turns speculation off."""
    value = from_json(value)
    if value is None or str(value).lower() in {"none", "off", "false", "no"}:
        return None
    if not isinstance(value, dict):
        raise ValueError(f"expected a mapping with method, model and {K}, or null, not {shown(value)}")
    config = {}
    for typed, item in value.items():
        key = str(typed).replace("-", "_")
        with mistake_at(key):
            config[key] = _read_entry(key, item)
    return config


def always_drafts(config: dict[str, Any] | None) -> bool:
    """Return False for the methods that draft only when they find a match in the text, such as ngram."""
    return not str((config or {}).get("method")).startswith(("ngram", "suffix"))


def _read_entry(key: str, value: Any) -> Any:
    """Return the parsed value of one key of a speculative config. Raise ValueError for a typo or a wrong value.

    An unknown key is accepted unless it is very like a known one, since new releases of vLLM add keys.
    """
    if key in _ADVICE:
        raise ValueError(_ADVICE[key])
    keys = facts.ever(Sort.SPECULATIVE_KEY)
    if key not in keys and (close := nearest(key, keys, _TYPO_SIMILARITY)):
        raise ValueError(f"unknown key {key!r}; did you mean {close!r}?")
    if value is None:
        return None
    if key in {K, "max_model_len", "draft_tensor_parallel_size"}:
        count = parse_count(value)
        least = 0 if key == K else 1  # no speculative tokens at all turns speculation off
        if count < least:
            raise ValueError(f"must be at least {least}")
        return count
    if key in {"method", "model", "revision"}:
        value = as_text(value)
        if not isinstance(value, str):
            raise ValueError(f"expected text, not {shown(value)}")
    if key == "method":
        _check_method(value)
    return tidy_option(key, value)


def _check_method(name: str) -> None:
    """Raise ValueError if a speculative method is no name, or is so like a known one that it must be a typo.

    A known method with a number after it, as in `eagle3`, and any `*_mtp` are always accepted.
    """
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError(f"{name!r} is not the name of a method")
    methods = facts.ever(Sort.SPECULATIVE_METHOD)
    if name.rstrip("0123456789") in methods or name.endswith("_mtp"):
        return
    if close := nearest(name, methods, _TYPO_SIMILARITY):
        raise ValueError(f"unknown method {name!r}; did you mean {close!r}?")
