"""Tells a stuck engine from a slow one."""

from collections.abc import Iterable
from dataclasses import dataclass, field

# Until a prefill has been timed: a tenth of what a DGX Spark manages.
_SLOWEST_TOKENS_PER_SECOND = 200
# Attention makes a prefill's time grow faster than its length, though not yet as its square.
_GROWTH = 1.5
_MARGIN = 2


@dataclass
class Prefills:
    """The quickest prefill seen at each length in this run."""

    seconds: dict[int, float] = field(default_factory=dict)

    def learn(self, length: int, seconds: float) -> None:
        self.seconds[length] = min(seconds, self.seconds.get(length, seconds))

    def allowance(self, length: int) -> float:
        """The longest that a healthy server should take to give the first token."""
        if not self.seconds:
            return length / _SLOWEST_TOKENS_PER_SECOND
        # A short prompt's time is mostly overhead, so the longest one is the best guide.
        known = min((n for n in self.seconds if n >= length), default=max(self.seconds))
        return float(_MARGIN * self.seconds[known] * max(1, length / known) ** _GROWTH)

    def allowance_for(self, waiting: Iterable[tuple[int, int]], *, counted: bool) -> float:
        """For prompts of these lengths, so many at once. A server's counters move as soon as one of them is done."""
        each = [self.allowance(length) * (1 if counted else many) for length, many in waiting]
        return max(each) if counted else sum(each)


@dataclass
class Silence:
    """How long a server has shown no sign of work, and how long it may."""

    stall: float
    prefill: float
    since: float
    _counters: tuple[float, ...] | None = None
    _moves: int = 0
    _longest_step: float = 0

    def hear(self, at: float) -> None:
        self.since = max(self.since, at)

    def read(self, counters: tuple[float, ...], at: float) -> None:
        if counters and self._counters is not None and counters != self._counters:
            self._moves += 1
            self._longest_step = max(self._longest_step, at - self.since)
            self.hear(at)
        self._counters = counters or self._counters

    def too_long(self, now: float, prefilling: bool) -> bool:
        # Counters that move during this prefill show its pace, which beats any estimate of it.
        expected = _MARGIN * self._longest_step if self._moves >= 2 else self.prefill
        return now - self.since > self.stall + expected * prefilling
