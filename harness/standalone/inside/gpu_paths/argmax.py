"""Makes an interpreted argmax treat NaN as a compiled one does. NumPy's skips it, which hides a bad token id."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..wrapping import around


def compare_in_pairs(interpreter: Any) -> None:
    """Reduce by pairs, in a balanced tree. Of each pair the right one wins, unless the left is greater or equal."""

    @around(interpreter.ReduceOps, "apply_impl")
    def _(reduce: Any, self: Any, operands: Any) -> Any:
        standard = interpreter.tl.standard
        if self.combine_fn not in (standard._argmax_combine_tie_break_left, standard._argmax_combine_tie_break_fast):
            return reduce(self, operands)
        values, indexes = (np.moveaxis(each.handle.data, self.axis, 0) for each in operands)
        while len(values) > 1:  # a block's size is a power of two
            left_wins = values[0::2] >= values[1::2]
            values, indexes = (np.where(left_wins, each[0::2], each[1::2]) for each in (values, indexes))
        results = (np.moveaxis(each, 0, self.axis) if self.keep_dims else each[0] for each in (values, indexes))
        return tuple(self.to_tensor(result, operand.dtype) for result, operand in zip(results, operands))
