"""The growth of vLLM's counters during a probe, and the figures that are computed from it."""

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
