"""Shortens a scenario's lengths together, so that they keep their order and their small distances."""

from collections.abc import Callable, Iterable

Scale = Callable[[int], int]

SHORT = 128  # a length up to this stays as it is
_WIDEST_GAP, _NARROWEST_GAP = 256, 16
_ROOM = 4096  # for all the gaps


def scale_for(lengths: Iterable[int]) -> Scale:
    """Return what takes the place of each of these lengths. Every wide gap between two of them is narrowed."""
    long_ones = sorted({length for length in lengths if length > SHORT})
    gap = min(max(_ROOM // max(len(long_ones), 1), _NARROWEST_GAP), _WIDEST_GAP)
    scaled, old, new = {}, SHORT, SHORT
    for length in long_ones:
        new += min(length - old, gap)
        scaled[length], old = new, length
    return lambda length: scaled.get(length, length)
