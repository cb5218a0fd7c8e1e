"""Works out speed, acceptance and cache figures from the growth of vLLM's counters."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count, takewhile

from harness.records.measures import Counts, Measures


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
    """Compute the speed, acceptance and cache figures from the growth of the counters. One without data is None.

    The tokens a second leave out each request's first. The acceptance length adds the target's own token to those
    accepted of each draft. Older releases of vLLM have other counters for the prefix cache (`old_cache`).
    """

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
