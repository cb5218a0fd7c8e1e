"""Gives Triton's interpreter the block pointers that Triton has dropped, and that GDN's kernels use.

They are made of ordinary pointers, so the sanitizer checks them like any other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .wrapping import around


class BlockPointer(NamedTuple):
    """A tile of a tensor. All but `base` have a number for each axis."""

    base: Any
    shape: Any
    strides: Any
    offsets: Any
    block_shape: Any
    order: Any  # only a hint to the compiler

    @property
    def dtype(self) -> Any:
        return self.base.dtype


def add(tl: Any) -> None:
    """Add them to the module `triton.language`, which must have been switched to the interpreter."""

    def lanes(block: BlockPointer, checked_axes: Any) -> tuple[Any, Any]:
        """Return a pointer to each element of a tile, and the mask of those that are inside the tensor."""
        pointers, mask = block.base, None
        for axis, size in enumerate(block.block_shape):
            along_axis = tuple(slice(None) if other == axis else None for other in range(len(block.block_shape)))
            indexes = (tl.arange(0, size).to(tl.int64) + block.offsets[axis])[along_axis]
            pointers = pointers + indexes * block.strides[axis]
            if axis in checked_axes:
                inside = (indexes >= 0) & (indexes < block.shape[axis])
                mask = inside if mask is None else mask & inside
        return pointers, mask

    @around(tl, "load")
    def _(load: Any, pointer: Any, *rest: Any, boundary_check: Any = (), padding_option: str = "", **more: Any) -> Any:
        if not isinstance(pointer, BlockPointer):
            return load(pointer, *rest, **more)
        pointers, mask = lanes(pointer, boundary_check)
        return load(pointers, mask, float("nan") if padding_option == "nan" else None)

    @around(tl, "store")
    def _(store: Any, pointer: Any, value: Any, *rest: Any, boundary_check: Any = (), **more: Any) -> Any:
        if not isinstance(pointer, BlockPointer):
            return store(pointer, value, *rest, **more)
        pointers, mask = lanes(pointer, boundary_check)
        return store(pointers, value, mask)

    tl.make_block_ptr = BlockPointer
    tl.advance = lambda block, steps: block._replace(offsets=[at + step for at, step in zip(block.offsets, steps)])
