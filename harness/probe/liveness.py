"""The signs that a server has died or restarted. No single one can be trusted.

A dead engine's server exits with status 0, a hung one answers /health with 200, a streamed crash is an
HTTP 200, and a restart policy can bring a container back before anybody has looked.
"""

import signal
from dataclasses import dataclass, field

from harness.probe.endpoint import Endpoint
from harness.probe.failure import Gauges
from harness.probe.measures import Counts
from harness.runtime.protocol import Instance, ProcessState

_ASKED_TO_STOP = {-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}
# Process start times are worked out from the host's clock, and vary a little.
_START_TOLERANCE = 0.005
_MAY_BE_ALIVE = {200, "silent"}  # a busy server may not answer /health in time


@dataclass
class Liveness:
    """The signs of death or restart that have been seen during one boot. Once seen, a sign is kept."""

    instance: Instance
    endpoint: Endpoint
    started: float | None = None
    state: ProcessState = field(default_factory=lambda: ProcessState(running=True))
    progress: tuple[float, ...] = ()
    counts: Counts = field(default_factory=dict)
    gauges: Gauges | None = None  # at the latest look
    restarted: bool = False
    signs: dict[str, str] = field(default_factory=dict)

    def look_at_process(self) -> bool:
        """Check the server's process or container. Return True if any sign so far says that the server died."""
        state = self.instance.state()
        if not state.running or self.state.running:
            self.state = state
        if state.oom_killed and not state.running:
            self.signs["memory"] = "the container was killed for using too much memory"
        if state.node:
            ended = "lost a process" if state.exit_code is None else _describe_exit(state.exit_code)
            self.signs["node"] = f"the member on node {state.node} {ended}"
        elif state.exit_code is not None:
            self.signs.setdefault("exit", f"the server {_describe_exit(state.exit_code)}")
        if state.removed:
            self.signs["removed"] = "the container was removed"
        if state.restarts:
            self.restarted = True
            self.signs["restarts"] = "the container was restarted"
        return bool(self.signs)

    def look(self) -> bool:
        """Check /health, /metrics and the process. Return True if any sign so far says that the server died."""
        self.gauges = None
        health = self.endpoint.health()
        if health not in _MAY_BE_ALIVE:  # one lost connection may be the network's fault, so ask again
            health = self.endpoint.health()
        if health not in _MAY_BE_ALIVE:
            said = "refused the connection" if health == "refused" else f"answered {health}"
            self.signs.setdefault("health", f"/health {said}")
        elif health == 200:
            metrics = self.endpoint.metrics()
            self.progress, self.counts, self.gauges = metrics.progress, metrics.counts, metrics.gauges
            if differs(self.started, metrics.started):
                self.restarted = True
                self.signs["started"] = "the server's process start time changed"
        return self.look_at_process()

    @property
    def stopped_from_outside(self) -> bool:
        """Return True if something else removed the server's container, or ended it with a signal to stop."""
        return self.state.removed or self.state.exit_code in _ASKED_TO_STOP

    @property
    def killed(self) -> bool:
        """Return True if SIGKILL ended the server, other than for its container's memory limit."""
        return self.state.exit_code == -signal.SIGKILL and not self.state.oom_killed


def differs(before: float | None, now: float | None) -> bool:
    """Return True if two process start times are both known and are different."""
    return before is not None and now is not None and abs(before - now) > _START_TOLERANCE


def _describe_exit(code: int) -> str:
    """Put an exit code into words. A negative code is a signal."""
    if -code in set(signal.Signals):
        return f"was ended by {signal.Signals(-code).name}"
    return f"exited with status {code}"
