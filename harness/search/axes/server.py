"""A setting of the server, such as k. Each value needs a boot of its own, and can then be probed many times."""

from harness.search.axes.axis import Axis, halfway
from harness.search.evidence.values import Values
from harness.search.probes import NextProbe

# These cover all but an eighth of the stretch between a passing rung and one that vLLM refuses.
_TRIES_BELOW_REFUSAL = 3


class ServerAxis(Axis):
    sets_up_server = True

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
