"""The one door for probes. Every workflow calls `Runner.attempt`, and none touches a server or the journal's file."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from harness.base.errors import UntestableError
from harness.base.redact import Redactor
from harness.base.signals import TimeIsUp, interruptible, time_limit
from harness.builds import caches, collect_env
from harness.journal.journal import Journal
from harness.journal.state import BootRecord, EndedProbe
from harness.models import hub
from harness.probe.endpoint import Tokenizer
from harness.probe.replay import past_other_errors
from harness.probe.stall import Prefills
from harness.records import events
from harness.records.outcome import Outcome
from harness.runner import resume
from harness.runner.options import Job
from harness.runner.pool import ServerPool
from harness.runner.progress import Show
from harness.runner.recorder import Recorder
from harness.runner.server import LiveServer
from harness.runner.slots import Slots
from harness.runtime import registry
from harness.runtime.machine import gpus
from harness.runtime.machine.host import hardware_with
from harness.scenario.load import named_values
from harness.scenario.schema import Point, Scenario, Server
from harness.search import prices

SHARE_USED = "its share of the hunt's time or boots was used up"
_GRACE = 2.0  # seconds past --max-time, in which a step that is nearly done can end in good order


class LimitReachedError(Exception):
    """--max-time or --max-boots ends the run."""


class OutOfBootsError(Exception):
    """A part of the work has used the boots or the time that `Runner.at_most` gave it. The run itself goes on."""


class Runner:
    """An open run folder that can boot servers, probe them and record what happens."""

    def __init__(self, job: Job, recorder: Recorder, slots: Slots) -> None:
        self.job, self.state, self.redactor, self.folder = job, recorder.state, recorder.redactor, recorder.folder
        self._recorder, self._slots = recorder, slots
        self._pool, self._expected = ServerPool(job, recorder, slots, self._check_time), list[Server]()
        self.gpus, self.record, self.obstacle = slots.gpus, recorder.record, self._pool.preparer.obstacle
        self.say, self.advise, self._prefills = recorder.say, recorder.advise, Prefills()
        self._began, self._boots_before = time.monotonic(), len(self.state.boots)
        self._last_boot: int | None = None  # the number of the last one that `at_most` allows
        self._last_second = math.inf

    @contextmanager
    def at_most(self, boots: int | None, seconds: float | None = None) -> Iterator[None]:
        """Raise OutOfBootsError in the block when it needs more boots than these, or begins a probe too late."""
        self._last_boot = None if boots is None else len(self.state.boots) + boots
        self._last_second = math.inf if seconds is None else time.monotonic() + seconds
        try:
            yield
        finally:
            self._last_boot, self._last_second = None, math.inf

    @property
    def live_boot(self) -> int | None:
        """The number of the boot whose server is up."""
        return self._pool.live.number if self._pool.live else None

    @property
    def room(self) -> int:
        """How many spare servers there may be."""
        return self._pool.room

    def expect(self, servers: Iterable[Server]) -> None:
        """Say which servers may be wanted after that of the next probe, the likeliest first. They boot as spares."""
        self._expected = list(islice(servers, self.room))

    def wait_after_failure(self) -> float | None:
        """Return the seconds of waiting that a failure would cost now, or None if that is a whole boot."""
        live = self._pool.live
        alike = [each for each in self._pool.spares if not live or each.settings == live.settings]
        took = next((boot.seconds for boot in reversed(self.state.boots.values()) if boot.seconds), 0)
        return prices.wait_with_spares(took, [time.monotonic() - each.began for each in alike], self._pool.size)

    def attempt(
        self, point: Point, step: events.Probe, reference: Mapping[str, Any] | None, *, fresh: bool
    ) -> EndedProbe:
        """Get a server for the point, journal the probe, send it, and return how it ended.

        If no server comes up, that is the attempt's outcome. `reference` is what a control gave for this point, and
        `fresh` asks for a server that has served nothing.
        """
        live = self._server_for(point.server, step, fresh=fresh)
        if isinstance(live, EndedProbe):
            return live
        number = self.state.probes + 1
        self.record(events.ProbeSent(probe=number, boot=live.number, fresh=live.fresh, step=step))
        live.fresh = False
        try:
            live.leave_idle(step.idle)
            # A workload's script finds its programs in the server's environment.
            point = (
                point.model_copy(update={"server": self.job.catalog.located(point.server)})
                if point.server.vllm
                else point
            )
            send = partial(live.watch.probe, point, step.seed, self._prefills, reference)
            outcome = past_other_errors(lambda skipped: self._pool.triage(send(skipped), step))
        except UntestableError as error:
            outcome = Outcome.untestable(str(error))
        attempt = self._recorder.record_outcome(events.ProbeEnded(probe=number, outcome=outcome))
        if live.log.error:
            raise UntestableError(
                f"cannot write {live.log.path}: {live.log.error.strerror}; --resume goes on from here"
            )
        if not outcome.server_survives:
            self._pool.stop(failed=bool(outcome.failure))
        return attempt

    def start_server(self, settings: Server, step: events.Probe, *, fresh: bool) -> BootRecord | None:
        """Get a server for a step without probing it, to read its limits. Return None if it does not come up."""
        live = self._server_for(settings, step, fresh=fresh)
        return None if isinstance(live, EndedProbe) else self.state.boots[live.number]

    def tokenizer(self, settings: Server, step: events.Probe) -> Tokenizer | None:
        """Return the tokenizer of a fresh server, which stays fresh for the next probe. None if none comes up."""
        live = self._server_for(settings, step, fresh=True)
        return None if isinstance(live, EndedProbe) else live.watch.tokenizer()

    def collect_environment(self, boot: BootRecord, settings: Server) -> None:
        """Stop the live server, and record what the vLLM of an earlier boot says of its environment."""
        pool, recorder = self._pool, self._recorder
        pool.close()
        is_ours = self.job.runtime.traits.starts_server
        if is_ours and boot.environment and not boot.has_collect_env and self.obstacle(settings) is None:
            server, gpu_ids = pool.preparer.prepared(settings), pool.gpu_ids(settings, self._slots.leases[0])
            found = collect_env.ask(self.job.runtime, server, gpu_ids, boot.environment, self.redactor, recorder.say)
            self.record(events.EnvironmentCollected(boot=boot.number, environment=found))

    def execute(self, work: Callable[[], None]) -> None:
        """Do a workflow's work. However it ends, stop the server and journal why."""
        ended = events.Ended(reason="crashladder itself failed")
        try:
            ended = self._work_or_skip(work)
        except KeyboardInterrupt:
            ended = events.Ended(interrupted=True, reason="the run was interrupted")
        except SystemExit:  # as when Slurm requeues a job that is out of time
            ended = events.Ended(interrupted=True, reason="the run was told to exit")
            raise
        except (LimitReachedError, UntestableError) as error:
            ended = events.Ended(reason=str(error), at_limit=isinstance(error, LimitReachedError))
        except OSError as error:
            ended = events.Ended(reason=f"an error on this host stopped the run: {error}")
        finally:
            self.state.ended = ended  # on a full disk, the result must still say why it ended
            with suppress(UntestableError):
                self.record(ended)

    def _work_or_skip(self, work: Callable[[], None]) -> events.Ended:
        if reason := self.job.reason_to_skip:
            if not self.job.options.skip and (broken := gpus.trouble()):
                raise UntestableError(f"{reason}, and {broken}")
            return events.Ended(reason=reason, skipped=True)
        if self._slots.missing:
            return events.Ended(reason=self._slots.missing)
        if fewer := self._slots.why_fewer:
            self.record(events.Noted(text=fewer))
        # Waits for a server check the time themselves. This ends any other: for the Hub, an install or a flooded log.
        most = self.job.options.max_time
        try:
            with time_limit(None if most is None else max(self._began + most - time.monotonic(), 0) + _GRACE):
                work()
        except TimeIsUp:
            raise self._limit_reached("--max-time", f"of {most:g} s") from None
        finally:
            self._pool.close()
        # The next run on these GPUs takes the memory that they hold when it starts for their idle level.
        with suppress(UntestableError):
            self._pool.until_freed()
        return events.Ended()

    def _server_for(self, settings: Server, step: events.Probe, *, fresh: bool) -> LiveServer | EndedProbe:
        self._check_time()
        if time.monotonic() > self._last_second:
            raise OutOfBootsError
        if self._pool.reset and not self.job.options.risk_host_reset:
            raise UntestableError(f"{self._pool.reset}, and going on may reboot it again; --resume --yes goes on")
        expected, self._expected = self._expected, []
        most, used = self.job.options.max_boots, len(self.state.boots)
        by_option = math.inf if most is None else most - (used - self._boots_before)
        left = min(by_option, math.inf if self._last_boot is None else self._last_boot - used)
        if live := self._pool.reusable(settings, fresh=fresh):
            self._pool.keep_spares(expected[: int(min(left, len(expected)))], step)
            return live
        if by_option <= 0:
            raise self._limit_reached("--max-boots", str(most))
        if left <= 0:
            raise OutOfBootsError
        if used - self._boots_before == 1 and (advice := self._slots.advice()):
            self._recorder.advise(advice)
        return self._pool.boot(settings, step, expected[: int(min(left - 1, len(expected)))])

    def _check_time(self) -> None:
        most = self.job.options.max_time
        if most is not None and time.monotonic() - self._began > most:
            raise self._limit_reached("--max-time", f"of {most:g} s")

    def _limit_reached(self, option: str, amount: str) -> LimitReachedError:
        """Return the error for a limit. A workflow gives its parts what is left, which is not what the user typed."""
        said = f"{option} was reached" if self.job.verifying else f"{option} {amount} was reached"
        return LimitReachedError(SHARE_USED if self.job.options.shares else said)


@contextmanager
def open_runner(folder: Path, job: Job, show: Show | None) -> Iterator[Runner]:
    """Begin a run in `folder`, or go on with the one that is there."""
    with (
        interruptible(),
        caches.in_use(),
        closing(Journal(folder, redactor_for(job.scenario, registry.values_of_its_own(job.runtime)))) as journal,
        closing(Slots(job)) as slots,
    ):
        slots.take(show)
        is_elsewhere = job.other_hosts and not job.runtime.traits.starts_server
        hardware = None if slots.missing or is_elsewhere else hardware_with(slots.gpus)
        yield Runner(job, resume.begin_or_resume(job, journal, slots, hardware, show), slots)


def redactor_for(scenario: Scenario, others: Iterable[tuple[str, str]] = ()) -> Redactor:
    """Return a redactor for every secret in the scenario, the environment, the Hub login and some other settings."""
    return Redactor([*os.environ.items(), *named_values(scenario), ("HF_TOKEN", hub.login()[0] or ""), *others])
