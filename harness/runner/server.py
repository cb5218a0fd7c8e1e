"""One boot of a server, with its log, its watcher and its memory guard."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from harness.base import timing
from harness.base.errors import UntestableError
from harness.probe.watch import Predecessor, Watch
from harness.records.outcome import Outcome
from harness.runner.options import Job
from harness.runtime.machine.lease import Lease
from harness.runtime.protocol import Boot, Instance, PortTakenError
from harness.scenario import serve
from harness.scenario.schema import Server
from harness.standalone.supervisor.memory import MemoryGuard

_POLL, _REMOTE_POLL = 0.1, 0.25


class LiveServer:
    def __init__(
        self, job: Job, settings: Server, instance: Instance, boot: Boot, lease: Lease, tick: Callable[[], None]
    ) -> None:
        """Take hold of a server that has just been started, with a watcher and a guard on the host's memory.

        `settings` are the scenario's, before any patch or changed config was prepared. `lease` has the server's GPUs.
        `tick` is called during waits, and may raise to end the run.
        """
        self.number, self.log, self.settings, self.instance = boot.number, boot.log, settings, instance
        self.lease, self._tick, self.began = lease, tick, timing.now()
        self.boot_seconds = 0.0  # until it came up, or failed to
        self._stopping = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._booted: Future[Outcome | None] | None = None
        self.fresh = instance.untouched  # it has served no probe
        key = serve.api_key(settings) or os.environ.get("VLLM_API_KEY")
        self.watch = Watch(instance, boot.log, key, job.scenario.timeouts, tick)
        self.guard = MemoryGuard(boot.memory_floor if instance.is_ours else 0, instance.kill)

    def watch_boot(self, predecessor: Predecessor | None) -> None:
        """Begin to watch the server come up, in a thread of its own. `until_ready` waits for the result.

        `predecessor` is an old server at the same address, whose answers must not be taken for this one's.
        """

        def raise_if_stopping() -> None:
            if self._stopping.is_set():
                raise UntestableError("the server was stopped while it booted")

        def watch() -> Outcome | None:
            try:
                return self.watch.until_ready(predecessor, raise_if_stopping)
            except (PortTakenError, UntestableError) as error:
                return Outcome.untestable(str(error), lasting=isinstance(error, UntestableError))
            finally:
                self.boot_seconds = round(timing.now() - self.began, 3)

        self._booted = self._thread.submit(watch)

    def until_ready(self) -> Outcome | None:
        """Wait until the server serves and return None, or return the outcome of a boot that failed."""
        assert self._booted is not None
        while not wait([self._booted], _POLL).done:
            self._tick()
        return self._booted.result()

    @property
    def died_unused(self) -> bool:
        """Return True if the server came up, and has ended since."""
        came_up = bool(self._booted and self._booted.done() and self._booted.result() is None)
        try:
            return came_up and self.watch.liveness.look()  # which is True if it has died
        except UntestableError:
            return True

    def leave_idle(self, seconds: float) -> None:
        """Send nothing for this long, or until the server dies."""
        deadline = timing.now() + seconds
        liveness = self.watch.liveness
        # Of a server that is not ours, only its routes may show that it went and came back.
        has_died = liveness.look_at_process if self.instance.is_ours else liveness.look
        while (left := deadline - timing.now()) > 0 and not has_died():
            self._tick()
            timing.sleep(min(left, _POLL if self.instance.is_ours else _REMOTE_POLL))

    def awaited_restart(self, *, can_restart: bool, failed: bool) -> Predecessor | None:
        """Return this server as a `Predecessor` if it must be gone before the next one counts as up, or else None.

        That concerns only a server which crashladder did not start and which still seems alive, since it keeps
        answering. `can_restart` says that there is a command to restart it. Without one, a restart is awaited only if a
        probe has `failed` on it.
        """
        liveness = self.watch.liveness
        seems_alive = self.watch.served and not liveness.signs  # it came up, and has shown no sign of death
        if self.instance.is_ours or not seems_alive:
            return None
        # Without a start time to compare, a restart command has to be trusted.
        awaited = liveness.started is not None if can_restart else failed
        if not awaited:
            return None
        return Predecessor(started=liveness.started, serves_others=self.watch.serves_others and not can_restart)

    def stop(self) -> None:
        """End the server. Raises UntestableError if it cannot be removed."""
        self._stopping.set()
        self._thread.shutdown()
        self.guard.close()
        try:
            self.instance.stop()
        finally:
            self.log.close()
