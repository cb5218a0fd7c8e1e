"""Makes Triton's interpreter compute in bfloat16. NumPy has no such type, so it would add the bits as integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .wrapping import around

_ARITHMETIC = "fadd fsub fmul fdiv frem fneg fma dot minnumf maxnumf minimumf maximumf clampf"
_NAN = 0x7FC0


def add(interpreter: Any) -> None:
    """Make the module `triton.runtime.interpreter` widen such values to float32, and round its results back."""
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_narrow(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar.is_bf16()

    def widened(value: Any) -> Any:
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_narrow(value) else value

    def rounded(value: Any) -> Any:
        """Return the nearest bfloat16, and in a tie the even one."""
        wide = value.data.astype(np.float32)
        bits = wide.view(np.uint32)
        nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
        return handle(np.where(np.isnan(wide), _NAN, nearest).astype(np.uint16), tl.bfloat16)

    @around(builder, "cast_impl")
    def _(cast: Any, self: Any, value: Any, kind: Any) -> Any:
        return rounded(widened(value)) if kind.scalar.is_bf16() else cast(self, widened(value), kind)

    comparisons = [name for name in vars(builder) if name.startswith("create_fcmp")]

    @around(builder, *comparisons, *(f"create_{name}" for name in _ARITHMETIC.split()))
    def _(compute: Any, *arguments: Any) -> Any:
        result = compute(*map(widened, arguments))
        *_, last = (each for each in arguments if isinstance(each, handle))  # of a product of matrices, its sum
        return rounded(result) if is_narrow(last) and result.data.dtype != np.bool_ else result

    @around(interpreter.ReduceOps, "sum")
    def _(total: Any, self: Any, values: Any) -> Any:
        if not is_narrow(values.handle):
            return total(self, values)
        return total(self, values.to(tl.float32)).to(tl.bfloat16)
