"""Hands out servers: reuses a live one while it can, replaces it when it must, and journals each boot.

Only the live server is probed. Spares boot beside it, each on GPUs of its own, and are no part of the run until one
becomes the live server. Servers share their host's memory and ports. So after trouble that may come of that, servers
boot alone until it has come alone too.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from harness.base.errors import UntestableError
from harness.base.signals import uninterrupted
from harness.base.terms import Kind
from harness.builds import collect_env
from harness.builds.prepare import Preparer
from harness.journal.state import EndedProbe
from harness.logs.kinds import DEATH_NOTICE
from harness.logs.resolved import resolved_settings
from harness.probe.triage import NEEDS_INDEXES, Circumstances, triage
from harness.probe.watch import Predecessor
from harness.records import events
from harness.records.failure import one_line
from harness.records.outcome import Outcome, Status
from harness.releases import facts
from harness.runner.options import Job
from harness.runner.recorder import Recorder
from harness.runner.server import LiveServer
from harness.runner.slots import Slots
from harness.runtime import own_flags
from harness.runtime.log import Log
from harness.runtime.machine import host, memory_cap
from harness.runtime.machine.lease import Lease
from harness.runtime.protocol import Boot, NodeNews, PortTakenError
from harness.runtime.registry import as_run
from harness.scenario import axes, gpu_count, release, time_limits
from harness.scenario.schema import Server
from harness.scenario.versions import NIGHTLY
from harness.search.ahead.spares import arrange

_SPARE_WAIT = 5  # seconds for a stopped server's memory to be freed, after which a spare is left out
_REPLICAS = "several replicas share this address, and each probe reaches only one; to bisect, give the URL of one"
_REBOOT_SECONDS = 600  # for which a silent node is waited for, to see whether it has rebooted


class ServerPool:
    def __init__(self, job: Job, recorder: Recorder, slots: Slots, tick: Callable[[], None]) -> None:
        """`tick` is called while the pool waits, and may raise to end the run."""
        self._job, self._recorder, self._state, self._slots, self._tick = job, recorder, recorder.state, slots, tick
        self.preparer = Preparer(job.runtime, job.catalog, recorder.say)
        self.live: LiveServer | None = None
        self.spares: list[LiveServer] = []
        self.size = len(slots.leases)  # how many servers may be up or booting
        self.reset: str | None = None  # which other node has rebooted
        self._predecessor: Predecessor | None = None
        self._last_failed = False  # so whatever answers next is a new server, even if it is not ours
        self._gpus_by_index = False
        self._had_company = False  # another server was up or booting while the live one was
        self._doubted: str | None = None  # how a boot has failed in company, and not alone so far
        self._last_used: list[Lease] = []  # of the servers that have been stopped since the last boot
        self._seen_alone: set[str] = set()

    @property
    def room(self) -> int:
        """How many spares there may be."""
        return 0 if self._doubted else self.size - 1

    def reusable(self, settings: Server, *, fresh: bool) -> LiveServer | None:
        """Return the live server if it has these settings, and is as fresh as asked or cannot be restarted."""
        live = self.live
        if live and live.settings == settings and (live.fresh or not fresh or not self._job.runtime.can_restart):
            return live
        return None

    def boot(self, settings: Server, step: events.Probe, expected: Sequence[Server]) -> LiveServer | EndedProbe:
        """Replace the live server. If the new one does not come up, return the attempt that says why.

        `expected` are the servers that may be wanted after it.
        """
        self.stop()
        self._last_used.clear()
        if refusal := self._certain_refusal(settings):
            outcome = Outcome(status=Status.UNTESTABLE, detail=refusal, lasting=True, refused=True)
            return self._recorder.record_outcome(events.NotReady(boot=None, step=step, outcome=outcome))
        if obstacle := self.preparer.obstacle(settings):
            outcome = Outcome.untestable(obstacle, lasting=True).model_copy(
                update={"absent": self.preparer.is_absent(settings)}
            )
            return self._recorder.record_outcome(events.NotReady(boot=None, step=step, outcome=outcome))
        began = time.monotonic()
        live = self._take_spare(settings, step) or self._start(settings, step, self._wait_for_lease(), spare=False)
        if isinstance(live, LiveServer):
            self.keep_spares(expected, step)
            if (trouble := live.until_ready()) is None:
                self._record_ready(live)
                self.keep_spares(expected, step)  # in case some GPUs were not free at first
                return live
            number, seconds = live.number, live.boot_seconds
        else:
            (number, trouble), seconds = live, round(time.monotonic() - began, 3)
        outcome = self._in_its_company(trouble, self._unless_broken(settings, self.triage(trouble, step)))
        not_ready = events.NotReady(boot=number, step=step, outcome=outcome.model_copy(update={"seconds": seconds}))
        attempt = self._recorder.record_outcome(not_ready)
        self.stop()
        return attempt

    def _unless_broken(self, settings: Server, outcome: Outcome) -> Outcome:
        """Return a failed boot as `untestable` if its environment is broken, and `look_for` does not ask for that."""
        is_asked_for = self._job.scenario.look_for and outcome.wanted
        if not (outcome.failure and self.live and self.live.instance.is_ours) or is_asked_for:
            return outcome
        defect = self.preparer.defect(settings, self.gpu_ids(settings, self.live.lease))
        return Outcome.untestable(defect, lasting=True) if defect else outcome

    def _dump_after(self, settings: Server) -> int | None:
        """Return after how many seconds of a stuck step vLLM is to write its stacks, if it surely has that flag."""
        named = as_run(settings, self._job.runtime)
        is_today = named.vllm == NIGHTLY and release.build_of(named).facts.takes(own_flags.WATCHDOG)
        version = self.preparer.version(settings) or release.certain_version(named)
        can_dump = is_today or facts.surely_has(version, own_flags.WATCHDOG)
        return max(int(self._job.scenario.timeouts.stall / 2), 1) if can_dump else None

    def _certain_refusal(self, settings: Server) -> str | None:
        """Return why vLLM is sure to refuse a server's flags, unless a refusal is what the scenario is about."""
        if self._job.asks_for(Kind.CONFIG_ERROR):
            return None
        return release.certain_refusal(as_run(settings, self._job.runtime))

    def keep_spares(self, expected: Sequence[Server], step: events.Probe) -> None:
        """Start as many of these servers as there is room for, and stop other spares to make that room."""
        wanted = [each for each in expected if self.preparer.is_ready(each) and not self._certain_refusal(each)]
        unwanted, missing = arrange([each.settings for each in self.spares], wanted, self.room)
        self._stop_spares([self.spares[index] for index in unwanted])
        for settings in missing:
            if lease := self._free_lease(_SPARE_WAIT):
                self._start(settings, step, lease, spare=True)
        self._had_company |= bool(self.spares)

    def triage(self, outcome: Outcome, step: events.Probe) -> Outcome:
        """Judge an outcome of the live server in the light of what happened on the host meanwhile."""
        if self.live and self._had_company and (self.live.guard.complaint or outcome.killed):
            self.size = 1
            self._go_alone("a server was killed beside others, perhaps for lack of the host's memory")
            complaint = self.live.guard.complaint
            return Outcome.untestable(complaint) if complaint else Outcome.death("the server was killed")
        live, scenario, earlier = self.live, self._job.scenario, self._state.attempts_like(step)
        news = self._news(outcome)
        circumstances = Circumstances(
            look_for=scenario.look_for,
            expected=tuple(item.failure for item in self._job.expect if item.failure),
            varies_output_length=(scenario.axis or "").endswith("max_tokens"),
            git_bisect=self._job.options.git_bisect,
            memory_guard=(live.guard.complaint if live else None) or news.memory_guard,
            node_reset=news.reset,
            unsent=bool(live and live.watch.found_dead),
            node_lost=news.lost,
            log_error=live.log.error.strerror if live and live.log.error else None,
            gpus_by_uuid=bool(self._slots.gpus) and not self._gpus_by_index,
            killed_before=outcome.killed
            and any(a.outcome.killed and (a.step.position == step.position or a.failure) for a in earlier),
            dropped_before=outcome.dropped and any(attempt.outcome.dropped for attempt in self._state.attempts),
            xids=tuple(dict.fromkeys((*live.lease.xids(), *news.xids))) if live and outcome.failure else (),
        )
        judged = triage(outcome, circumstances)
        self._gpus_by_index |= judged == NEEDS_INDEXES
        return judged

    def _news(self, outcome: Outcome) -> NodeNews:
        """Ask the live server's other nodes about an outcome that one of them may explain."""

        def waiting(activity: str) -> None:
            self._recorder.say(activity)
            self._tick()

        if self.live is None or outcome.status in {Status.PASS, Status.REJECTED}:
            return NodeNews()
        news = self.live.instance.news(min(self._job.scenario.timeouts.boot, _REBOOT_SECONDS), waiting)
        self.reset = self.reset or news.reset
        return news

    def gpu_ids(self, settings: Server, lease: Lease) -> tuple[str, ...] | None:
        """Return the GPUs to give a server, or None if its own settings choose them."""
        if not lease.manages:
            return None
        gpus = lease.gpus if gpu_count.uses_gpus(settings) else ()
        return tuple(str(gpu.index) if self._gpus_by_index else gpu.uuid for gpu in gpus)

    def stop(self, *, failed: bool = False) -> None:
        """Stop the live server, if there is one. `failed` says that a probe has killed it or left it stuck."""
        with uninterrupted():
            live, self.live = self.live, None
            if live is None:
                return
            self._last_failed |= failed
            self._last_used.append(live.lease)
            awaited = live.awaited_restart(can_restart=self._job.runtime.can_restart, failed=self._last_failed)
            self._predecessor = self._predecessor or awaited
            self._end(live)

    def close(self) -> None:
        """Stop every server."""
        with uninterrupted():
            self._last_used += [each.lease for each in self.spares]
            self.stop()
            self._stop_spares(self.spares)

    def until_freed(self) -> None:
        """Wait until the servers that were stopped last have given their memory back. Raises UntestableError."""
        for lease in self._last_used:
            lease.until_free(self._recorder.say, lambda: None)

    def _stop_spares(self, spares: Sequence[LiveServer]) -> None:
        with uninterrupted():
            self.spares = [each for each in self.spares if each not in spares]
            for each in spares:
                self._end(each)

    def _end(self, server: LiveServer) -> None:
        try:
            server.stop()
        except UntestableError as error:
            said: events.Event = events.Noted(text=f"{error}; --resume will try to remove it")
        else:
            said = events.Stopped(boot=server.number)
        # On a full disk the other servers must still be stopped, and the next event reports it.
        with suppress(UntestableError):
            self._recorder.record(said)

    def _take_spare(self, settings: Server, step: events.Probe) -> LiveServer | None:
        """Make the oldest spare with these settings the live server. If there is none, make room for a new one."""
        self._stop_spares([each for each in self.spares if each.settings == settings and each.died_unused])
        found = next((each for each in self.spares if each.settings == settings), None)
        self._had_company = bool(self.spares)
        if found:
            with uninterrupted():
                self.spares.remove(found)
                self.live = found
            self._recorder.record(events.Taken(boot=found.number, step=step))
        return found

    def _in_its_company(self, trouble: Outcome, judged: Outcome) -> Outcome:
        """Return the outcome of a failed boot. If it has failed so only in company, the next servers boot alone.

        A crash still counts, since it must come again before it is confirmed. What would be believed at once does not.
        """
        key = trouble.failure.signature if trouble.failure else trouble.detail
        if not self._had_company:
            self._seen_alone.add(key)
        if key in self._seen_alone:
            self._doubted = None if self._doubted == key else self._doubted
            return judged
        self._doubted, is_final = key, judged.lasting or (judged.failure and judged.failure.kind == Kind.CONFIG_ERROR)
        self._go_alone("a boot failed beside others, which may be the reason, unless it fails so alone too")
        what = one_line(trouble.failure) if trouble.failure else trouble.detail
        return Outcome.untestable(f"it is tried again alone: {what}") if is_final else judged

    def _go_alone(self, why: str) -> None:
        self._stop_spares(self.spares)
        self._recorder.record(events.Noted(text=f"went on with one server at a time: {why}"))

    def _unused_leases(self) -> list[Lease]:
        taken = [each.lease for each in (self.live, *self.spares) if each]
        return [each for each in self._slots.leases if each not in taken]

    def _free_lease(self, seconds: float) -> Lease | None:
        """Return GPUs that no server has and whose memory is free, or None if there are none within this time."""
        deadline = time.monotonic() + seconds
        while not (found := next(filter(Lease.is_free, self._unused_leases()), None)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found

    def _wait_for_lease(self) -> Lease:
        """Return free GPUs for the live server. Where another program has taken its own, it gets those of a spare."""
        if not self._free_lease(_SPARE_WAIT if self.spares else 0):
            self._stop_spares(self.spares[-1:])
        lease = self._free_lease(_SPARE_WAIT if self.size > 1 else 0) or self._unused_leases()[0]
        lease.until_free(self._recorder.say, self._tick)
        return lease

    def _start(
        self, settings: Server, step: events.Probe, lease: Lease, *, spare: bool
    ) -> LiveServer | tuple[int, Outcome]:
        """Start a server on a lease's GPUs. If it cannot be started, return its number and the reason."""
        lease.xids()  # drops those from before this boot
        number, mark = len(self._state.boots) + len(self._state.spares) + 1, uuid.uuid4().hex
        self._recorder.record(events.Booting(boot=number, mark=mark, step=step, spare=spare))
        try:
            return self._launch(settings, number, mark, lease, spare=spare)
        except (PortTakenError, UntestableError) as error:
            return number, Outcome.untestable(str(error), lasting=isinstance(error, UntestableError))

    def _launch(self, settings: Server, number: int, mark: str, lease: Lease, *, spare: bool) -> LiveServer:
        job, recorder = self._job, self._recorder
        prepared = self.preparer.prepared(settings)
        installed = self.preparer.installed(settings) if job.runtime.starts_server else None
        capped = memory_cap.capped(prepared, lease.gpus)
        if capped != prepared and memory_cap.NOTE not in self._state.notes:
            recorder.record(events.Noted(text=memory_cap.NOTE))
        path, is_private = (
            recorder.folder / "logs" / f"boot-{number}" / "server.log",
            self._state.started.may_quote_others,
        )
        log = Log(path, recorder.redactor, keeps=DEATH_NOTICE, owner_only=is_private)
        floor = host.default_floor() if job.options.min_free_memory is None else job.options.min_free_memory
        boot = Boot(number, mark, log, self.gpu_ids(settings, lease), floor, self._dump_after(settings))
        # An interrupt between starting a server and keeping hold of it would leave it running.
        with uninterrupted(), ExitStack() as undo:
            undo.callback(log.close)
            instance = job.runtime.start(time_limits.extended(capped, job.scenario), boot)
            undo.callback(instance.stop)
            live = LiveServer(job, settings, instance, boot, lease, self._tick)
            if spare:
                self.spares.append(live)
            else:
                self.live = live
            undo.pop_all()
        live.fresh |= self._last_failed
        handle, launch = instance.handle(), instance.deployment
        known = instance.environment(recorder.redactor)
        if job.runtime.starts_server:
            known = collect_env.from_settings(settings, handle, job.configs, job.catalog)
            known = known.model_copy(update={"installed": installed})
        data = None if isinstance(launch, str) else launch.masked(recorder.redactor)
        line = str(data or launch)
        recorder.record(events.Launched(boot=number, launch=line, deployment=data, handle=handle, environment=known))
        live.watch_boot(self._predecessor)
        return live

    def _record_ready(self, live: LiveServer) -> None:
        served, handle = live.watch.served, live.instance.handle()
        assert served is not None
        said = {"vllm": served.version, "max_model_len": served.max_model_len, "block_size": served.block_size}
        resolved = {key: value for key, value in said.items() if value} | resolved_settings(live.log.path)
        ready = events.Ready(
            boot=live.number,
            seconds=live.boot_seconds,
            handle=handle,
            resolved=resolved,
            tokens=served.tokens,
            model=None if live.instance.is_ours else served.model,
            shows_restarts=live.watch.liveness.shows_restarts,
        )
        self._recorder.record(ready)
        self.preparer.note_served(live.settings, served.version)
        if live.watch.liveness.has_replicas and _REPLICAS not in self._state.notes:
            self._recorder.record(events.Noted(text=_REPLICAS))
        self._predecessor, self._last_failed = None, False
        if not (self._job.verifying or set(axes.VERSION_AXES) & set(axes.varied(self._job.scenario))):
            self._require_same_build(live.number)
        if not (live.instance.is_ours or any(map(axes.needs_boot, axes.varied(self._job.scenario)))):
            self._require_same_server(live.number)

    def _require_same_server(self, number: int) -> None:
        """End the run if a server that is not ours has come back as another, which would share the first's bracket."""
        first, now = next(boot for boot in self._state.boots.values() if boot.seconds), self._state.boots[number]
        limits = (boot.resolved.get("max_model_len") for boot in (first, now))
        for what, (old, new) in {"model": (first.model, now.model), "max_model_len": limits}.items():
            if old and new and old != new:
                raise UntestableError(f"the server came back as another: its {what} was {old}, and is now {new}")

    def _require_same_build(self, number: int) -> None:
        """End the run if vLLM is not the one of its first boot, since two builds must not share a bracket."""
        first = next(boot for boot in self._state.boots.values() if boot.seconds)
        before, now = ((b.resolved.get("vllm"), b.handle.get("image")) for b in (first, self._state.boots[number]))
        for old, new in zip(before, now, strict=True):
            if old and new and old != new:
                raise UntestableError(
                    f"vLLM has changed since this run began, from {old} to {new}", cure="start a new run"
                )
