"""Follows each pointer of an interpreted kernel: which tensor it came from, and which row the kernel meant.

A wrong column often lands in the next row, which is valid memory. So a sum remembers its terms of the form
`index * factor`. When it is added to a pointer, the term whose factor is the tensor's first stride gives the row.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..wrapping import around

Handle = Any  # a value of the interpreter, with its lanes in `data`. It is given a `trace`
Lanes = Any  # an array that can be broadcast to a value's shape


class Extent:
    """The memory of a tensor, in bytes."""

    def __init__(self, tensor: Any, *, to_end_of_storage: bool = False) -> None:
        """With `to_end_of_storage` the tensor only says where a table begins, as a slice of its first rows does."""
        storage, self.item = tensor.untyped_storage(), tensor.element_size()
        self.shape = tuple(tensor.shape)
        self.start = storage.data_ptr() + tensor.storage_offset() * self.item
        reaches = [(size - 1) * stride * self.item for size, stride in zip(self.shape, tensor.stride())]
        self.end = self.start + sum(reaches) + self.item if tensor.numel() else self.start
        if to_end_of_storage:
            self.end = storage.data_ptr() + storage.nbytes()
        self.row_length = sum(reaches[1:]) + self.item
        first_stride = tensor.stride(0) * self.item if len(self.shape) > 1 else 0
        # It is 0 if the tensor has no rows that lie one after another.
        self.row_stride = first_stride if first_stride >= max(self.row_length, 2 * self.item) else 0
        if to_end_of_storage and self.row_stride:  # caches of several shapes begin at one address, and fill its rows
            self.row_length = self.row_stride


class Trace(NamedTuple):
    """Where a value came from."""

    extent: Extent | None = None  # of a pointer, or of an address that is held as a number
    row: Lanes = None  # that a pointer is meant to be in, if that is known
    terms: dict[int, Lanes] = {}  # of a number: the index that each factor was multiplied by  # noqa: RUF012
    is_uniform: bool = False  # all its lanes are one number
    is_given: bool = False  # it is made of arguments and constants alone, as a stride is


_UNKNOWN, _GIVEN = Trace(), Trace(is_given=True)
_ADDRESSES: dict[int, Extent] = {}  # that vLLM has asked for, and may have put into a table


def width_of(pointer: Handle) -> int:
    """Return the size in bytes of what a pointer points to."""
    return max(int(pointer.get_element_ty().primitive_bitwidth) // 8, 1)


def follow(interpreter: Any) -> None:
    """Give each value of the module `triton.runtime.interpreter` a `trace`."""
    interpreter.TensorHandle.trace = _UNKNOWN

    def trace(names: str, rule: Callable[..., Trace]) -> None:
        """Give the result of these operations the trace that `rule` makes of the result and their arguments."""

        @around(interpreter.InterpreterBuilder, *names.split())
        def _(operate: Any, builder: Any, *arguments: Any, **keywords: Any) -> Handle:
            result = operate(builder, *arguments, **keywords)
            result.trace = rule(result, *arguments)
            return result

    trace("get_int32 get_int64", lambda *_: _GIVEN)
    trace("create_broadcast create_int_cast create_bitcast", lambda _, value, *rest: value.trace)
    trace("create_int_to_ptr create_ptr_to_int", lambda _, value, *rest: value.trace)
    trace("create_reshape create_trans", lambda _, value, *rest: Trace(value.trace.extent))
    trace("create_splat", lambda _, kind, value: value.trace._replace(is_uniform=True))
    trace("create_expand_dims", _expanded)
    trace("create_mul", _product)
    trace("create_add", lambda _, left, right: _sum(left, right, 1))
    trace("create_sub", lambda _, left, right: _sum(left, right, -1))
    trace("create_addptr", _moved)
    trace("create_masked_load", _loaded)
    _follow_arguments(interpreter)


def _follow_arguments(interpreter: Any) -> None:
    """Begin a trace at each argument of a kernel, and note the addresses of tensors that vLLM asks for."""

    @around(interpreter, "_implicit_cvt")
    def _(convert: Any, argument: Any) -> Any:
        value = convert(argument)
        if hasattr(argument, "data_ptr"):
            value.handle.trace = Trace(Extent(interpreter._unwrap_tensor(argument)))
        elif isinstance(argument, int):
            value.handle.trace = _GIVEN
        return value

    @around(__import__("torch").Tensor, "data_ptr")
    def _(data_ptr: Any, tensor: Any) -> Any:
        address = data_ptr(tensor)
        if address and sys._getframe(2).f_globals.get("__name__", "").startswith("vllm."):
            _ADDRESSES[address] = Extent(tensor, to_end_of_storage=True)
        return address


def _number(value: Handle) -> int | None:
    """Return the one number that all of a value's lanes hold, or None if they may differ."""
    return int(value.data.flat[0]) if value.trace.is_uniform or value.data.size == 1 else None


def _expanded(_: Handle, value: Handle, axis: int) -> Trace:
    """Return the trace of a value that gets another axis."""

    def expand(lanes: Lanes) -> Lanes:
        return np.expand_dims(np.broadcast_to(lanes, value.data.shape), axis)

    trace: Trace = value.trace
    terms = {factor: expand(index) for factor, index in trace.terms.items()}
    return trace._replace(row=None if trace.row is None else expand(trace.row), terms=terms)


def _product(_: Handle, left: Handle, right: Handle) -> Trace:
    """Return the trace of a product. If only one side is given, that is the factor, and otherwise either may be.

    So in `program_id * BLOCK`, an id that happens to equal a stride does not make `BLOCK` a row.
    """
    sides = ((left, right), (right, left))
    pairs = ((_number(one), other) for one, other in sides if one.trace.is_given or not other.trace.is_given)
    terms = {factor: index.data.astype(np.int64) for factor, index in pairs if factor and factor > 1}
    return Trace(terms=terms, is_given=left.trace.is_given and right.trace.is_given)


def _sum(left: Handle, right: Handle, sign: int) -> Trace:
    """Return the trace of a sum, or with a `sign` of -1 of a difference. An address and an offset give an address."""
    terms = dict(left.trace.terms)
    for factor, index in right.trace.terms.items():
        terms[factor] = terms.get(factor, 0) + sign * index
    extent = None if right.trace.extent else left.trace.extent
    return Trace(extent, terms=terms, is_given=left.trace.is_given and right.trace.is_given)


def _moved(_: Handle, pointer: Handle, offset: Handle) -> Trace:
    """Return the trace of a pointer that is moved by an offset, of which whole rows add up."""
    extent, row = pointer.trace.extent, pointer.trace.row
    if extent is None or not extent.row_stride:
        return Trace(extent)
    stride, rest = divmod(extent.row_stride, width_of(pointer))
    if rest:
        return Trace(extent)
    if (rows := offset.trace.terms.get(stride)) is not None:
        return Trace(extent, rows if row is None else row + rows)
    if row is not None and offset.trace.is_given and (step := _number(offset)) and step % stride == 0:
        return Trace(extent, row + step // stride)  # as in `pointer += stride`
    return Trace(extent, row)


def _loaded(value: Handle, *_: Any) -> Trace:
    """Return the trace of a loaded value, which may be the address of a tensor."""
    if value.data.size == 1 and value.data.itemsize == 8 and value.data.dtype.kind in "iu":
        return Trace(_ADDRESSES.get(int(value.data.flat[0])))
    return _UNKNOWN
