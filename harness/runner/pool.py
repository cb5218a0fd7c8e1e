"""Keeps at most one server up: reuses it while it can, replaces it when it must, and always clears it away."""

import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.base.errors import UntestableError
from harness.base.redact import Redactor
from harness.base.signals import uninterrupted
from harness.base.terms import Kind, Say, Symptom
from harness.models import hub
from harness.models.configs import Configs
from harness.probe.endpoint import Served
from harness.probe.logs.resolved import resolved_settings
from harness.probe.outcome import Outcome, Status
from harness.probe.postmortem import KILLED
from harness.probe.stall import Prefills
from harness.probe.watch import Predecessor, Watch
from harness.records import events
from harness.records.state import BootRecord, RunState
from harness.runtime.builds import collect_env
from harness.runtime.builds.prepare import Alterations
from harness.runtime.log import Log
from harness.runtime.node.host import MemoryGuard
from harness.runtime.node.lease import Lease
from harness.runtime.protocol import Boot, Instance, PortTakenError, Runtime
from harness.scenario import axes, gpu_count, serve
from harness.scenario.schema import Point, Scenario, Server

_NO_UUIDS = re.compile(r"invalid literal for int\(\).*'GPU-")


@dataclass
class _Up:
    number: int
    server: Server
    instance: Instance
    log: Log
    watch: Watch
    guard: MemoryGuard
    fresh: bool


