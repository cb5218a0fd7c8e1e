"""The time limits that tell a hung engine from a slow one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

# Until a prefill has been timed: a tenth of what a DGX Spark manages.
_SLOWEST_TOKENS_PER_SECOND = 200
# Attention makes a prefill's time grow faster than its length, though not yet as its square.
_GROWTH = 1.5
_MARGIN = 2
_SLOWEST_DECODE = 5  # tokens a second, for a request whose tokens are not streamed as they come
# Where only the probe's requests move the counters, they may be this much slower again, as on a CPU.
_WHEN_ALONE = 20


@dataclass
class Prefills:
    """The quickest prefill seen at each length in this run."""

    seconds: dict[int, float] = field(default_factory=dict)

    def learn(self, length: int, seconds: float) -> None:
        """Record that a prompt of this length gave its first token after so many seconds."""
        self.seconds[length] = min(seconds, self.seconds.get(length, seconds))

    def allowance(self, length: int) -> float:
        """Return the most seconds that a healthy server should need for the first token of a prompt this long.

        It is the time of the shortest known prompt that is at least as long, with a margin. If all were shorter, the
        longest one's time is scaled up. Before any was timed, a very slow server is assumed.
        """
        if not self.seconds:
            return length / _SLOWEST_TOKENS_PER_SECOND
        # A short prompt's time is mostly overhead, so the longest one is the best guide.
        known_length = min((n for n in self.seconds if n >= length), default=max(self.seconds))
        return float(_MARGIN * self.seconds[known_length] * max(1, length / known_length) ** _GROWTH)

    def allowance_for(self, prompts: Iterable[tuple[int, int]], *, counted: bool) -> float:
        """Return the seconds of silence to allow for several prompts, given as pairs of length and count.

        If the server has counters (`counted`), they move when one prompt is done, so the slowest prompt sets
        the limit. Without counters, the limit is the time of all the prompts together.
        """
        if counted:
            return max(self.allowance(length) for length, _ in prompts)
        return sum(self.allowance(length) * count for length, count in prompts)


@dataclass
class Patience:
    """For how long a server's counters may stand in for progress of the probe's own requests.

    Counters also move for other clients, and for a request that is computed again and again.
    """

    prefill: float  # the seconds that the probe's prompts are expected to take
    prompt_tokens: int
    generated_before: float | None  # the server's count when the probe began, if it may have other clients
    _generated: float = 0  # since then
    _others_served_at: float = -math.inf

    def note_generated(self, count: float, wanted: int, at: float) -> None:
        """Record the server's count of generated tokens at the time `at`, to learn whether it serves other clients.

        It does if the count has grown again, and by more than the probe's own requests can generate (`wanted`).
        """
        generated = 0 if self.generated_before is None else count - self.generated_before
        if generated > max(wanted, self._generated):
            self._generated, self._others_served_at = generated, at

    def others_served_since(self, at: float) -> bool:
        """Return True if another client has been served since that time."""
        return self._others_served_at > at

    def seconds(self, output_tokens: int, *, prefilling: bool) -> float:
        """Return how long the probe's requests may stay silent while only the server's counters move.

        That is the time of a very slow server for their prompts, if they are `prefilling`, and for `output_tokens`
        more. If no other client has been served, the counters can only be moving for this probe, and it is far longer.
        """
        prefill_seconds = max(self.prefill, self.prompt_tokens / _SLOWEST_TOKENS_PER_SECOND) if prefilling else 0
        seconds = prefill_seconds + output_tokens / _SLOWEST_DECODE
        return seconds if self.others_served_since(-math.inf) else seconds * _WHEN_ALONE


@dataclass
class Silence:
    """The time for which a server has shown no sign of work during one probe."""

    stall: float  # seconds of silence that are always allowed
    prefill: float  # further seconds that are allowed while a request waits for its first token
    since: float  # the time of the last sign of work
    _compiled_at: float = -math.inf
    _counters: tuple[float, ...] | None = None
    _moves: int = 0
    _longest_step: float = 0

    def note_activity(self, at: float) -> None:
        """Record a sign of work at this time."""
        self.since = max(self.since, at)

    def note_counters(self, counters: tuple[float, ...], at: float) -> None:
        """Record the server's progress counters at the time `at`. A change since the last reading is a sign of work.

        The changes are counted and the longest wait for one is kept, as a measure of the engine's pace.
        """
        if counters and self._counters is not None and counters != self._counters:
            self._moves += 1
            self._longest_step = max(self._longest_step, at - self.since)
            self.note_activity(at)
        self._counters = counters or self._counters

    def note_compiling(self, at: float) -> None:
        """Record that the server was compiling at this time."""
        self._compiled_at = at

    @property
    def compiled(self) -> bool:
        """Return True if the server compiled during this probe, whose time then says nothing about a prefill."""
        return self._compiled_at > -math.inf

    def is_hang(self, now: float, prefilling: bool) -> bool:
        """Return True if the server has neither worked nor compiled for longer than is allowed."""
        return now - max(self.since, self._compiled_at) > self.allowance(prefilling)

    def allowance(self, prefilling: bool) -> float:
        """Return the seconds of silence that are allowed."""
        # Counters that move during this prefill show its pace, which is better than an estimate.
        expected = _MARGIN * self._longest_step if self._moves >= 2 else self.prefill
        return self.stall + expected if prefilling else self.stall
