"""Planted faults for the sanitizer's checks. vLLM's own Python runs this, with the sanitizer on PYTHONPATH.

It prints a JSON object with what the sanitizer said of each case.
"""

import json
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from crashladder_inside.sanitizer.seen import SEEN
from triton.language.extra import libdevice

exp = tl.exp


@triton.jit
def copy_row(table, stride, out, row, column, count):
    lanes = tl.arange(0, 16)
    values = tl.load(table + row.to(tl.int64) * stride + column + lanes, mask=lanes < count)
    tl.store(out + lanes, values, mask=lanes < count)


@triton.jit
def add_to_tile(table, stride, count):
    rows, columns = tl.arange(0, 2), tl.arange(0, 16)
    tl.atomic_add(table + (rows[:, None] * stride + columns[None, :]), 1, mask=columns[None, :] < count)


@triton.jit
def swap(table, index):
    tl.atomic_cas(table + index, 0, 1)


@triton.jit
def walk_down(table, stride, first, count):
    pointer = table + stride * first + tl.arange(0, 8)
    for _ in range(count):
        tl.store(pointer, 1)
        pointer += stride


@triton.jit
def read_flat(table, count):
    lanes = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.load(table + lanes, mask=lanes < count)


@triton.jit
def read_by_address(addresses, strides, rows, columns):
    table = tl.load(addresses).to(tl.pointer_type(tl.int32))
    tl.load(table + tl.load(rows) * tl.load(strides) + tl.load(columns))


@triton.jit
def square_tile(table, out, rows, stride):
    tile = tl.make_block_ptr(table, (rows, 10), (stride, 1), (0, 0), (8, 16), (1, 0))
    values = tl.load(tl.advance(tile, (1, 0)), boundary_check=(0, 1))
    tl.store(tl.make_block_ptr(out, (3, 10), (10, 1), (0, 0), (8, 16), (1, 0)), values * values, boundary_check=(0, 1))


@triton.autotune([triton.Config({"WIDTH": 4}), triton.Config({"WIDTH": 8})], key=[])
@triton.jit
def use_the_gaps(out, count, WIDTH: tl.constexpr):
    lanes = tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for step in range(count):
        total += step.to(tl.float32)
    tl.store(out + lanes, libdevice.log1p(exp(total * 0) - 1) + total, mask=(count > 0) & (lanes < 4))


def table():
    return torch.zeros(4, 10, dtype=torch.int32)


def out(size=16):
    return torch.zeros(size, dtype=torch.int32)


def by_address(row, column):
    held = table()
    address = eval("held.data_ptr()", {"__name__": "vllm.somewhere", "held": held})
    read_by_address[(1,)](torch.tensor([address], dtype=torch.uint64), *torch.tensor([[10], [row], [column]]))


def bad_write_is_left_out():
    whole = table()
    add_to_tile[(1,)](whole[:2], 10, 11)
    assert whole.sum(1).tolist() == [10, 10, 0, 0]


def gaps():
    result = torch.zeros(4)
    use_the_gaps[lambda arguments: [1]](result, 3)
    assert result.tolist() == [3.0] * 4


def rotary(*positions):
    from vllm import _custom_ops

    query, cache = torch.zeros(len(positions), 64), torch.zeros(8, 64)
    _custom_ops.rotary_embedding(torch.tensor(positions), query, None, 64, cache, True)


def token_ids(*ids):
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    method = SimpleNamespace(embedding=lambda layer, ids: torch.zeros(8, 2)[ids])
    layer = SimpleNamespace(num_embeddings=8, tp_size=1, quant_method=method)
    VocabParallelEmbedding.forward(layer, torch.tensor(ids))


def cache():
    """Return a cache of 3 blocks of 32 tokens."""
    return torch.zeros(3, 1, 32, 128)


