"""How much the sanitizer looked at."""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel


class Looked(BaseModel, frozen=True):
    counts: dict[str, int] = {}  # of values or accesses, for each check that attached
    kernels: tuple[str, ...] = ()  # those of Triton that ran under the interpreter


def in_all(parts: Iterable[Looked | None]) -> Looked | None:
    """Return the sum of what some probes looked at, or None if none of them had the sanitizer."""
    counts, kernels = Counter[str](), set[str]()
    for part in filter(None, parts):
        counts.update(part.counts)
        kernels.update(part.kernels)
    return Looked(counts=counts, kernels=tuple(sorted(kernels))) if counts else None
