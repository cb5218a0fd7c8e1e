"""The checks on compiled operators, for any device. They need eager mode, since a graph runs no Python.

A check names the arguments of vLLM's function that it wants. If they are bad, it returns harmless ones to put in their
place. A check whose argument is `result` runs afterwards.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

from .seen import SEEN

Tensor = Any
Replacements = Optional[dict[str, Any]]

POSITIONS, TOKEN_IDS, SLOTS, BLOCKS, LOGITS = "positions", "token ids", "slots", "block ids", "logits"
_FEW = 256  # values, which are quicker to copy than to reduce


class _Passed:
    """What has passed a check in this forward pass. Each layer gets the same tensors, and a look makes a GPU wait."""

    def __init__(self) -> None:
        self._context: object = None
        self._things: dict[tuple[int, int], object] = {}  # they are kept so that no other gets their id

    def has(self, thing: object, size: int) -> bool:
        """Return True if this object was found to fit a table of this size, in the forward pass that is running."""
        contexts = sys.modules["vllm.forward_context"]
        context = contexts.get_forward_context() if contexts.is_forward_context_available() else None
        if context is None or context is not self._context:
            self._context, self._things = context, {}
        return (id(thing), size) in self._things

    def add(self, thing: object, size: int) -> None:
        self._things[id(thing), size] = thing


_PASSED = _Passed()


def _outside(indexes: Tensor, size: int, *, may_be_negative: bool = False) -> int | None:
    """Return the first of these indexes that is outside a table of this size, or None if all fit."""
    flat = indexes if indexes.ndim == 1 else indexes.flatten()
    values = flat.tolist() if flat.shape[0] <= _FEW else [int(end) for end in flat.aminmax()]
    if not values or (max(values) < size and (may_be_negative or min(values) >= 0)):
        return None
    return next(int(index) for index in flat.tolist() if index >= size or (index < 0 and not may_be_negative))


def _first_bad(check: str, indexes: Tensor, size: int, *, may_be_negative: bool = False) -> int | None:
    """Return the first index that is outside a table of this size, or None. They are counted for this `check`."""
    if _PASSED.has(indexes, size):
        return None
    SEEN.looked[check] += indexes.numel()
    if (index := _outside(indexes, size, may_be_negative=may_be_negative)) is None:
        _PASSED.add(indexes, size)
    return index


def _rotary(positions: Tensor, cos_sin_cache: Tensor) -> Replacements:
    """Check the positions against the rotary table. A bad one is replaced by the nearest row."""
    size = cos_sin_cache.shape[0]
    if (position := _first_bad(POSITIONS, positions, size)) is None:
        return None
    SEEN.out_of_bounds(POSITIONS, "rotary_embedding", "reads row", "cos_sin_cache", position, size)
    return {"positions": positions.clamp(0, size - 1)}


def _rotary_layer(self: Any, positions: Tensor) -> Replacements:
    return _rotary(positions, self.cos_sin_cache)


def _token_ids(self: Any, input_: Tensor) -> Replacements:
    """Check the token ids against the vocabulary. With several ranks vLLM would take a bad one for zeros."""
    size = self.num_embeddings
    if (token := _first_bad(TOKEN_IDS, input_, size)) is None:
        return None
    SEEN.out_of_bounds(TOKEN_IDS, "embedding", "looks up token", "the vocabulary", token, size)
    return {"input_": input_.clamp(0, size - 1)}


def _blocks_and_block_size(kv_cache: Tensor) -> tuple[int, int]:
    """Return the size of a layer's cache. Its shape is blocks, heads (but not for MLA), tokens and content."""
    if kv_cache.ndim == 5 and kv_cache.is_cpu:  # 0.20.0 has the keys, and then the values
        kv_cache = kv_cache[0]
    if kv_cache.ndim not in (3, 4):
        raise ValueError(f"its KV cache has {kv_cache.ndim} dimensions")
    return kv_cache.shape[0], kv_cache.shape[-2]


def _slots(kv_cache: Tensor, slot_mapping: Tensor) -> Replacements:
    """Check the slots that keys and values are written to. A negative one means "none", and replaces a bad one."""
    if not kv_cache.numel():  # an encoder has no cache
        return None
    size = math.prod(_blocks_and_block_size(kv_cache))
    if (slot := _first_bad(SLOTS, slot_mapping, size, may_be_negative=True)) is None:
        return None
    SEEN.out_of_bounds(SLOTS, "reshape_and_cache", "writes slot", "kv_cache", slot, size)
    return {"slot_mapping": slot_mapping.masked_fill(slot_mapping >= size, -1)}


