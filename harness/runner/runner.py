"""One stretch of work in a run folder: its journal, its server, its limits, and how it ended."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness.base import privacy
from harness.base.errors import UntestableError, UsageError
from harness.base.redact import Redactor
from harness.base.signals import interruptible, uninterrupted
from harness.base.text import count_of
from harness.models import hub
from harness.models.configs import Configs
from harness.probe.spec import require_readable
from harness.records import events
from harness.records.journal import Journal
from harness.records.state import RunState
from harness.runner import resume
from harness.runner.options import Options, ignored
from harness.runner.pool import ServerPool
from harness.runner.progress import Narrator, Progress
from harness.runtime.environment import Hardware
from harness.runtime.node import allocation, gpus, host
from harness.runtime.node.gpus import Gpu
from harness.runtime.node.host import Host
from harness.runtime.node.lease import Lease
from harness.runtime.protocol import Runtime
from harness.scenario import axes, gpu_count, input_files
from harness.scenario.load import as_data, named_values
from harness.scenario.schema import Scenario, Server


@dataclass(frozen=True)
class Job:
    """Everything that a run is asked to do."""

    scenario: Scenario
    runtime: Runtime
    options: Options
    configs: Configs
    notes: list[str]
    gpus: list[Gpu] | None  # to choose from
    shortfall: str | None  # why the scenario is not for this machine
    verifying: dict[str, Any] | None = None

    @classmethod
    def of(cls, scenario: Scenario, options: Options) -> "Job":
        """Raises UsageError."""
        scenario = scenario.model_copy(update={"expect": ()}) if options.git_bisect else scenario
        require_readable(scenario)
        runtime = options.runtime_for(scenario)
        if scenario.checks.control and runtime.ignores(("server", "speculative")):
            raise UsageError("checks.control needs a second server without speculation, which crashladder must start")
        notes, usable = ignored(scenario, runtime), options.gpus_for(scenario)
        return cls(scenario, runtime, options, Configs(), notes, usable, options.shortfall(scenario))


class _LimitReachedError(Exception):
    pass


def redactor_for(scenario: Scenario) -> Redactor:
    return Redactor([*os.environ.items(), *named_values(scenario), ("HF_TOKEN", hub.token() or "")])


@contextmanager
def sitting_in(folder: Path, job: Job, show: Callable[[Progress], None] | None) -> Iterator["Runner"]:
    """Begins a run, or goes on with the one in `folder`."""
    scenario, runtime = job.scenario, job.runtime
    redactor = redactor_for(scenario)
    with (
        interruptible(),
        closing(Journal(folder, redactor)) as journal,
        closing(Lease(manages=job.gpus is not None)) as lease,
    ):
        _take_gpus(job, lease, show)
        started = events.Started(
            version=version("crashladder"),
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            host=Host.this(),
            runtime=runtime.name,
            scenario=redactor.data(as_data(scenario)),
            axis=scenario.axis,
            variants=redactor.data(axes.variants(scenario)),
            hardware=None if runtime.other_hosts else Hardware.of(lease.gpus),
            files=input_files.hashes(input_files.files_of(scenario)),
            verifying=redactor.data(job.verifying),
            private=privacy.fingerprints(*runtime.other_hosts),
        )
        state = RunState(journal.earlier or [journal.append(started)])
        resume.require_same(state, started)
        runner = Runner(job, journal, state, redactor, Narrator(state, redactor, show), lease)
        if journal.earlier:
            resume.settle_accounts(state, runtime, scenario.look_for, runner.record)
            runner.record(events.Resumed(**started.model_dump(include={"time", "host", "private", "hardware"})))
        yield runner


def _take_gpus(job: Job, lease: Lease, show: Callable[[Progress], None] | None) -> None:
    wanted, began = gpu_count.demand(job.scenario), time.monotonic()
    if job.shortfall or not job.gpus or not wanted.gpus:
        return
    fitting = allocation.fitting(job.scenario.needs, job.gpus)
    count = len(fitting) if wanted.open_ended else wanted.gpus

    def waiting() -> None:
        if job.options.max_time is not None and time.monotonic() - began > job.options.max_time:
            raise UntestableError("other runs held the GPUs until --max-time was reached")
        if show:
            show(Progress(activity=f"waiting for {count_of(count, 'GPU')}: other runs hold them"))

    lease.take(fitting, count, waiting)


class Runner:
    def __init__(
        self, job: Job, journal: Journal, state: RunState, redactor: Redactor, narrator: Narrator, lease: Lease
    ) -> None:
        self.job, self.state, self.redactor, self.say = job, state, redactor, narrator.say
        self.folder = journal.path.parent
        self._journal, self._narrator = journal, narrator
        self._began, self._boots_before = time.monotonic(), len(state.boots)
        floor = job.options.min_free_memory
        self.boots = ServerPool(
            scenario=job.scenario,
            runtime=job.runtime,
            configs=job.configs,
            folder=self.folder,
            state=state,
            redactor=redactor,
            record=self.record,
            say=narrator.say,
            tick=self.tick,
            memory_floor=host.default_floor() if floor is None else floor,
            lease=lease,
            skips_dead_boots=job.options.git_bisect,
        )

    def record(self, event: events.Event) -> None:
        with uninterrupted():
            written = self._journal.append(event)
            self.state.add(written)
        self._narrator.tell(written)

    def carry_out(self, work: Callable[[], None]) -> None:
        """However the work ends, its server is cleared away and the journal says why."""
        ended = events.Ended(reason="crashladder itself failed")
        try:
            try:
                if self.job.shortfall and (broken := gpus.trouble()) and not self.job.options.skip:
                    raise UntestableError(f"{self.job.shortfall}, and {broken}")
                if not self.job.shortfall:
                    work()
                ended = events.Ended(reason=self.job.shortfall, skipped=bool(self.job.shortfall))
            finally:
                self.boots.stop()
            # The next run on these GPUs takes what they hold then for their resting state.
            with suppress(UntestableError):
                self.boots.lease.until_free(self.say, lambda: None)
        except KeyboardInterrupt:
            ended = events.Ended(interrupted=True, reason="the run was interrupted")
        except SystemExit:  # as when Slurm requeues a job that is out of time
            ended = events.Ended(interrupted=True, reason="the run was told to exit")
            raise
        except (_LimitReachedError, UntestableError) as error:
            ended = events.Ended(reason=str(error))
        except OSError as error:
            ended = events.Ended(reason=f"the host got in the way: {error}")
        finally:
            self.state.ended = ended  # on a full disk, the result must still say why it ended
            with suppress(UntestableError):
                self.record(ended)

    def serve(self, server: Server, step: events.Step, *, fresh: bool) -> bool:
        """Gets a server for a step. If none comes up, that is recorded as the step's outcome."""
        self.tick()
        if self.boots.suits(server, fresh):
            return True
        most = self.job.options.max_boots
        if most is not None and len(self.state.boots) - self._boots_before >= most:
            raise _LimitReachedError(f"--max-boots {most} was reached")
        return self.boots.boot(server, step)

    def tick(self) -> None:
        most = self.job.options.max_time
        if most is not None and time.monotonic() - self._began > most:
            raise _LimitReachedError(f"--max-time of {most:g} s was reached")
