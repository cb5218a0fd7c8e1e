"""The values that midpoint bisection may try next."""


def midpoints(low: int, high: int, depth: int) -> list[int]:
    """Return every value that midpoint bisection may try in its next `depth` probes."""
    if high - low < 2 or not depth:
        return []
    middle = low + round((high - low) / 2)
    return [middle, *midpoints(low, middle, depth - 1), *midpoints(middle, high, depth - 1)]
