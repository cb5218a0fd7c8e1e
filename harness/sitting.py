"""One stretch of work in a run folder: its journal, its server, its limits, and how it ended."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from harness import events, plan, privacy, recovery
from harness.boots import Boots
from harness.errors import UntestableError
from harness.foresight.configs import Configs
from harness.journal import Journal
from harness.ledger import Ledger
from harness.progress import Narrator, Progress
from harness.redact import Redactor
from harness.runtime import gpus, hub
from harness.runtime.base import Runtime
from harness.runtime.environment import Hardware
from harness.runtime.host import Host
from harness.scenario import axes
from harness.scenario.load import as_data, named_values
from harness.scenario.schema import Scenario, Server
from harness.signals import interruptible, uninterrupted


@dataclass(frozen=True)
class Job:
    """Everything that a run is asked to do."""

    scenario: Scenario
    runtime: Runtime
    method: plan.Method
    configs: Configs
    notes: list[str]
    memory_floor: int
    risk_host_reset: bool = False
    diagnose: bool = False
    # These count for one sitting, so that a resumed run gets them afresh.
    max_seconds: float | None = None
    max_boots: int | None = None


class _LimitReachedError(Exception):
    pass


def redactor_for(scenario: Scenario) -> Redactor:
    return Redactor([*os.environ.items(), *named_values(scenario), ("HF_TOKEN", hub.token() or "")])


@contextmanager
def sitting_in(folder: Path, job: Job, show: Callable[[Progress], None] | None) -> Iterator["Sitting"]:
    """Begins a run, or goes on with the one in `folder`."""
    scenario, runtime = job.scenario, job.runtime
    redactor = redactor_for(scenario)
    started = events.Started(
        version=version("crashladder"),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        host=Host.this(),
        runtime=runtime.name,
        scenario=redactor.data(as_data(scenario)),
        axis=scenario.axis,
        variants=redactor.data(axes.variants(scenario)),
        hardware=None if runtime.other_hosts else Hardware.of(gpus.discover()),
        private=privacy.fingerprints(*runtime.other_hosts),
    )
    with interruptible(), closing(Journal(folder, redactor)) as journal:
        ledger = Ledger(journal.earlier or [journal.append(started)])
        recovery.require_same(ledger.started, started)
        sitting = Sitting(job, journal, ledger, redactor, Narrator(ledger, redactor, show))
        if journal.earlier:
            recovery.settle_accounts(ledger, runtime, scenario.look_for, sitting.record)
            sitting.record(events.Resumed(time=started.time, host=started.host, private=started.private))
        yield sitting


class Sitting:
    def __init__(self, job: Job, journal: Journal, ledger: Ledger, redactor: Redactor, narrator: Narrator) -> None:
        self.job, self.ledger, self.redactor, self.say = job, ledger, redactor, narrator.say
        self.folder = journal.path.parent
        self._journal, self._narrator = journal, narrator
        self._began, self._boots_before = time.monotonic(), len(ledger.boots)
        self.boots = Boots(
            scenario=job.scenario,
            runtime=job.runtime,
            configs=job.configs,
            folder=self.folder,
            ledger=ledger,
            redactor=redactor,
            record=self.record,
            say=narrator.say,
            tick=self.tick,
            memory_floor=job.memory_floor,
        )

    def record(self, event: events.Event) -> None:
        with uninterrupted():
            written = self._journal.append(event)
            self.ledger.add(written)
        self._narrator.tell(written)

    def carry_out(self, work: Callable[[], None]) -> None:
        """However the work ends, its server is cleared away and the journal says why."""
        ended = events.Ended(reason="crashladder itself failed")
        try:
            try:
                work()
                ended = events.Ended()
            finally:
                self.boots.stop()
        except KeyboardInterrupt:
            ended = events.Ended(interrupted=True, reason="the run was interrupted")
        except (_LimitReachedError, UntestableError) as error:
            ended = events.Ended(reason=str(error))
        except OSError as error:
            ended = events.Ended(reason=f"the host got in the way: {error}")
        finally:
            self.ledger.ended = ended  # on a full disk, the result must still say why it ended
            with suppress(UntestableError):
                self.record(ended)

    def serve(self, server: Server, step: events.Step, *, fresh: bool) -> bool:
        """Gets a server for a step. If none comes up, that is recorded as the step's outcome."""
        self.tick()
        if self.boots.suits(server, fresh):
            return True
        most = self.job.max_boots
        if most is not None and len(self.ledger.boots) - self._boots_before >= most:
            raise _LimitReachedError(f"--max-boots {most} was reached")
        return self.boots.boot(server, step)

    def tick(self) -> None:
        most = self.job.max_seconds
        if most is not None and time.monotonic() - self._began > most:
            raise _LimitReachedError(f"--max-time of {most:g} s was reached")
