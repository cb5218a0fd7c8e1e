"""One boot of a server, with its log, its watcher and its memory guard."""

import os
import time
from collections.abc import Callable

from harness.probe.watch import Predecessor, Watch
from harness.runner.options import Job
from harness.runtime.node import host
from harness.runtime.protocol import Boot, Instance
from harness.scenario import serve
from harness.scenario.schema import Server

_POLL = 0.1


class LiveServer:
    def __init__(self, job: Job, settings: Server, instance: Instance, boot: Boot, tick: Callable[[], None]) -> None:
        """`settings` are the scenario's, before any patch or changed config was prepared."""
        self.number, self.log, self.settings, self.instance = boot.number, boot.log, settings, instance
        self._tick = tick
        self.fresh = instance.untouched  # it has served no probe
        key = serve.api_key(settings) or os.environ.get("VLLM_API_KEY")
        self.watch = Watch(instance, boot.log, key, job.scenario.timeouts, tick)
        floor = host.default_floor() if job.options.min_free_memory is None else job.options.min_free_memory
        self.guard = host.MemoryGuard(floor if instance.is_ours else 0, instance.kill)

    def leave_idle(self, seconds: float) -> None:
        """Send nothing for this long, or until the server dies."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not self.watch.liveness.look_at_process():
            self._tick()
            time.sleep(min(left, _POLL))

    def awaited_restart(self, *, can_restart: bool, failed: bool) -> Predecessor | None:
        """Return this server if the next boot must wait for it to go, as one that is not ours keeps answering."""
        liveness = self.watch.liveness
        if self.instance.is_ours or not self.watch.served or liveness.signs:
            return None
        # Without a start time to compare, a restart command has to be trusted.
        awaited = liveness.started is not None if can_restart else failed
        return Predecessor(liveness.started) if awaited else None

    def stop(self) -> None:
        """End the server. Raises UntestableError if it cannot be removed."""
        self.guard.close()
        self.watch.close()
        try:
            self.instance.stop()
        finally:
            self.log.close()
