"""A setting of the request, such as its length. One server answers for every value, until a failure kills it."""

from harness.records.problem import Hint, Problem
from harness.search.axes.axis import Axis
from harness.search.evidence.values import Edge

_SMALLEST_POWER = 5  # no table or buffer is expected to have fewer than 32 places
_SHORTEST_PERIOD, _COMMON_PERIOD = 16, 256  # vLLM's usual block size, and a multiple of nearly all its others


class RequestAxis(Axis):
    shares_server = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._is_baseline = problem.midpoint  # plain bisection, with no prices and no hints
        self._wait_with_spares = problem.wait
        self._reaches = problem.reaches  # how far past its length a request may read
        self.can_sweep = problem.can_sweep and not self._is_baseline

    def prefers_passes(self) -> bool:
        """A pass costs seconds and a failure costs a boot. Only the baseline, midpoint bisection, ignores that."""
        return not self._is_baseline

    def restart_seconds(self, boot_seconds: float) -> float:
        """The wait is less than a boot where a spare server is on its way."""
        return boot_seconds if self._wait_with_spares is None else self._wait_with_spares

    def round_numbers(self) -> list[Hint]:
        """Return the lengths at which a request first reads past a power of two."""
        sizes = [2**power for power in range(_SMALLEST_POWER, self.highest.bit_length() + 1)]
        # A request reads up to `reach` positions past its length, so these are the first to exceed `size`.
        lengths = {size + 1 - reach for size in sizes for reach in self._reaches}
        return [Hint(length - 1, length) for length in sorted(lengths) if length > self.lowest]

    def may_fail_before(self, edge: Edge) -> list[int]:
        """Return values that lie a likely period away from the first failing value, on the passing side.

        They fail only if the failure is periodic. The periods are the largest power of two that fits, and a common one.
        """
        room = abs(edge.fails_at - (self.lowest if edge.direction > 0 else self.highest))
        if room < _SHORTEST_PERIOD:
            return []
        # Periods are block sizes, and any power of two divides a larger one. They may not start at the first rung.
        longest = 2 ** (room.bit_length() - 1)
        periods = (longest, min(longest, _COMMON_PERIOD))
        return [edge.fails_at - edge.direction * period for period in periods if period > edge.width]
