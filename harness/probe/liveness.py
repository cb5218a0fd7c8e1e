"""The signs that a server has died or restarted. No single one can be trusted.

A dead engine's server exits with status 0, a hung one answers /health with 200, a streamed crash is an
HTTP 200, and a restart policy can bring a container back before anybody has looked.

A server that is not ours may be one of several replicas at one address. Then a reading from another process is no
restart. It is one only if a process that was seen before never answers again.
"""

import signal
from dataclasses import dataclass, field

from harness.probe.endpoint import Endpoint, Metrics
from harness.records.failure import Gauges
from harness.records.measures import Counts
from harness.runtime.protocol import Instance, ProcessState

_ASKED_TO_STOP = {-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}
# Process start times are worked out from the host's clock, and vary a little.
_START_TOLERANCE = 0.005
_READINGS_EACH = 16  # of /metrics, for each replica. A fair balancer leaves one out less than once in 100,000 times
_MOST_REPLICAS = 32
OUT_OF_MEMORY = "the container was killed for exceeding its memory limit"
_MAY_BE_ALIVE = {200, "silent"}  # a busy server may not answer /health in time


@dataclass
class Liveness:
    """The signs of death or restart that have been seen during one boot. Once seen, a sign is kept."""

    instance: Instance
    endpoint: Endpoint
    starts: list[float] = field(default_factory=list)  # of the processes that answer at this address
    has_replicas: bool = False
    state: ProcessState = field(default_factory=lambda: ProcessState(running=True))
    progress: tuple[float, ...] = ()
    counts: Counts = field(default_factory=dict)
    gauges: Gauges | None = None  # at the latest look
    restarted: bool = False
    signs: dict[str, str] = field(default_factory=dict)
    _most_work: float | None = None  # the highest that its counters have been. A new process counts from 0

    def begin(self, first: Metrics) -> None:
        """Note which processes answer at the server's address, now that it is up. `first` is a reading of its metrics.

        A server that is not ours may be several replicas. So if it has metrics, they are read many times to meet each.
        """
        further_readings = () if self.instance.is_ours or first == Metrics() else range(_READINGS_EACH)
        for metrics in (first, *(self.endpoint.metrics() for _ in further_readings)):
            self.has_replicas |= self._is_another_process(metrics)
            self._note_process(metrics)

    @property
    def started(self) -> float | None:
        """When the server's process started, if that is known."""
        return self.starts[0] if self.starts else None

    @property
    def shows_restarts(self) -> bool:
        """True if a restart would leave a sign, even if no request or health check met it."""
        has_counters = self._most_work is not None and not self.has_replicas
        return self.instance.is_watched or bool(self.starts) or has_counters

    def note_restart(self, sign: str) -> None:
        """Note that the server has been restarted, and what shows it."""
        self.restarted = True
        self.signs.setdefault("restart", sign)

    def look_at_process(self) -> bool:
        """Check the server's process or container. Return True if any sign so far says that the server died.

        Each sign is kept in `signs`, in words. `member` names a member of the deployment, such as another node, that
        has ended.
        """
        state = self.instance.state()
        if not state.running or self.state.running:  # the state of a death is kept, even if it runs again
            self.state = state
        if state.oom_killed and not state.running:
            self.signs["memory"] = OUT_OF_MEMORY
        if state.member:
            ended = "lost a process" if state.exit_code is None else _describe_exit(state.exit_code)
            self.signs["node"] = f"the member {state.member} {ended}"
        elif state.exit_code is not None:
            self.signs.setdefault("exit", f"the server {_describe_exit(state.exit_code)}")
        if state.removed:
            self.signs["removed"] = "the container was removed"
        if state.restarts:
            self.note_restart("the container was restarted")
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
        elif health == 200 and not self.instance.is_ours and (status := self.endpoint.gateway_error()):
            self.signs.setdefault("health", f"a gateway answers /health, and gives {status} for the server behind it")
        elif health == 200:
            self._read_metrics()
        return self.look_at_process()

    def _read_metrics(self) -> None:
        """Read /metrics, and keep their progress, counters and gauges.

        If they come from a process that was not seen before, that is a restart, unless all earlier processes still
        answer: then the server has replicas. `starts` are the start times of the processes that were seen.
        """
        metrics = self.endpoint.metrics()
        if not self.restarted and self._is_another_process(metrics):
            if self._earlier_processes_answer():
                self.has_replicas = True
            elif self.starts:
                self.note_restart("the server's process start time changed")
            else:
                self.note_restart("the server's counters began again from 0")
        self._note_process(metrics)
        if self.has_replicas:  # two readings may be of two servers, so their difference means nothing
            metrics = Metrics()
        self.progress, self.counts, self.gauges = metrics.progress, metrics.counts, metrics.gauges

    def _is_another_process(self, metrics: Metrics) -> bool:
        """Return True if a reading of /metrics cannot be from any process that has been seen.

        Processes are told apart by their start times. Without those, a server that is not ours counts as another if its
        counters (`work`) are lower than they have been.
        """
        if self.starts:
            return all(differs(each, metrics.started) for each in self.starts)
        if self.instance.is_ours or metrics.work is None:
            return False
        return metrics.work < (self._most_work or 0)

    def _earlier_processes_answer(self) -> bool:
        """Return True if every process that has been seen at this address still answers there, as replicas would.

        It reads /metrics many times, until it has met each known start time. Without start times, one reading whose
        counters have not fallen is enough. A server that crashladder started has no replicas.
        """
        if self.instance.is_ours:
            return False
        missing = self.starts
        # Enough readings for a balancer to reach each known process and the new one, and at least four replicas.
        for _ in range(_READINGS_EACH * max(len(self.starts) + 1, 4)):
            metrics = self.endpoint.metrics()
            if metrics == Metrics():  # it is going down again, and each reading may take seconds
                return False
            if self.starts:
                missing = [each for each in missing if metrics.started is None or differs(each, metrics.started)]
                if not missing:
                    return True
            elif not self._is_another_process(metrics):
                return True
        return False

    def _note_process(self, metrics: Metrics) -> None:
        """Remember the start time of the process that gave a reading, if it is new, and the highest count of work."""
        is_new = all(differs(each, metrics.started) for each in self.starts)
        if metrics.started is not None and is_new and len(self.starts) < _MOST_REPLICAS:
            self.starts.append(metrics.started)
        if metrics.work is not None:
            self._most_work = max(metrics.work, self._most_work or 0)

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