def slots(*numbers):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    keys, layer = torch.ones(len(numbers), 1, 64), SimpleNamespace(isa="vec", _k_scale_float=1.0, _v_scale_float=1.0)
    attention = SimpleNamespace(attn_type="decoder", kv_cache_dtype="auto")
    CPUAttentionBackendImpl.do_kv_cache_update(attention, layer, keys, keys, cache(), torch.tensor(numbers))


def blocks(length, *row):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    metadata = SimpleNamespace(block_table=torch.tensor([row]), seq_lens=torch.tensor([length]))
    output, attention = torch.ones(1, 1, 64), SimpleNamespace(total_cp_world_size=1)
    CPUAttentionBackendImpl.forward(attention, None, output, None, None, cache(), metadata, output=output)
    assert not output.any()


def block_pointers(rows):
    """In bfloat16, which the interpreter would multiply as integers."""
    values, squares = torch.arange(-20, 20).bfloat16().view(4, 10) / 7, torch.zeros(3, 10).bfloat16()
    square_tile[(1,)](values, squares, rows, 10)
    assert torch.equal(squares, values[1:] * values[1:])


def logits(*values):
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    processor = SimpleNamespace(logits_as_input=True, soft_cap=None, scale=1.0)
    LogitsProcessor.forward(processor, None, torch.tensor([values], dtype=torch.bfloat16))


CASES = {
    "the last row": lambda: copy_row[(1,)](table(), 10, out(), 3, 0, 10),
    "the next row": lambda: copy_row[(1,)](table(), 10, out(), 1, 1, 10),
    "the row before": lambda: copy_row[(1,)](table(), 10, out(), 1, -1, 10),
    "far outside the storage": lambda: copy_row[(1,)](table(), 10, out(), 2**30, 0, 10),
    "past the view": lambda: copy_row[(1,)](table()[:2], 10, out(), 2, 0, 10),
    "the padding of a view": lambda: copy_row[(1,)](table()[:, :8], 10, out(), 1, 0, 9),
    "a store": lambda: copy_row[(1,)](table(), 10, out(4), 0, 0, 5),
    "a tile": lambda: add_to_tile[(1,)](table(), 10, 10),
    "a tile that is too wide": bad_write_is_left_out,
    "a swap": lambda: swap[(1,)](out(), 2**30),
    "row after row": lambda: walk_down[(1,)](table(), 10, 1, 3),
    "one row too many": lambda: walk_down[(1,)](table(), 10, 1, 4),
    "a table as one row": lambda: read_flat[(3,)](table(), 40),
    "more programs than columns": lambda: read_flat[(12,)](torch.zeros(64, 3), 192),
    "past a table as one row": lambda: read_flat[(3,)](table(), 41),
    "by its address": lambda: by_address(3, 9),
    "the next row by its address": lambda: by_address(1, 10),
    "the interpreter's gaps": gaps,
    "a block pointer": lambda: block_pointers(4),
    "a block pointer with a wrong shape": lambda: block_pointers(5),
    "the last position": lambda: rotary(0, 7),
    "a far position": lambda: rotary(0, 2**40),
    "many positions": lambda: rotary(*[1] * 999, 8),
    "the last token": lambda: token_ids(7),
    "a placeholder": lambda: token_ids(3, -1),
    "the last slot, and none": lambda: slots(95, -1),
    "a far slot": lambda: slots(0, 2**40),
    "a long sequence": lambda: blocks(65, 0, 1),
    "a block": lambda: blocks(33, 0, 3, 7),
    "infinite logits": lambda: logits(float("inf"), float("-inf")),
    "NaN": lambda: logits(1, float("nan")),
}

if __name__ == "__main__":
    import vllm.forward_context  # noqa: F401

    SEEN.is_on, said = True, {}
    for name, case in CASES.items():
        case()
        seen = SEEN.take()
        assert any(seen["looked"].values()), name
        said[name] = seen["troubles"] or (seen["fault"] and seen["fault"]["message"])
    print(json.dumps(said))
