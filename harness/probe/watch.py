"""The watcher of one boot. It waits until the server serves, then sends each probe and reports its outcome."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.base import timing
from harness.base.terms import Kind, Symptom
from harness.probe import spec
from harness.probe.compiling import CompileWatch, compiling_in
from harness.probe.control import output_of
from harness.probe.dumps import dumped_stacks
from harness.probe.endpoint import Endpoint, Served, Tokenizer
from harness.probe.liveness import Liveness, differs
from harness.probe.postmortem import FatalErrorWatch, Postmortem
from harness.probe.stall import Patience, Prefills, Silence
from harness.probe.traffic.checks import check_counters
from harness.probe.traffic.trouble import ERROR, REJECTED, SHORT, WRONG, TroubleError
from harness.records.failure import Cause, Failure
from harness.records.measures import difference
from harness.records.outcome import Outcome, Status
from harness.runtime.log import Log
from harness.runtime.machine.stacks import NO_STACKS
from harness.runtime.protocol import Instance, PortTakenError
from harness.scenario.schema import Point, Timeouts
from harness.scenario.workload import leaves

if TYPE_CHECKING:
    from harness.probe.sender import Load

_LOG_POLL = 5.0  # seconds between readings of a booting server's log
_ADVICE = "to go on after a failure, give --restart-command"
_BAD_GATEWAY = "HTTP 502"  # vLLM never gives it, so a proxy has lost its connection


@dataclass(frozen=True)
class Predecessor:
    """A server at the same address that must be gone before another counts as up."""

    started: float | None
    serves_others: bool = False  # it left a probe waiting, and works for other clients, so nothing will restart it


@dataclass(frozen=True)
class _Stall:
    """A silence that is not waited on any longer."""

    seconds: float
    stacks: str = ""
    compiling: str | None = None  # the sign that the server still compiles, if it does
    beside_others: bool = False  # other clients were served meanwhile
    asked: str | None = None  # what the engine itself answered

    def outcome(self, postmortem: Postmortem) -> Outcome:
        """Return a hang, or `untestable` for a server that is still compiling."""
        if self.compiling is None:
            meanwhile = "other clients were served" if self.beside_others else "the server stayed up"
            return postmortem.of_hang(
                f"no progress for {self.seconds:.0f} s, while {meanwhile}", self.stacks, self.asked
            )
        detail = f"the server was still compiling after {self.seconds:.0f} s ({self.compiling})"
        return Outcome.untestable(f"{detail}; if it is only slow, raise timeouts.boot", lasting=True)


class Watch:
    """The watcher of one server. It calls `tick` often while it waits, and `tick` may raise to stop the wait."""

    def __init__(
        self, instance: Instance, log: Log, api_key: str | None, timeouts: Timeouts, tick: Callable[[], None]
    ) -> None:
        self._instance, self._log, self._timeouts, self._tick = instance, log, timeouts, tick
        self._endpoint = Endpoint(instance, api_key)
        self.liveness = Liveness(instance, self._endpoint)
        self.served: Served | None = None
        self.found_dead = False  # a member had ended before the last probe, which was therefore not sent
        self.serves_others = False  # it served other clients while the last probe hung
        self._log_start = 0  # the offset from which the log can explain the next failure
        self._probe_start = 0  # the log's size when the latest probe began

    def close(self) -> None:
        """Close the HTTP client. The server keeps running."""
        self._endpoint.close()

    def tokenizer(self) -> Tokenizer:
        """Return the tokenizer of the server, which must be up."""
        assert self.served is not None
        return Tokenizer(self._endpoint, self.served)

    def until_ready(self, predecessor: Predecessor | None, tick: Callable[[], None]) -> Outcome | None:
        """Wait until the server serves and return None, or return the outcome of a boot that failed.

        It calls this `tick`, since it may wait in another thread. Raise PortTakenError if another program has the port.
        """
        import_module("harness.probe.sender")  # load its slow HTTP client while the server boots
        postmortem = Postmortem(self.liveness, self._log, 0, tick, booting=True)
        began = log_read = timing.now()
        start_failed = False
        if predecessor and predecessor.serves_others:
            return Outcome.untestable(f"the server still serves others, and is not restarted; {_ADVICE}", lasting=True)
        while not self.liveness.look_at_process():
            health = self._health_while_booting()
            if health == 404 and not self._instance.is_ours:
                return Outcome.untestable(f"{self._instance.url}/health is a 404, so that is not vLLM", lasting=True)
            if health == 200:
                metrics = self._endpoint.metrics()
                is_new = predecessor is None or differs(predecessor.started, metrics.started)
                if is_new and (served := self._endpoint.describe()):
                    self.served = served
                    self.liveness.begin(metrics)
                    self._instance.sync_log()
                    self._log_start = self._log.size
                    return None
            else:
                predecessor = None
            now = timing.now()
            if now - began > self._timeouts.boot:
                return self._boot_timeout_outcome(postmortem)
            # A failed start can hang in its own shutdown. It gets one more round to exit by itself.
            if now - log_read > _LOG_POLL and self._instance.is_ours:
                if start_failed:
                    break
                start_failed, log_read = postmortem.read().failed_to_start, now
            tick()
            timing.sleep(timing.waits().poll)

        outcome = postmortem.of_death()
        if outcome.failure and "ddress already in use" in outcome.failure.message:
            raise PortTakenError(outcome.failure.message)
        return outcome

    def _health_while_booting(self) -> int | str | None:
        """Return what /health says, or None if the server is not there yet, whatever a gateway says for it."""
        health = self._endpoint.health() if self._instance.is_listening() else None
        return None if health == 200 and not self._instance.is_ours and self._endpoint.gateway_error() else health

    def _boot_timeout_outcome(self, postmortem: Postmortem) -> Outcome:
        """Return the outcome of a boot that timed out. It is a failure only if the log has a fatal error."""
        waited = f"{self._timeouts.boot:g} s"
        if not self._instance.is_ours:
            detail = f"no new server answered at {self._instance.url} in {waited}; {_ADVICE}"
            return Outcome.untestable(detail, lasting=True)
        if (reading := postmortem.read()).fatal:
            return postmortem.failure(Symptom.BOOT, reading.cause(), f"it was not serving after {waited}")
        detail = f"the server was not serving after {waited}; if it is only slow, raise timeouts.boot"
        return Outcome.untestable(detail, lasting=True)

    def probe(
        self,
        point: Point,
        seed: int,
        prefills: Prefills,
        reference: Mapping[str, Any] | None,
        skipped: Set[str] = frozenset(),
    ) -> Outcome:
        """Send the traffic of one point, watch the server meanwhile, and return the outcome.

        `reference` is the control's output to compare with. It is None if there is nothing to compare,
        and empty if the control gave no usable output. `prefills` learns from a probe that passes. `skipped` names
        requests of a replay that are not to be sent.
        """
        from harness.probe.sender import Load

        assert self.served is not None
        point = point.fitted(self.served.max_model_len)
        if point.needs_limit:
            return Outcome.untestable("a length of `max` needs the server to report its max_model_len", lasting=True)
        # The probe before may be the one that killed it, so the log is read from there.
        postmortem = Postmortem(self.liveness, self._log, self._log_start, self._tick)
        # With a member gone, the head stays healthy until a request meets the gap, and would then blame that request.
        self.found_dead = self.liveness.look_at_process() and bool(self.liveness.state.node)
        if self.found_dead:
            return postmortem.of_death("the request was not sent")
        offset, before, probe = self._log.size, self._endpoint.metrics().counts, spec.probe_of(point, seed, reference)
        self._probe_start = offset
        prompts = spec.prefill_load(point, self.served.max_model_len)
        compiles = CompileWatch(self._instance, self._log)  # before the request, which may log a build at once
        load = Load(self._endpoint, self.served, probe | {"skipped": skipped})
        player = load.player
        hangs_up = any(request.hang_up_after for request, _ in leaves(point.request, point.workload))
        try:
            prefill = prefills.allowance_for(prompts, counted=bool(before))
            silence = Silence(self._timeouts.stall, prefill, player.started)
            generated = None if self._instance.is_ours else before.get("generated")
            patience = Patience(prefill, sum(length * count for length, count in prompts), generated)
            stall = self._wait_for_load(load, silence, patience, postmortem, compiles)
            self.serves_others = bool(stall) and patience.others_served_since(silence.since)
            seconds, (at_once, in_flight) = timing.now() - player.started, load.in_flight()
            if stall:
                asked = None if stall.compiling else self._endpoint.engine_answer()
                outcome = replace(stall, beside_others=self.serves_others, asked=asked).outcome(postmortem)
            else:
                load.close()
                outcome = self._outcome_of_reply(load, postmortem, offset, hangs_up=hangs_up)
        finally:
            load.close()

        counted = difference(before, self.liveness.counts) if outcome.server_survives else {}
        if outcome.status == Status.PASS:
            try:
                check_counters(counted, probe["wants"], player.canaries)
            except TroubleError as trouble:
                outcome = _outcome_on_live_server(trouble)
        if outcome.status == Status.PASS and reference == {}:
            outcome = Outcome.untestable("the control failed, or gave nothing steady to compare with", lasting=True)
        times_a_prefill = spec.shows_a_prefill(point) and not silence.compiled
        if outcome.status == Status.PASS and player.first_token and times_a_prefill:
            prefills.learn(prompts[0][0], player.first_token)
        self._log_start = offset if outcome.status == Status.PASS else self._log.size
        traffic = {
            "sent": player.sent - player.canaries,
            "at_once": at_once,
            "in_flight": in_flight,
            "hangs_up": hangs_up,
        }
        return outcome.model_copy(
            update={
                "failure": outcome.failure and outcome.failure.model_copy(update=traffic),
                "answered": load.served and not (outcome.failure and outcome.server_survives),
                "seconds": round(seconds, 4),
                "first_token_seconds": player.first_token and round(player.first_token, 4),
                "prompt_tokens": player.prompt_tokens or None,
                "chat_fit": player.composer.chat_fit if player.sent == 1 else None,
                "stride": player.stride,
                "counted": counted,
                "generated_tokens": player.generated or None,
                "rejected": tuple(sorted(player.rejected)),
                "replayed": frozenset(player.replayed),
                "unsent": _ranges(player.unsent),
                "stopped_early": player.stopped_early,
                "flaw": player.flaw,
                "outputs": {name: output_of(answer) for name, answer in player.outputs.items()},
            }
        )

    def _counters_are_telling(self, load: "Load", patience: Patience, now: float) -> bool:
        """Return True while a change in the server's counters may still be work on this probe's requests."""
        assert self.served is not None
        player = load.player
        if not player.in_flight:  # a script's requests show only in the counters
            return True
        patience.note_generated(self.liveness.counts.get("generated", 0), player.wanted, now)
        to_come = load.tokens_to_come(self.served.max_model_len)
        return now - player.heard_at < patience.seconds(to_come, prefilling=load.is_prefilling)

    def _wait_for_load(
        self, load: "Load", silence: Silence, patience: Patience, postmortem: Postmortem, compiles: CompileWatch
    ) -> _Stall | None:
        """Wait until the load ends or the server dies, and return None. If it stalls instead, return how."""
        looked = load.player.started
        errors = FatalErrorWatch(postmortem)
        silence.note_counters(self.liveness.progress, looked)
        while not load.done.wait(timing.waits().poll):
            self._tick()
            if timing.now() - looked < min(self._timeouts.stall / 4, timing.waits().between_looks):
                continue
            if self.liveness.look():
                load.done.wait(1)  # the server is dead, but its error reply may still be on the way
                break
            looked, worked = timing.now(), silence.since
            silence.note_activity(load.waiting_since(looked))
            if self._counters_are_telling(load, patience, looked):
                silence.note_counters(self.liveness.progress, looked)
            if silence.since > worked:
                if not load.is_resting:
                    errors.note_progress()
                continue
            stall = self._look_into_silence(looked, silence, load.is_prefilling, errors, compiles)
            if stall and not load.done.is_set():
                if load.challenge():
                    silence.note_activity(looked)
                # Reading the stacks takes seconds, in which a reply may have come or a silent script may have ended.
                elif load.waiting_since(looked) <= silence.since:
                    return stall
        return None

    def _look_into_silence(
        self, now: float, silence: Silence, prefilling: bool, errors: FatalErrorWatch, compiles: CompileWatch
    ) -> _Stall | None:
        """Check a server that has done no work since the last look. Return None if it is still worth waiting for."""
        self._instance.sync_log()
        seconds = now - silence.since
        if errors.is_stuck(now):
            return _Stall(seconds, self._stacks())
        sign = compiles.look()
        if sign is None and silence.is_hang(now, prefilling):
            stacks = self._stacks()  # too slow to read at each look
            sign = compiling_in(stacks)
            if sign is None:
                return _Stall(seconds, stacks)
        if sign:
            silence.note_compiling(now)
        # Compiling is what a boot spends its time on, so it gets the same limit.
        too_long = seconds > max(self._timeouts.boot, silence.allowance(prefilling))
        return _Stall(seconds, compiling=sign) if sign and too_long else None

    def _stacks(self) -> str:
        """Return the server's stacks from py-spy or, if that gets none, those that vLLM wrote during this probe."""
        found = self._instance.stacks()
        if found and not found.startswith(NO_STACKS):
            return found
        return dumped_stacks(self._instance, self._log, self._probe_start) or found

    def _outcome_of_reply(self, load: "Load", postmortem: Postmortem, offset: int, *, hangs_up: bool) -> Outcome:
        """Return the outcome of a load that ended without a hang. `offset` is the log's size when the probe began.

        After an error or a lost connection, wait a few seconds to tell a crash from an error in one request.
        """
        dead, trouble = self.liveness.look(), load.trouble
        if not load.served and trouble is None:
            return postmortem.of_death("the request got no answer") if dead else Outcome.untestable("no reply")
        ending, detail = (trouble.ending, trouble.detail) if trouble else (None, "")
        if ending == REJECTED and dead:
            return Outcome.death(f"the server was gone after it rejected the request ({detail})")
        # Behind a proxy that tries again, a request can kill the engine and still be answered.
        if not dead and ending in {None, REJECTED, SHORT, WRONG} and not postmortem.shows_death():
            return _outcome_on_live_server(trouble) if trouble else Outcome(status=Status.PASS)

        deadline = timing.now() + timing.waits().still_alive
        while not dead and timing.now() < deadline:
            self._tick()
            timing.sleep(2 * timing.waits().poll)
            dead = self.liveness.look()
        # An API server can outlive its engine and go on saying that it is healthy.
        if dead or postmortem.read().fatal or "EngineCore encountered an issue" in detail:
            ended = "no error before it hung up" if hangs_up else "the request was answered in full"
            return postmortem.of_death(detail or ended)

        postmortem.since = offset
        cause = postmortem.read().cause()
        dropped = cause.kind == Kind.NONE and (ending != ERROR or detail.startswith(_BAD_GATEWAY))
        if cause.kind == Kind.NONE:
            cause = Cause(kind=Kind.UNKNOWN, message=detail)
        outcome = postmortem.failure(Symptom.REQUEST_ERROR, cause, detail, "the engine stayed up")
        return outcome.model_copy(update={"dropped": dropped})


def _ranges(numbers: Set[int]) -> tuple[tuple[int, int], ...]:
    """Return the first and the last of each run of consecutive numbers."""
    firsts, lasts = (sorted(each for each in numbers if each + step not in numbers) for step in (-1, 1))
    return tuple(zip(firsts, lasts, strict=True))


def _outcome_on_live_server(trouble: TroubleError) -> Outcome:
    """Return a failure if the output was wrong, and a rejection if the request was refused or cut short."""
    if trouble.ending != WRONG:
        return Outcome(status=Status.REJECTED, detail=trouble.detail, refusal=trouble.status)
    fields = {"message": trouble.detail, "excerpt": trouble.excerpt}
    return Outcome.failed(Failure.model_validate({"symptom": Symptom.WRONG_OUTPUT, "kind": trouble.kind, **fields}))
