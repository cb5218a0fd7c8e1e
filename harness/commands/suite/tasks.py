"""One scenario of a suite as a task, which can run in this process, in a worker process or on a Slurm node."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL, Popen

from harness.base.errors import ExitStatus
from harness.base.signals import interruptible, uninterrupted
from harness.commands.hunt.block import hunt_as_written
from harness.commands.run.command import run_with
from harness.commands.suite.ending import Ending
from harness.journal import journal
from harness.records.hunt import Hunt
from harness.records.result import Result
from harness.runner.options import Options
from harness.runner.progress import Progress, Show
from harness.runs.past_runs import load_hunt
from harness.runs.summarize import load_result
from harness.scenario.schema import Scenario

_STOPPING_SECONDS = 90


@dataclass(frozen=True)
class Task:
    """A scenario to run or to hunt on, with its run folder and options."""

    scenario: Scenario
    folder: Path
    options: Options
    earlier_hunts: tuple[Hunt, ...] = ()

    def perform(self, show: Show | None) -> Ending:
        """Run the scenario, or resume the run in its folder. Return errors as an Ending, so the suite continues."""
        try:
            _wait_for_earlier_worker(self.folder)
            result = self._run_or_hunt(show)
        except KeyboardInterrupt:
            return Ending(ExitStatus.INTERRUPTED, "it was interrupted")
        except Exception as error:
            return Ending.of(error)
        if isinstance(result, Result) and result.write_error:
            return Ending(ExitStatus.UNTESTABLE, result.write_error)
        return Ending(ExitStatus.INTERRUPTED) if result.exit_status == ExitStatus.INTERRUPTED else Ending()

    def _run_or_hunt(self, show: Show | None) -> Result | Hunt:
        if self.scenario.hunt:
            return hunt_as_written(
                self.scenario, self.options, self.folder, resume=True, on_progress=show, earlier=self.earlier_hunts
            )
        return run_with(self.scenario, self.options, self.folder, resume=True, on_progress=show)


def saved_by(scenario: Scenario, folder: Path) -> Result | Hunt:
    """Return what a scenario's task has saved in its folder. Raises UsageError."""
    return load_hunt(folder) if scenario.hunt else load_result(folder)


def _wait_for_earlier_worker(folder: Path) -> None:
    """Wait while the worker of a suite that was killed is still stopping its server."""
    deadline = time.monotonic() + _STOPPING_SECONDS
    while journal.is_locked(folder) and time.monotonic() < deadline:
        time.sleep(0.1)


Done = Callable[[Task, Ending], None]


def _with_name(task: Task, show: Show) -> Show:
    """Return a `show` that starts each line with the name of the task's folder."""
    name = task.folder.name
    return lambda progress: show(replace(progress, line=progress.line and f"{name}: {progress.line}"))


def run_in_series(tasks: Sequence[Task], show: Show, done: Done) -> None:
    """Run the tasks one after another in this process."""
    for task in tasks:
        done(task, ending := task.perform(_with_name(task, show)))
        if ending.status == ExitStatus.INTERRUPTED:
            raise KeyboardInterrupt


def run_in_parallel(tasks: Sequence[Task], jobs: int, show: Show, done: Done) -> None:
    """Run up to `jobs` tasks at once, each in a worker process. GPU leases keep them apart, as for any two runs."""
    workers: list[Popen[bytes]] = []
    lock, stopping = threading.Lock(), threading.Event()

    def supervise(task: Task) -> None:
        """Start a worker for one task, pass on its progress, and report how it ended."""
        ours, theirs = Pipe()
        with lock, theirs:  # closes our copy of the worker's end, so that `recv` ends if the worker dies
            if stopping.is_set():
                return
            # The worker runs `_work` in this module. -P keeps the current folder off its import path.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            worker = Popen(command, stdin=DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True)
            workers.append(worker)
        ending = Ending(ExitStatus.UNTESTABLE, "the process that ran it was lost")
        with worker, ours, suppress(EOFError, OSError):
            ours.send(task)
            while isinstance(message := ours.recv(), Progress):
                with lock:
                    _with_name(task, show)(message)
            ending = message
        with lock:
            done(task, ending)

    with ThreadPoolExecutor(jobs) as pool:
        futures = [pool.submit(supervise, task) for task in tasks]
        try:
            for future in futures:
                future.result()
        finally:
            with uninterrupted():
                with lock:
                    stopping.set()
                    for worker in workers:
                        worker.terminate()
                wait(futures)


def _work(suite: Connection) -> None:
    """The main function of a worker process: receive one task, run it, and send back its progress and its Ending.

    `suite` is the pipe to the suite's process. If that process goes away, the worker stops itself.
    """

    def show(progress: Progress) -> None:
        with suppress(OSError):
            suite.send(progress)

    def stop_with_suite() -> None:
        suite.poll(None)  # nothing more is sent, so this returns only when the suite has gone
        os.kill(os.getpid(), signal.SIGTERM)

    with interruptible(), suppress(OSError, EOFError):
        task = suite.recv()
        threading.Thread(target=stop_with_suite, daemon=True).start()
        suite.send(task.perform(show))


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
