"""Hands out servers: reuses a live one while it can, replaces it when it must, and journals each boot.

Only the live server is probed. Spares boot beside it, each on GPUs of its own, and are no part of the run until one
becomes the live server. Servers share their host's memory and ports. So after trouble that may come of that, servers
boot alone until it has come alone too.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from harness.base import timing
from harness.base.errors import UntestableError
from harness.base.signals import uninterrupted
from harness.base.terms import Kind
from harness.builds import collect_env
from harness.builds.prepare import Preparer
from harness.journal.state import EndedProbe
from harness.logs.describe import one_line
from harness.logs.kinds import DEATH_NOTICE
from harness.logs.resolved import resolved_settings
from harness.probe.triage import NEEDS_INDEXES, Circumstances, triage
from harness.probe.watch import Predecessor
from harness.records import events
from harness.records.doing import Running
from harness.records.outcome import Outcome, Status
from harness.releases import facts
from harness.runner import same_server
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
        self._doubted: str | None = None  # how a boot has failed beside others, and not alone so far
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

    def boot(self, settings: Server, probe: events.Probe, expected: Sequence[Server]) -> LiveServer | EndedProbe:
        """Replace the live server. If the new one does not come up, return how the probe ended.

        `expected` are the servers that may be wanted after it.
        """
        self.stop()
        self._last_used.clear()
        if outcome := self._cannot_start(settings):
            return self._recorder.record_outcome(events.NotReady(boot=None, probe=probe, outcome=outcome))
        began = timing.now()
        live = self._take_spare(settings, probe) or self._start(settings, probe, self._wait_for_lease(), spare=False)
        if not isinstance(live, LiveServer):
            number, why = live
            return self._failed_boot(settings, probe, number, why, round(timing.now() - began, 3))
        self.keep_spares(expected, probe)
        if trouble := live.until_ready():
            return self._failed_boot(settings, probe, live.number, trouble, live.boot_seconds)
        self._record_ready(live)
        self.keep_spares(expected, probe)  # in case some GPUs were not free at first
        return live

    def _cannot_start(self, settings: Server) -> Outcome | None:
        """Download and install what a server needs. Return an outcome if it is not worth a boot, and else None."""
        if refusal := self._certain_refusal(settings):
            return Outcome(status=Status.UNTESTABLE, detail=refusal, lasting=True, refused=True)
        if obstacle := self.preparer.obstacle(settings):
            outcome = Outcome.untestable(obstacle, lasting=True)
            return outcome.model_copy(update={"absent": self.preparer.is_absent(settings)})
        return None

    def _failed_boot(
        self, settings: Server, probe: events.Probe, number: int, trouble: Outcome, seconds: float
    ) -> EndedProbe:
        """Judge and journal a boot that did not come up, and stop what is left of it."""
        outcome = self.triage(trouble, probe)
        outcome = self._unless_broken(settings, outcome)
        outcome = self._unless_crowded(trouble, outcome).model_copy(update={"seconds": seconds})
        ended = self._recorder.record_outcome(events.NotReady(boot=number, probe=probe, outcome=outcome))
        self.stop()
        return ended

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

    def keep_spares(self, expected: Sequence[Server], probe: events.Probe) -> None:
        """Start as many of these servers as there is room for, and stop other spares to make that room."""
        wanted = [each for each in expected if self.preparer.is_ready(each) and not self._certain_refusal(each)]
        unwanted, missing = arrange([each.settings for each in self.spares], wanted, self.room)
        self._stop_spares([self.spares[index] for index in unwanted])
        for settings in missing:
            if lease := self._free_lease(timing.waits().for_gpus):
                self._start(settings, probe, lease, spare=True)
        self._had_company |= bool(self.spares)

    def triage(self, outcome: Outcome, probe: events.Probe) -> Outcome:
        """Judge an outcome of the live server in the light of what happened on the host meanwhile."""
        if self.live and self._had_company and (self.live.guard.complaint or outcome.killed):
            self.size = 1
            self._go_alone("a server was killed beside others, perhaps for lack of the host's memory")
            complaint = self.live.guard.complaint
            return Outcome.untestable(complaint) if complaint else Outcome.death("the server was killed")
        judged = triage(outcome, self._circumstances(outcome, probe))
        self._gpus_by_index |= judged == NEEDS_INDEXES
        return judged

    def _circumstances(self, outcome: Outcome, probe: events.Probe) -> Circumstances:
        """Gather what else is known of an outcome: from the scenario, earlier probes, the nodes and the live server."""
        job, live, news = self._job, self.live, self._news(outcome)
        known = Circumstances(
            look_for=job.scenario.look_for,
            expected=tuple(item.failure for item in job.expect if item.failure),
            varies_output_length=(job.scenario.axis or "").endswith("max_tokens"),
            git_bisect=job.options.git_bisect,
            memory_guard=news.memory_guard,
            node_reset=news.reset,
            node_lost=news.lost,
            gpus_by_uuid=bool(self._slots.gpus) and not self._gpus_by_index,
            killed_before=outcome.killed and self._was_killed_before(probe),
            dropped_before=outcome.dropped and any(each.outcome.dropped for each in self._state.ended_probes),
        )
        if live is None:
            return known
        xids = (*live.lease.xids(), *news.xids) if outcome.failure else ()
        return replace(
            known,
            memory_guard=live.guard.complaint or news.memory_guard,
            unsent=bool(live.watch.found_dead),
            log_error=live.log.error.strerror if live.log.error else None,
            xids=tuple(dict.fromkeys(xids)),
        )

    def _was_killed_before(self, probe: events.Probe) -> bool:
        """Return True if the same work has had a server killed at this value, or has counted a kill as a failure."""
        kills = [each for each in self._state.ended_like(probe) if each.outcome.killed]
        return any(each.probe.position == probe.position or each.failure for each in kills)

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
        """Stop a server and journal that, or note that it could not be removed."""
        try:
            server.stop()
        except UntestableError as error:
            said: events.Event = events.Noted(text=f"{error}; --resume will try to remove it")
        else:
            said = events.Stopped(boot=server.number)
        # On a full disk the other servers must still be stopped, and the next event reports it.
        with suppress(UntestableError):
            self._recorder.record(said)

    def _take_spare(self, settings: Server, probe: events.Probe) -> LiveServer | None:
        """Make the oldest living spare with these settings the live server, and return it. None if there is none."""
        self._stop_spares([each for each in self.spares if each.settings == settings and each.died_unused])
        found = next((each for each in self.spares if each.settings == settings), None)
        self._had_company = bool(self.spares)
        if found:
            with uninterrupted():
                self.spares.remove(found)
                self.live = found
            self._recorder.record(events.Taken(boot=found.number, probe=probe))
        return found

    def _unless_crowded(self, trouble: Outcome, judged: Outcome) -> Outcome:
        """Return the outcome of a failed boot. If it has failed so only beside others, the next servers boot alone.

        A crash still counts, since it must come again before it is confirmed. What would be believed at once does not.
        """
        key = trouble.failure.signature if trouble.failure else trouble.detail
        if not self._had_company:
            self._seen_alone.add(key)
        if key in self._seen_alone:
            if self._doubted == key:
                self._doubted = None
            return judged
        self._doubted = key
        is_final = judged.lasting or (judged.failure and judged.failure.kind == Kind.CONFIG_ERROR)
        self._go_alone("a boot failed beside others, which may be the reason, unless it fails so alone too")
        what = one_line(trouble.failure) if trouble.failure else trouble.detail
        return Outcome.untestable(f"it is tried again alone: {what}") if is_final else judged

    def _go_alone(self, why: str) -> None:
        """Stop the spares, and note why."""
        self._stop_spares(self.spares)
        self._recorder.record(events.Noted(text=f"went on with one server at a time: {why}"))

    def _unused_leases(self) -> list[Lease]:
        taken = [each.lease for each in (self.live, *self.spares) if each]
        return [each for each in self._slots.leases if each not in taken]

    def _free_lease(self, seconds: float) -> Lease | None:
        """Return GPUs that no server has and whose memory is free, or None if there are none within this time."""
        deadline = timing.now() + seconds
        while not (found := next(filter(Lease.is_free, self._unused_leases()), None)) and timing.now() < deadline:
            timing.sleep(0.1)
        return found

    def _wait_for_lease(self) -> Lease:
        """Return free GPUs for the live server. Where another program has taken its own, it gets those of a spare."""
        if not self._free_lease(timing.waits().for_gpus if self.spares else 0):
            self._stop_spares(self.spares[-1:])
        lease = self._free_lease(timing.waits().for_gpus if self.size > 1 else 0) or self._unused_leases()[0]
        lease.until_free(self._recorder.say, self._tick)
        return lease

    def _start(
        self, settings: Server, probe: events.Probe, lease: Lease, *, spare: bool
    ) -> LiveServer | tuple[int, Outcome]:
        """Start a server on a lease's GPUs. If it cannot be started, return its number and the reason."""
        lease.xids()  # drops those from before this boot
        number, mark = len(self._state.boots) + len(self._state.spares) + 1, uuid.uuid4().hex
        self._recorder.record(events.Booting(boot=number, mark=mark, probe=probe, spare=spare))
        try:
            return self._launch(settings, number, mark, lease, spare=spare)
        except (PortTakenError, UntestableError) as error:
            return number, Outcome.untestable(str(error), lasting=isinstance(error, UntestableError))

    def _launch(self, settings: Server, number: int, mark: str, lease: Lease, *, spare: bool) -> LiveServer:
        """Start a server, keep it as the live one or as a spare, and journal its launch. It is not ready yet."""
        job = self._job
        prepared = self.preparer.prepared(settings)
        installed = self.preparer.installed(settings) if job.runtime.starts_server else None
        capped = memory_cap.capped(prepared, lease.gpus)
        if capped != prepared:
            self._note_once(memory_cap.NOTE)
        path = self._recorder.folder / "logs" / f"boot-{number}" / "server.log"
        log = Log(path, self._recorder.redactor, keeps=DEATH_NOTICE, owner_only=self._state.started.may_quote_others)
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
        self._record_launch(live, installed)
        live.watch_boot(self._predecessor)
        return live

    def _record_launch(self, live: LiveServer, installed: str | None) -> None:
        """Journal how a server was started, and what is known of its vLLM before it is up."""
        job, redactor = self._job, self._recorder.redactor
        handle, deployment = live.instance.handle(), live.instance.deployment
        environment = live.instance.environment(redactor)
        if job.runtime.starts_server:
            environment = collect_env.from_settings(live.settings, handle, job.configs, job.catalog)
            environment = environment.model_copy(update={"installed": installed})
        masked = None if isinstance(deployment, str) else deployment.masked(redactor)
        line = str(masked or deployment)
        self._recorder.record(
            events.Launched(boot=live.number, launch=line, deployment=masked, handle=handle, environment=environment)
        )

    def _note_once(self, text: str) -> None:
        if text not in self._state.notes:
            self._recorder.record(events.Noted(text=text))

    def _record_ready(self, live: LiveServer) -> None:
        """Journal what a server that has come up says of itself. End the run if it is not the server it was."""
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
        if live.watch.liveness.has_replicas:
            self._note_once(_REPLICAS)
        self._predecessor, self._last_failed = None, False
        self._require_same_server(live)

    def _require_same_server(self, live: LiveServer) -> None:
        """Raise UntestableError if a server differs from the run's first in a way that nobody has asked for."""
        first = next(boot for boot in self._state.boots.values() if boot.seconds)
        now, varied = self._state.boots[live.number], axes.varied(self._job.scenario)
        if isinstance(self._job.doing, Running) and set(varied).isdisjoint(axes.VERSION_AXES):
            same_server.require_same_build(first, now)
        if not live.instance.is_ours and not any(map(axes.needs_boot, varied)):
            same_server.require_same_model(first, now)
