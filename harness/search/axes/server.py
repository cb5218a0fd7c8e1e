"""A setting of the server, such as k. Each value needs a boot of its own, and can then be probed many times."""

from collections.abc import Sequence

from harness.records.problem import Problem
from harness.search.axes.axis import Axis, halfway
from harness.search.evidence.values import Values
from harness.search.probes import NextProbe, ScoredProbe

# These cover all but an eighth of the stretch between a passing rung and one that vLLM refuses.
_TRIES_BELOW_REFUSAL = 3
_HALVINGS = 3  # of the gap above the lowest rung, before that is tried itself


class ServerAxis(Axis):
    sets_up_server = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.starts_at_top = not (problem.midpoint or problem.scan or problem.listed)
        self._is_new = not (problem.last_boundary or problem.neighbour)  # no earlier search has seen its top rung
        # With many settings it is the small values that fail. So only another variant can show that it is not these.
        self._may_skip_lowest = bool(problem.neighbour) and not (problem.known or problem.every_rung)

    def rungs_to_try(self, values: Values, failure: ScoredProbe | None) -> Sequence[int]:
        """Return the rungs that still matter, the highest first. A new search always tries it, to find a window."""
        rungs = super().rungs_to_try(values, failure)
        if not self.starts_at_top:
            return rungs
        top = [self.highest] if self._is_new or self.highest in rungs else []
        needless = self.needless_rungs(values)
        return [*top, *(rung for rung in rungs if rung not in needless)]

    def needless_rungs(self, values: Values) -> set[int]:
        """The lowest rung is needless once a higher value has passed, where large values fail in another variant."""
        is_needless = self.starts_at_top and self._may_skip_lowest and values.passing and not values.failing
        return {self.lowest} - values.probed if is_needless else set()

    def value_below(self, fails_at: int) -> int:
        """Return the middle one of the rungs below a failing value, or else the middle value.

        The lowest rung comes last, or after a few such halvings, since by then every value may well fail.
        """
        if between := [rung for rung in self.rungs[1:] if rung < fails_at]:
            return between[len(between) // 2]
        distance = fails_at - self.lowest
        is_near = distance <= self.tolerance or distance * 2**_HALVINGS <= self.rungs[1] - self.lowest
        return self.lowest if is_near else self.lowest + distance // 2

    def around_blocked_end(self, values: Values) -> NextProbe | None:
        """Return a probe between an end rung that cannot be tested and the values that could, or None.

        While nothing has failed, a few values are tried between the highest pass and a rung above it that vLLM refuses.
        That is not done if the host or the harness has blocked some value (`troubled`).
        """
        if values.failing:
            return super().around_blocked_end(values)
        tried_between_rungs = values.probed.difference(self.rungs)
        if not values.passing or values.troubled or len(tried_between_rungs) >= _TRIES_BELOW_REFUSAL:
            return None
        return halfway(max(values.passing), values.first_blocked_beyond(1))
