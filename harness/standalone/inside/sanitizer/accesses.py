"""Checks each load, store and atomic of an interpreted kernel against its tensor and its row.

A tensor lies inside its storage, so that is checked too. The lanes that are outside are masked off.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..wrapping import around
from . import ACCESSES, UNTRACED
from .seen import SEEN
from .traces import Extent, Handle, Lanes, width_of

_NOWHERE = np.zeros(1, np.int64)  # where a bad compare-and-swap goes, since it has no mask


class _Launch:
    """The kernel that is running."""

    kernel = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012


def check(interpreter: Any) -> None:
    """Check the accesses that the module `triton.runtime.interpreter` makes."""
    builder = interpreter.InterpreterBuilder
    SEEN.looked[ACCESSES] += 0

    def harmless(verb: str, pointer: Handle, mask: Handle) -> Handle:
        """Return an access's mask without its bad lanes."""
        bad = _bad_lanes(verb, pointer, mask.data)
        return mask if bad is None else interpreter.TensorHandle(mask.data & ~bad, mask.dtype)

    @around(interpreter.GridExecutor, "__call__")
    def _(launch: Any, executor: Any, *arguments: Any, **keywords: Any) -> Any:
        _Launch.kernel, _Launch.arguments = executor.fn.__name__, dict(zip(executor.arg_names, arguments), **keywords)
        if SEEN.is_on:
            SEEN.kernels.add(_Launch.kernel)
        return launch(executor, *arguments, **keywords)

    @around(builder, "create_masked_load")
    def _(load: Any, self: Any, pointer: Handle, mask: Handle, *rest: Any, **keywords: Any) -> Any:
        return load(self, pointer, harmless("reads", pointer, mask), *rest, **keywords)

    @around(builder, "create_masked_store")
    def _(store: Any, self: Any, pointer: Handle, value: Handle, mask: Handle, *rest: Any) -> Any:
        return store(self, pointer, value, harmless("writes", pointer, mask), *rest)

    @around(builder, "create_atomic_rmw")
    def _(update: Any, self: Any, operation: Any, pointer: Handle, value: Handle, mask: Handle, *rest: Any) -> Any:
        return update(self, operation, pointer, value, harmless("updates", pointer, mask), *rest)

    @around(builder, "create_atomic_cas")
    def _(swap: Any, self: Any, pointer: Handle, *rest: Any) -> Any:
        if (bad := _bad_lanes("updates", pointer, np.ones(pointer.data.shape, bool))) is not None:
            addresses = np.where(bad, np.uint64(_NOWHERE.ctypes.data), pointer.data)
            pointer = interpreter.TensorHandle(addresses, pointer.dtype)
        return swap(self, pointer, *rest)


def _bad_lanes(verb: str, pointer: Handle, active: Lanes) -> Lanes:
    """Note the first active lane that is outside its tensor or its row, and return all such lanes. None if none is."""
    if not SEEN.is_on:
        return None
    extent, meant_row = pointer.trace.extent, pointer.trace.row
    SEEN.looked[ACCESSES if extent else UNTRACED] += 1
    if extent is None:
        return None
    offset, width = pointer.data.astype(np.int64) - extent.start, width_of(pointer)
    outside = (offset < 0) | (offset > extent.end - extent.start - width)
    if extent.row_stride and width <= extent.row_length:
        # Where the row that was meant is not known, only the padding between two rows is outside.
        column = offset % extent.row_stride if meant_row is None else offset - meant_row * extent.row_stride
        outside |= (column < 0) | (column > extent.row_length - width)
    bad = outside & active
    if not bad.any():
        return None
    row = None if meant_row is None else int(np.broadcast_to(meant_row, bad.shape)[bad][0])
    unit, index, size = _in_words(extent, int(offset[bad][0]), row, width)
    SEEN.out_of_bounds(ACCESSES, _Launch.kernel, f"{verb} {unit}", _name_of(extent), index, size)
    return bad


def _in_words(extent: Extent, offset: int, row: int | None, width: int) -> tuple[str, int, int]:
    """Return the unit, the index and the size that describe a bad access of `width` bytes at an offset in a tensor."""
    length, last = extent.end - extent.start, offset + width - extent.item  # `last` is the last element that it touches
    if row is None and not 0 <= offset <= length - width:
        return "element", (offset if offset < 0 else last) // extent.item, length // extent.item
    row = offset // extent.row_stride if row is None else row
    rows = -(-length // extent.row_stride)
    if not 0 <= row < rows:
        return "row", row, rows
    return "column", (last - row * extent.row_stride) // extent.item, extent.row_length // extent.item


def _name_of(extent: Extent) -> str:
    """Return the name of the running kernel's argument that has this memory."""
    for name, value in _Launch.arguments.items():
        if hasattr(value, "data_ptr") and (value.data_ptr(), tuple(value.shape)) == (extent.start, extent.shape):
            return name
    return "a tensor whose address is in a table"
