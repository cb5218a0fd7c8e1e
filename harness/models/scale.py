"""Scales the lengths of a server and of its requests down together, so that 131,072 becomes 512."""

from dataclasses import dataclass
from math import ceil

LENGTHS = {"prompt_tokens", "max_tokens", "shared_prefix"}  # the settings of a request that are scaled
NEAR = 256  # a length within this of the limit keeps its distance from it
_SHORT = 128  # no length is scaled below this


@dataclass(frozen=True)
class Scale:
    """Maps lengths so that `anchor` becomes `small`. It keeps their order, and their distance if they are near it."""

    anchor: int
    small: int

    def __call__(self, length: int) -> int:
        """Return the length that takes the place of this one, once the limit `anchor` has been lowered to `small`.

        A length near the anchor keeps its exact distance from it. One further off is scaled in proportion, but a short
        one is not made shorter than `_SHORT`.
        """
        beyond = length - self.anchor
        if beyond > NEAR:
            return self.small + NEAR + ceil((beyond - NEAR) * self.small / self.anchor)
        if beyond >= -NEAR:
            return self.small + beyond
        return max(length * (self.small - NEAR) // (self.anchor - NEAR), min(length, _SHORT))
