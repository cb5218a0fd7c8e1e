"""The `speculative` block, which has the same keys as vLLM's --speculative-config.

vLLM adds keys and methods in most releases. A name that is not listed here is therefore accepted, unless it is so
similar to a listed one that it must be a typo.
"""

import re
from typing import Any

from harness.base.text import nearest
from harness.scenario.section import mistake_at
from harness.scenario.values import as_text, from_json, parse_count, shown, tidy_option

K = "num_speculative_tokens"

# As of vLLM 0.35.0, with the keys of older releases that have since been removed.
_KEYS = frozenset(
    """
    method model num_speculative_tokens max_model_len draft_tensor_parallel_size revision code_revision
    quantization prompt_lookup_min prompt_lookup_max enforce_eager moe_backend attention_backend
    kv_cache_dtype index_share_for_mtp_iteration disable_padded_drafter_batch use_local_argmax_reduction
    use_heterogeneous_vocab parallel_drafting num_speculative_tokens_per_batch_size draft_load_config
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
    suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates
    synthetic_acceptance_length enable_adaptive_verification draft_sample_method dspark_draft_topk
    disable_by_batch_size disable_logprobs speculative_token_tree subfolder custom_method speculator_options
    draft_lm_head_quantization draft_enable_eplb draft_decode_context_parallel_size prefill_context_kv_only
    suffix_decoding_corpus_tokens fly_window_size fly_entropy_top_k fly_entropy_threshold xpress_topc
    synthetic_acceptance_rate
    """.split()  # noqa: SIM905
)
_METHODS = frozenset(
    """
    ngram ngram_gpu suffix draft_model eagle eagle3 mtp dflash extract_hidden_states medusa mlp_speculator
    dspark custom_class dfly
    """.split()  # noqa: SIM905
)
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
    """Check and normalise the value of one key. Raise ValueError for a misspelt key or a wrong value."""
    if key in _ADVICE:
        raise ValueError(_ADVICE[key])
    if key not in _KEYS and (close := nearest(key, _KEYS, _TYPO_SIMILARITY)):
        raise ValueError(f"unknown key {key!r}; did you mean {close!r}?")
    if value is None:
        return None
    if key in {K, "max_model_len", "draft_tensor_parallel_size"}:
        count, least = parse_count(value), 0 if key == K else 1
        if count < least:
            raise ValueError(f"must be at least {least}")
        return count
    if key in {"method", "model", "revision"} and not isinstance(value := as_text(value), str):
        raise ValueError(f"expected text, not {shown(value)}")
    if key == "method":
        if not re.fullmatch(r"[\w.-]+", value, re.ASCII):
            raise ValueError(f"{value!r} is not the name of a method")
        known = value.rstrip("0123456789") in _METHODS or value.endswith("_mtp")
        if not known and (close := nearest(value, _METHODS, _TYPO_SIMILARITY)):
            raise ValueError(f"unknown method {value!r}; did you mean {close!r}?")
    return tidy_option(key, value)
