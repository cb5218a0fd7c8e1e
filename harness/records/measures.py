"""The growth of vLLM's counters during a probe, and the figures that are computed from it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count, takewhile

from pydantic import BaseModel

Counts = dict[str, float]


class Measures(BaseModel, frozen=True):
    """Speed, acceptance and cache figures. Each is None if the server lacks its counter, or that counted nothing."""

    ttft_seconds: float | None = None
    tokens_per_second: float | None = None  # of one request, after its first token
    acceptance_rate: float | None = None
    acceptance_length: float | None = None  # as in vLLM's log, with the target's own token
    acceptance_by_position: tuple[float, ...] | None = None
    cache_hit_tokens: int | None = None
    cache_hit_rate: float | None = None


def difference(before: Mapping[str, float], after: Mapping[str, float]) -> Counts:
    """Return how much each counter grew. Return nothing if one fell, since the server then restarted in between."""
    grown = {name: round(value - before[name], 6) for name, value in after.items() if name in before}
    return grown if all(value >= 0 for value in grown.values()) else {}


def total(counts: Iterable[Mapping[str, float]]) -> Counts:
    """Add up the counts of several probes."""
    summed: Counter[str] = Counter()
    for each in counts:
        summed.update(each)
    return dict(summed)


def measures(counts: Mapping[str, float]) -> Measures:
    """Compute the speed, acceptance and cache figures from the growth of the counters."""

    def ratio(amount: float | None, whole: str) -> float | None:
        return round(amount / counts[whole], 4) if amount is not None and counts.get(whole) else None

    decoded = counts.get("generated", 0) - counts.get("first_tokens", 0)
    per_draft = ratio(counts.get("accepted"), "drafts")
    positions = takewhile(counts.__contains__, (f"accepted_at_{position}" for position in count()))
    by_position = tuple(rate for name in positions if (rate := ratio(counts[name], "drafts")) is not None)
    cache = "cache" if "cache_hits" in counts else "old_cache"
    hits = counts.get(f"{cache}_hits") if counts.get(f"{cache}_queries") else None
    return Measures(
        ttft_seconds=ratio(counts.get("first_token_seconds"), "first_tokens"),
        tokens_per_second=ratio(decoded, "decode_seconds") if decoded > 0 else None,
        acceptance_rate=ratio(counts.get("accepted"), "drafted"),
        acceptance_length=None if per_draft is None else round(1 + per_draft, 4),
        acceptance_by_position=by_position or None,
        cache_hit_tokens=None if hits is None else int(hits),
        cache_hit_rate=ratio(hits, f"{cache}_queries"),
    )
