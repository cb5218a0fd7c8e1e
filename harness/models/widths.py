"""Makes a model narrow, with a small vocabulary. It then needs dummy weights, and the tiny tokenizer."""

import itertools
import math
import re
from collections.abc import Iterator

from harness.models import tiny
from harness.models.configs import Config
from harness.models.limits import overridden
from harness.models.sections import nested, resized, size, text_section

VOCABULARY = 512  # a whole number of the 64 rows to which vLLM pads it, as most real ones are
_FIRST_FREE_TOKEN = 300  # above the tiny tokenizer's own
_HIDDEN_KEYS = ("hidden_size", "n_embd", "d_model")
_HEAD_KEYS = ("num_attention_heads", "n_head")
_KV_KEY = "num_key_value_heads"
_INNER = re.compile(r"\w*intermediate_size\w*|ffn_dim|ffn_hidden_size|n_inner")
_TOKEN = re.compile(r"\w*token_(id|ids|index)")
_INNER_SIZE = 128
_MOST_SHARING = 2  # heads that share one of the keys


def can_narrow(config: Config) -> bool:
    """Return False for a model whose widths are not given in the usual keys, or are tied to a Mamba layer's."""
    _, text = text_section(config)
    has_mamba = any(key.startswith(("mamba_", "ssm_")) and size(text, key) for key in text)
    return bool(size(text, *_HIDDEN_KEYS) and size(text, *_HEAD_KEYS)) and not has_mamba


def narrowed(target: Config, draft: Config | None) -> tuple[Config, Config | None]:
    """Return a target's config and its draft's with few heads, each of its old size, and narrow layers.

    The two keep the ratio of their KV heads, which decides the sizes of their blocks. A draft that was as wide as its
    target still is.
    """
    texts = [text_section(config)[1] for config in (target, draft) if config]
    divisor = math.gcd(*(size(text, _KV_KEY, *_HEAD_KEYS) or 1 for text in texts if size(text, *_HEAD_KEYS)))
    new_target = _narrowed(target, divisor, hidden=None)
    if not draft:
        return new_target, None
    old_width, new_width = (size(text_section(each)[1], *_HIDDEN_KEYS) for each in (target, new_target))
    new_draft = _narrowed(draft, divisor, new_width if size(texts[1], *_HIDDEN_KEYS) == old_width else None)
    return new_target, new_draft | resized(draft, ("target_hidden_size",), new_width or 0)


def _narrowed(config: Config, divisor: int, hidden: int | None) -> Config:
    """Return a config with its KV heads divided by `divisor`, and a width of `hidden` or else that of its heads."""
    path, text = text_section(config)
    changes: Config = {key: _INNER_SIZE for key in text if _INNER.fullmatch(key) and size(text, key)}
    if heads := size(text, *_HEAD_KEYS):
        kv_heads, head_size = size(text, _KV_KEY) or heads, size(text, "head_dim", "v_head_dim")
        head_size = head_size or (size(text, *_HIDDEN_KEYS) or heads) // heads
        new_heads = kv_heads // divisor * min(heads // kv_heads, _MOST_SHARING)
        changes |= resized(text, _HEAD_KEYS, new_heads) | resized(text, (_KV_KEY,), kv_heads // divisor)
        changes |= {"head_dim": head_size} if hidden else {}
        hidden = hidden or new_heads * head_size
    changes |= resized(text, _HIDDEN_KEYS, hidden) if hidden else {}
    if (key_heads := size(text, "linear_num_key_heads")) and (value_heads := size(text, "linear_num_value_heads")):
        changes |= {"linear_num_key_heads": 1, "linear_num_value_heads": min(value_heads // key_heads, _MOST_SHARING)}
    return overridden(config, nested(path, changes))


def with_small_vocabulary(config: Config) -> Config:
    """Return a config with a small vocabulary, and with each token that it names moved into that."""
    moved: Config = _with_tokens_moved(config, itertools.count(_FIRST_FREE_TOKEN))
    path, text = text_section(moved)
    # A config's class has defaults for these, which would be outside it.
    changes = {"vocab_size": VOCABULARY, "bos_token_id": tiny.BEGIN, "eos_token_id": tiny.END}
    sizes = resized(moved, ("vocab_size", "draft_vocab_size"), VOCABULARY)
    return overridden(moved | sizes, nested(path, changes | resized(text, ("draft_vocab_size",), VOCABULARY)))


def _with_tokens_moved(settings: Config, free: Iterator[int]) -> Config:
    """Return some settings with the next `free` id in place of each token's."""
    moved = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            moved[key] = _with_tokens_moved(value, free)
        elif _TOKEN.fullmatch(key) and value is not None:
            moved[key] = [next(free)] if isinstance(value, list) else next(free)
    return moved
