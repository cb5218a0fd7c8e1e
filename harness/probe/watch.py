"""Watches one boot: until it serves, and through each probe."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from harness.diagnosis.failure import Cause, Kind, Symptom
from harness.probe.autopsy import Autopsy
from harness.probe.endpoint import Endpoint, Served
from harness.probe.measures import difference
from harness.probe.outcome import Outcome, Status
from harness.probe.replies import Ending, Reply
from harness.probe.stall import Prefills, Silence
from harness.probe.vitals import Vitals, differs
from harness.runtime.base import Instance, PortTakenError
from harness.runtime.log import Log
from harness.scenario.schema import Point, Timeouts

if TYPE_CHECKING:
    from harness.probe.workload import Load

_POLL = 0.1
_LOG_POLL = 5.0
# After a worker's segfault, /health has been seen to stay 200 for 2.7 s.
_STILL_ALIVE = 3.5
_MESSAGE_TOKENS = 0.5  # for each character of literal messages; an overestimate


@dataclass(frozen=True)
class Predecessor:
    """A server at the same address that must be gone before another counts as up."""

    started: float | None


class Watch:
    def __init__(
        self, instance: Instance, log: Log, api_key: str | None, timeouts: Timeouts, tick: Callable[[], None]
    ) -> None:
        self._instance, self._log, self._timeouts, self._tick = instance, log, timeouts, tick
        self._endpoint = Endpoint(instance, api_key)
        self.vitals = Vitals(instance, self._endpoint)
        self.served: Served | None = None
        self._since = 0

    def close(self) -> None:
        self._endpoint.close()

    def until_ready(self, predecessor: Predecessor | None = None) -> Outcome | None:
        """None once the server serves; else what became of it. Raises PortTakenError."""
        import_module("harness.probe.workload")  # its client takes a second to load, which a boot has to spare
        autopsy = Autopsy(self.vitals, self._log, 0, self._tick, booting=True)
        began = log_read = time.monotonic()
        doomed = False
        while not self.vitals.look_at_process():
            health = self._endpoint.health() if self._instance.is_listening() else None
            if health == 404 and not self._instance.is_ours:
                return Outcome.untestable(f"{self._instance.url}/health is a 404, so that is not vLLM", lasting=True)
            if health == 200:
                started = self._endpoint.metrics().started
                is_new = predecessor is None or differs(predecessor.started, started)
                if is_new and (served := self._endpoint.describe()):
                    self.served, self.vitals.started = served, started
                    self._instance.sync_log()
                    self._since = self._log.size
                    return None
            else:
                predecessor = None
            now = time.monotonic()
            if now - began > self._timeouts.boot:
                return self._too_slow(autopsy)
            # A failed start can hang in its own shutdown. It gets one more round to exit by itself.
            if now - log_read > _LOG_POLL and self._instance.is_ours:
                if doomed:
                    break
                doomed, log_read = autopsy.read().failed_to_start, now
            self._tick()
            time.sleep(_POLL)

        outcome = autopsy.of_death()
        if outcome.failure and "ddress already in use" in outcome.failure.message:
            raise PortTakenError(outcome.failure.message)
        return outcome

    def _too_slow(self, autopsy: Autopsy) -> Outcome:
        waited = f"{self._timeouts.boot:g} s"
        if not self._instance.is_ours:
            return Outcome.untestable(f"no new server answered at {self._instance.url} in {waited}", lasting=True)
        reading = autopsy.read()
        if reading.fatal:
            return autopsy.failure(Symptom.BOOT, reading.cause(), f"it was not serving after {waited}")
        detail = f"the server was not serving after {waited}; if it is only slow, raise timeouts.boot"
        return Outcome.untestable(detail, lasting=True)

    def probe(self, point: Point, seed: int, prefills: Prefills) -> Outcome:
        from harness.probe.workload import Load

        assert self.served is not None
        # The probe before may be the one that killed it, so the log is read from there.
        autopsy = Autopsy(self.vitals, self._log, self._since, self._tick)
        offset = self._log.size
        length = point.request.length or int(len(str(point.request.messages)) * _MESSAGE_TOKENS)
        before = self._endpoint.metrics().counts
        load = Load(self._endpoint, self.served, point, seed)
        try:
            hung = self._wait(load, prefills.allowance(length) * point.workload.concurrency)
            seconds = time.monotonic() - load.started
            if hung:
                outcome = autopsy.of_hang(f"no progress for {hung:.0f} s, while the server stayed up")
            else:
                outcome = self._judge(load.reply, autopsy, offset)
        finally:
            load.close()

        if outcome.status == Status.PASS and load.first_token:
            prefills.learn(length, load.first_token)
        self._since = offset if outcome.status == Status.PASS else self._log.size
        return outcome.model_copy(
            update={
                "answered": load.reply is not None and load.reply.ending == Ending.SERVED,
                "seconds": round(seconds, 4),
                "first_token_seconds": load.first_token and round(load.first_token, 4),
                "prompt_tokens": load.prompt_tokens or None,
                "stride": load.stride,
                "counted": difference(before, self.vitals.counts) if outcome.status == Status.PASS else {},
                "generated_tokens": load.generated_tokens or None,
            }
        )

    def _wait(self, load: "Load", prefill: float) -> float | None:
        """Until the load ends or the server dies. If it hangs instead, the seconds that it was silent."""
        silence = Silence(self._timeouts.stall, prefill, load.started)
        silence.read(self.vitals.progress, load.started)
        interval = min(self._timeouts.stall / 4, 2)
        looked = load.started
        while not load.done.wait(_POLL):
            self._tick()
            if time.monotonic() - looked < interval:
                continue
            if self.vitals.look():
                load.done.wait(1)  # the reply is worth having, if one is coming
                break
            looked = time.monotonic()
            silence.hear(load.heard_at)
            silence.read(self.vitals.progress, looked)
            if silence.too_long(looked, load.prefilling > 0) and not load.done.is_set():
                return looked - silence.since
        return None

    def _judge(self, reply: Reply | None, autopsy: Autopsy, offset: int) -> Outcome:
        dead = self.vitals.look()
        if reply is None:
            return autopsy.of_death("the request got no answer") if dead else Outcome.untestable("no reply")
        if reply.ending == Ending.REJECTED and dead:
            return Outcome.untestable(f"the server was gone after it rejected the request ({reply.detail})")
        if reply.ending == Ending.SERVED and not dead:
            return Outcome(status=Status.PASS)
        if reply.ending in {Ending.REJECTED, Ending.SHORT} and not dead:
            return Outcome(status=Status.REJECTED, detail=reply.detail)

        deadline = time.monotonic() + _STILL_ALIVE
        while not dead and time.monotonic() < deadline:
            self._tick()
            time.sleep(2 * _POLL)
            dead = self.vitals.look()
        # An API server can outlive its engine and go on saying that it is healthy.
        if dead or autopsy.read().fatal or "EngineCore encountered an issue" in reply.detail:
            return autopsy.of_death(reply.detail or "the request was answered in full")

        autopsy.since = offset
        cause = autopsy.read().cause()
        if cause.kind == Kind.NONE and reply.ending != Ending.ERROR:
            return Outcome.untestable(f"{reply.detail}, though the server stayed up")
        if cause.kind == Kind.NONE:
            cause = Cause(kind=Kind.UNKNOWN, message=reply.detail)
        return autopsy.failure(Symptom.REQUEST_ERROR, cause, reply.detail, "the engine stayed up")
