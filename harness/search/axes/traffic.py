"""An amount of traffic, such as a number of requests. Earlier probes would add to it, so each gets a fresh server."""

from harness.search.axes.axis import Axis
from harness.search.evidence.values import Edge


class TrafficAxis(Axis):
    is_always_fresh = True

    def may_pass_beyond(self, edge: Edge) -> list[int]:
        """More traffic includes less, so it cannot pass where less has failed."""
        return []