@dataclass
class ServerPool:
    scenario: Scenario
    runtime: Runtime
    configs: Configs
    folder: Path
    state: RunState
    redactor: Redactor
    record: Callable[[events.Event], None]
    say: Say
    tick: Callable[[], None]
    memory_floor: int
    lease: Lease
    skips_dead_boots: bool  # a server that dies at boot is untestable, unless that is what is looked for

    def __post_init__(self) -> None:
        self._up: _Up | None = None
        self._predecessor: Predecessor | None = None
        self._died = False  # the last server failed, so whatever answers next is new
        self._obstacles: dict[str, str | None] = {}
        self._prefills = Prefills()
        self.altered = Alterations(self.runtime).of
        self._by_index = False

    @property
    def number(self) -> int | None:
        return self._up.number if self._up else None

    @property
    def served(self) -> Served | None:
        return self._up.watch.served if self._up else None

    def obstacle(self, server: Server) -> str | None:
        """Checks and fetches what a server needs, once, and says what keeps it from booting."""
        needs = repr((server.image, server.container, server.venv, server.command, *hub.models(server)))
        needs += repr((server.patch, server.target_config, server.draft_config))
        if needs not in self._obstacles:
            try:
                self.runtime.prepare(server, self.say)
                self.altered(server)
                self._obstacles[needs] = None
            except UntestableError as error:
                self._obstacles[needs] = str(error)
        return self._obstacles[needs]

    def suits(self, server: Server, fresh: bool) -> bool:
        """Whether the live server will do."""
        up = self._up
        return bool(up and up.server == server and (up.fresh or not fresh or not self.runtime.can_restart))

    def boot(self, server: Server, step: events.Step) -> bool:
        """Replaces the live server. If the new one does not come up, that is recorded as the step's outcome."""
        self.stop()
        if obstacle := self.obstacle(server):
            self.record(events.NotReady(boot=None, step=step, outcome=Outcome.untestable(obstacle, lasting=True)))
            return False
        self.lease.until_free(self.say, self.tick)
        self.lease.xids()  # any so far are not this server's
        number, mark, began = len(self.state.boots) + 1, uuid.uuid4().hex, time.monotonic()
        self.record(events.Booting(boot=number, mark=mark, step=step))
        try:
            up = self._start(server, number, mark)
            handle = up.instance.handle()
            known = collect_env.known(server, handle, self.configs) if up.instance.is_ours else None
            self.record(events.Launched(boot=number, launch=up.instance.launch, handle=handle, environment=known))
            outcome = up.watch.until_ready(self._predecessor)
        except PortTakenError as error:
            outcome = Outcome.untestable(str(error))
        except UntestableError as error:
            outcome = Outcome.untestable(str(error), lasting=True)

        seconds = round(time.monotonic() - began, 3)
        if outcome is not None:
            outcome = self._weigh(outcome, step).model_copy(update={"seconds": seconds})
            self.record(events.NotReady(boot=number, step=step, outcome=outcome))
            self.stop()
            return False
        assert up.watch.served is not None
        said = {"vllm": up.watch.served.version, "max_model_len": up.watch.served.max_model_len}
        resolved = {key: value for key, value in said.items() if value} | resolved_settings(up.log.path)
        handle, tokens = up.instance.handle(), up.watch.served.tokens
        self.record(events.Ready(boot=number, seconds=seconds, handle=handle, resolved=resolved, tokens=tokens))
        self._predecessor, self._died = None, False
        self._require_same_build(self.state.boots[number])
        return True

    def _require_same_build(self, boot: BootRecord) -> None:
        """Probes of two builds of vLLM must not share a bracket, unless the build is what varies."""
        if self.state.started.verifying or set(axes.VERSION_AXES) & set(axes.varied(self.scenario)):
            return
        first = next(earlier for earlier in self.state.boots.values() if earlier.seconds)
        before, now = ((each.resolved.get("vllm"), each.handle.get("image")) for each in (first, boot))
        for old, new in zip(before, now, strict=True):
            if old and new and old != new:
                raise UntestableError(f"vLLM has changed since this run began, from {old} to {new}; start a new run")

    def _start(self, server: Server, number: int, mark: str) -> _Up:
        log = Log(self.folder / "logs" / f"boot-{number}" / "server.log", self.redactor)
        # An interrupt between starting a server and knowing of it would leave it running.
        with uninterrupted():
            try:
                instance = self.runtime.start(self.altered(server), Boot(mark, log, self.gpu_ids(server)))
            except BaseException:
                log.close()
                raise
            key = serve.api_key(server) or os.environ.get("VLLM_API_KEY")
            watch = Watch(instance, log, key, self.scenario.timeouts, self.tick)
            guard = MemoryGuard(self.memory_floor if instance.is_ours else 0, instance.kill)
            self._up = _Up(number, server, instance, log, watch, guard, instance.untouched or self._died)
        return self._up

    def gpu_ids(self, server: Server) -> tuple[str, ...] | None:
        if not self.lease.manages:
            return None
        gpus = self.lease.gpus if gpu_count.uses_gpus(server) else ()
        return tuple(str(gpu.index) if self._by_index else gpu.uuid for gpu in gpus)

    def probe(self, point: Point, step: events.Step, reference: Mapping[str, Any] | None) -> None:
        up = self._up
        assert up is not None
        number = self.state.probes + 1
        self.record(events.ProbeSent(probe=number, boot=up.number, fresh=up.fresh, step=step))
        up.fresh = False
        try:
            outcome = self._weigh(up.watch.probe(point, step.seed, self._prefills, reference), step)
        except UntestableError as error:
            outcome = Outcome.untestable(str(error))
        self.record(events.ProbeEnded(probe=number, outcome=outcome))
        if up.log.error:
            raise UntestableError(f"cannot write {up.log.path}: {up.log.error.strerror}; --resume goes on from here")
        if not outcome.server_survives:
            self._died = bool(outcome.failure)
            self.stop()

    def _weigh(self, outcome: Outcome, step: events.Step) -> Outcome:
        """Keeps trouble in the host or the configuration from being blamed on vLLM."""
        up, failure, look_for = self._up, outcome.failure, self.scenario.look_for
        if up and up.guard.complaint:
            return Outcome.untestable(up.guard.complaint, lasting=True)
        if (
            outcome.status == Status.PASS
            and outcome.stopped_early
            and (self.scenario.axis or "").endswith("max_tokens")
        ):
            return outcome.model_copy(
                update={"status": Status.REJECTED, "detail": "the reply ended before that many tokens"}
            )
        if failure is None:
            return outcome
        if up and up.log.error:
            return Outcome.untestable(f"the server failed, but its log was lost: {up.log.error.strerror}")
        if self.lease.gpus and not self._by_index and _NO_UUIDS.search(failure.message):
            self._by_index = True
            return Outcome.untestable("this vLLM cannot read a GPU's UUID, so it gets indexes from now on")
        if failure.message == KILLED and not self._killed_before(step):
            return Outcome.untestable(KILLED)
        wanted = look_for is None or look_for.matches(failure)
        refusal = failure.kind == Kind.CONFIG_ERROR and not (look_for and look_for.kind == Kind.CONFIG_ERROR and wanted)
        if failure.symptom == Symptom.BOOT and (refusal or (self.skips_dead_boots and not (look_for and wanted))):
            detail = f"vLLM would not start: {failure.message}"
            return Outcome(status=Status.UNTESTABLE, detail=detail, lasting=True, refused=True)
        return outcome.model_copy(
            update={"wanted": wanted, "failure": failure.model_copy(update={"xids": self.lease.xids()})}
        )

    def _killed_before(self, step: events.Step) -> bool:
        """One SIGKILL may be anybody's. The same again at the same point is the point's doing."""
        return any(
            (a.outcome.detail == KILLED and a.step.position == step.position)
            or (a.outcome.status == Status.FAILURE and getattr(a.outcome.failure, "message", "") == KILLED)
            for a in (self.state.asides[step.trial] if step.aside else self.state.evidence[step.variant])
        )

    def _must_go(self, up: _Up) -> Predecessor | None:
        """A server that is not ours goes on answering, stuck or not, until it is restarted."""
        liveness = up.watch.liveness
        if up.instance.is_ours or not up.watch.served or liveness.signs:
            return None
        # Without a start time to compare, a restart command has to be taken at its word.
        awaited = liveness.started is not None if self.runtime.can_restart else self._died
        return Predecessor(liveness.started) if awaited else None

    def stop(self) -> None:
        with uninterrupted():
            up, self._up = self._up, None
            if up is None:
                return
            up.guard.close()
            self._predecessor = self._predecessor or self._must_go(up)
            up.watch.close()
            try:
                up.instance.stop()
            except UntestableError as error:
                self.record(events.Noted(text=f"{error}; --resume will try to clear it away"))
                return
            finally:
                up.log.close()
            self.record(events.Stopped(boot=up.number))
