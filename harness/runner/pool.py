"""Hands out servers: reuses a live one while it can, replaces it when it must, and journals each boot.

The pool holds at most one server.
"""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

from harness.base.errors import UntestableError
from harness.base.signals import uninterrupted
from harness.probe.logs.resolved import resolved_settings
from harness.probe.outcome import Outcome
from harness.probe.triage import NEEDS_INDEXES, Circumstances, triage
from harness.probe.watch import Predecessor
from harness.records import events
from harness.records.state import Attempt
from harness.runner.options import Job
from harness.runner.recorder import Recorder
from harness.runner.server import LiveServer
from harness.runtime.builds import collect_env
from harness.runtime.builds.prepare import Preparer
from harness.runtime.log import Log
from harness.runtime.node import memory_cap
from harness.runtime.node.lease import Lease
from harness.runtime.protocol import Boot, PortTakenError
from harness.scenario import axes, gpu_count
from harness.scenario.schema import Server


class ServerPool:
    def __init__(self, job: Job, recorder: Recorder, lease: Lease, tick: Callable[[], None]) -> None:
        """`tick` is called while the pool waits, and may raise to end the run."""
        self._job, self._recorder, self._state, self._lease, self._tick = job, recorder, recorder.state, lease, tick
        self.preparer = Preparer(job.runtime, recorder.say)
        self.live: LiveServer | None = None
        self._predecessor: Predecessor | None = None
        self._last_failed = False  # so whatever answers next is a new server, even if it is not ours
        self._gpus_by_index = False

    def reusable(self, settings: Server, *, fresh: bool) -> LiveServer | None:
        """Return the live server if it has these settings, and is as fresh as asked or cannot be restarted."""
        live = self.live
        if live and live.settings == settings and (live.fresh or not fresh or not self._job.runtime.can_restart):
            return live
        return None

    def boot(self, settings: Server, step: events.Step) -> LiveServer | Attempt:
        """Replace the live server. If the new one does not come up, return the attempt that says why."""
        self.stop()
        if obstacle := self.preparer.obstacle(settings):
            outcome = Outcome.untestable(obstacle, lasting=True)
            return self._recorder.record_outcome(events.NotReady(boot=None, step=step, outcome=outcome))
        self._lease.until_free(self._recorder.say, self._tick)
        self._lease.xids()  # drops those from before this boot
        number, mark, began = len(self._state.boots) + 1, uuid.uuid4().hex, time.monotonic()
        self._recorder.record(events.Booting(boot=number, mark=mark, step=step))
        try:
            live = self._start(settings, number, mark)
            trouble = live.watch.until_ready(self._predecessor)
        except (PortTakenError, UntestableError) as error:
            trouble = Outcome.untestable(str(error), lasting=isinstance(error, UntestableError))
        seconds = round(time.monotonic() - began, 3)
        if trouble is None:
            self._record_ready(live, seconds)
            return live
        outcome = self.triage(trouble, step).model_copy(update={"seconds": seconds})
        attempt = self._recorder.record_outcome(events.NotReady(boot=number, step=step, outcome=outcome))
        self.stop()
        return attempt

    def triage(self, outcome: Outcome, step: events.Step) -> Outcome:
        """Judge an outcome of the live server in the light of what happened on the host meanwhile."""
        live, scenario, earlier = self.live, self._job.scenario, self._state.attempts_like(step)
        circumstances = Circumstances(
            look_for=scenario.look_for,
            expected=tuple(item.failure for item in self._job.expect if item.failure),
            varies_output_length=(scenario.axis or "").endswith("max_tokens"),
            git_bisect=self._job.options.git_bisect,
            memory_guard=live.guard.complaint if live else None,
            log_error=live.log.error.strerror if live and live.log.error else None,
            gpus_by_uuid=bool(self._lease.gpus) and not self._gpus_by_index,
            killed_before=outcome.killed
            and any(a.outcome.killed and (a.step.position == step.position or a.failure) for a in earlier),
            xids=self._lease.xids() if outcome.failure else (),
        )
        judged = triage(outcome, circumstances)
        self._gpus_by_index |= judged == NEEDS_INDEXES
        return judged

    def gpu_ids(self, settings: Server) -> tuple[str, ...] | None:
        """Return the GPUs to give a server, or None if its own settings choose them."""
        if not self._lease.manages:
            return None
        gpus = self._lease.gpus if gpu_count.uses_gpus(settings) else ()
        return tuple(str(gpu.index) if self._gpus_by_index else gpu.uuid for gpu in gpus)

    def stop(self, *, failed: bool = False) -> None:
        """Stop the live server, if there is one. `failed` says that a probe has killed it or left it stuck."""
        with uninterrupted():
            live, self.live = self.live, None
            if live is None:
                return
            self._last_failed |= failed
            awaited = live.awaited_restart(can_restart=self._job.runtime.can_restart, failed=self._last_failed)
            self._predecessor = self._predecessor or awaited
            try:
                live.stop()
            except UntestableError as error:
                self._recorder.record(events.Noted(text=f"{error}; --resume will try to remove it"))
            else:
                self._recorder.record(events.Stopped(boot=live.number))

    def _start(self, settings: Server, number: int, mark: str) -> LiveServer:
        job, recorder = self._job, self._recorder
        prepared = self.preparer.prepared(settings)
        capped = memory_cap.capped(prepared, self._lease.gpus)
        if capped != prepared and memory_cap.NOTE not in self._state.notes:
            recorder.record(events.Noted(text=memory_cap.NOTE))
        log = Log(recorder.folder / "logs" / f"boot-{number}" / "server.log", recorder.redactor)
        boot = Boot(number, mark, log, self.gpu_ids(settings))
        # An interrupt between starting a server and keeping hold of it would leave it running.
        with uninterrupted(), ExitStack() as undo:
            undo.callback(log.close)
            instance = job.runtime.start(capped, boot)
            undo.callback(instance.stop)
            self.live = live = LiveServer(job, settings, instance, boot, self._tick)
            undo.pop_all()
        live.fresh |= self._last_failed
        handle, launch = instance.handle(), instance.launch
        known = collect_env.from_settings(settings, handle, job.configs) if instance.is_ours else None
        data = None if isinstance(launch, str) else launch.masked(recorder.redactor)
        line = str(data or launch)
        recorder.record(events.Launched(boot=number, launch=line, launch_data=data, handle=handle, environment=known))
        return live

    def _record_ready(self, live: LiveServer, seconds: float) -> None:
        served, handle = live.watch.served, live.instance.handle()
        assert served is not None
        said = {"vllm": served.version, "max_model_len": served.max_model_len, "block_size": served.block_size}
        resolved = {key: value for key, value in said.items() if value} | resolved_settings(live.log.path)
        ready = events.Ready(boot=live.number, seconds=seconds, handle=handle, resolved=resolved, tokens=served.tokens)
        self._recorder.record(ready)
        self._predecessor, self._last_failed = None, False
        if not (self._job.verifying or set(axes.VERSION_AXES) & set(axes.varied(self._job.scenario))):
            self._require_same_build(live.number)

    def _require_same_build(self, number: int) -> None:
        """End the run if vLLM is not the one of its first boot, since two builds must not share a bracket."""
        first = next(boot for boot in self._state.boots.values() if boot.seconds)
        before, now = ((b.resolved.get("vllm"), b.handle.get("image")) for b in (first, self._state.boots[number]))
        for old, new in zip(before, now, strict=True):
            if old and new and old != new:
                raise UntestableError(f"vLLM has changed since this run began, from {old} to {new}; start a new run")
