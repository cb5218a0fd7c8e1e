"""Prompts that have the shape of a speculative step, which reads k + 1 tokens of each request.

vLLM tells some kinds of batch apart by their shape alone, so such a prompt can take a decode step's path.
"""

from typing import NamedTuple


class Shape(NamedTuple):
    """A prompt's length as a sum: so many `times` k, and a number `plus`."""

    times: int
    plus: int

    def length(self, k: int) -> int:
        return self.times * k + self.plus

    def __str__(self) -> str:
        times, plus = f"{self.times}k" if self.times > 1 else "k", f" + {self.plus}" if self.plus else ""
        return f"prompt = {times}{plus}"


ONE_STEP = Shape(1, 1)
SHAPES = (ONE_STEP, Shape(2, 2), Shape(1, 0), Shape(1, 2), Shape(3, 3))  # the likeliest first


def shape_of(prompt: int | None, k: int) -> Shape | None:
    """Return the shape that a prompt of this length has with k speculative tokens, or None if it has none."""
    return next((shape for shape in SHAPES if k and shape.length(k) == prompt), None)


def is_shape(text: str) -> bool:
    """Return True if a finding's `matches` names a shape, and False if it names a limit."""
    return text in map(str, SHAPES)