def _blocks(self: Any, kv_cache: Tensor, attn_metadata: Any, output: Tensor) -> Replacements:
    """Check each sequence's length against its row of the block table, and the blocks that it uses against the cache.

    If one is bad, the layer gets no metadata, and so computes nothing, as in a warm-up.
    """
    is_split_over_ranks = self.total_cp_world_size > 1  # each then has a part of the blocks, and the whole length
    if attn_metadata is None or not kv_cache.numel() or is_split_over_ranks:
        return None
    blocks, block_size = _blocks_and_block_size(kv_cache)
    if _PASSED.has(attn_metadata, blocks):
        return None
    table = attn_metadata.block_table
    used = [math.ceil(length / block_size) for length in attn_metadata.seq_lens.tolist()]
    SEEN.looked[BLOCKS] += sum(used)
    if (widest := max(used, default=0)) > table.shape[1]:
        SEEN.out_of_bounds(BLOCKS, "attention", "reads column", "block_table", widest - 1, table.shape[1])
    elif (block := _bad_block(table[:, :widest], used, blocks)) is not None:
        SEEN.out_of_bounds(BLOCKS, "attention", "reads block", "kv_cache", block, blocks)
    else:
        _PASSED.add(attn_metadata, blocks)
        return None
    output.zero_()
    return {"attn_metadata": None}


def _bad_block(table: Tensor, used: list[int], blocks: int) -> int | None:
    """Return the first block that is outside the cache, of the so many `used` ones at the start of each row."""
    if _outside(table, blocks) is None:
        return None
    in_rows = (_outside(row[:count], blocks) for row, count in zip(table, used))
    return next((block for block in in_rows if block is not None), None)


def _logits(result: Tensor) -> None:
    """Check that no logit is NaN. The greatest is NaN if any is. It becomes 0, since it can give a bad token id."""
    if result is None or not result.numel():  # only one rank may get them
        return
    SEEN.looked[LOGITS] += result.numel()
    if math.isnan(result.max()):
        SEEN.fault("non-finite", f"{int(result.isnan().sum())} of {result.numel()} logits are NaN", check=LOGITS)
        result.masked_fill_(result.isnan(), 0)


class Hook(NamedTuple):
    """A function of vLLM, and what checks it."""

    module: str
    function: str  # with its class, if it has one
    name: str  # of the check
    check: Callable[..., Replacements]


_LAYERS, _BACKENDS = "vllm.model_executor.layers", "vllm.v1.attention.backends"
_ROPE = f"{_LAYERS}.rotary_embedding"
HOOKS = (
    Hook("vllm._custom_ops", "rotary_embedding", POSITIONS, _rotary),
    Hook(f"{_LAYERS}.fused_qk_norm_rope", "fused_qk_rmsnorm_rope_gate", POSITIONS, _rotary),
    Hook(f"{_ROPE}.base", "RotaryEmbedding.forward_static", POSITIONS, _rotary),
    Hook(f"{_ROPE}.mrope", "MRotaryEmbedding.forward_native", POSITIONS, _rotary_layer),
    Hook(f"{_ROPE}.mrope", "MRotaryEmbedding.forward_cuda", POSITIONS, _rotary_layer),
    Hook(f"{_ROPE}.deepseek_scaling_rope", "DeepseekScalingRotaryEmbedding.forward_native", POSITIONS, _rotary_layer),
    Hook(f"{_ROPE}.deepseek_scaling_rope", "DeepseekScalingRotaryEmbedding.forward_cuda", POSITIONS, _rotary_layer),
    Hook(f"{_LAYERS}.vocab_parallel_embedding", "VocabParallelEmbedding.forward", TOKEN_IDS, _token_ids),
    Hook("vllm._custom_ops", "concat_and_cache_mla", SLOTS, _slots),
    Hook(f"{_BACKENDS}.cpu_attn", "CPUAttentionBackendImpl.do_kv_cache_update", SLOTS, _slots),
    Hook(f"{_BACKENDS}.flash_attn", "FlashAttentionImpl.do_kv_cache_update", SLOTS, _slots),
    Hook(f"{_BACKENDS}.flashinfer", "FlashInferImpl.do_kv_cache_update", SLOTS, _slots),
    Hook(f"{_BACKENDS}.triton_attn", "TritonAttentionImpl.do_kv_cache_update", SLOTS, _slots),
    Hook(f"{_BACKENDS}.cpu_attn", "CPUAttentionBackendImpl.forward", BLOCKS, _blocks),
    Hook(f"{_BACKENDS}.flash_attn", "FlashAttentionImpl.forward", BLOCKS, _blocks),
    Hook(f"{_BACKENDS}.triton_attn", "TritonAttentionImpl.forward", BLOCKS, _blocks),
    Hook(f"{_LAYERS}.logits_processor", "LogitsProcessor.forward", LOGITS, _logits),
)
ABSENT = {"0.20.0": {f"{_LAYERS}.fused_qk_norm_rope"}}  # modules that a release never had, so nothing goes unchecked
# What the checks read of their arguments, with the module that defines each.
ATTRIBUTES = (
    (f"{_ROPE}.base", "cos_sin_cache"),
    (f"{_LAYERS}.vocab_parallel_embedding", "num_embeddings"),
    ("vllm.v1.attention.backend", "total_cp_world_size"),
    *((hook.module, name) for hook in HOOKS if hook.name == BLOCKS for name in ("block_table", "seq_lens")),
)
