"""One scenario of a suite, as a piece of work that can be done here, in another process, or on another node."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.redact import Redactor
from harness.base.signals import interruptible, uninterrupted
from harness.runner.options import Options
from harness.runner.progress import Progress, Show
from harness.scenario.schema import Scenario
from harness.workflows.run import run_with


@dataclass(frozen=True)
class Ending:
    """What the run folder cannot say of a task."""

    status: ExitStatus = ExitStatus.OK
    trouble: str = ""
    note: str = ""


@dataclass(frozen=True)
class Task:
    scenario: Scenario
    folder: Path
    options: Options

    def perform(self, show: Show | None) -> Ending:
        """Goes on with the run if the folder holds one. Whatever happens, the rest of the suite can follow."""
        try:
            result = run_with(self.scenario, self.options, self.folder, resume=True, on_progress=show)
        except KeyboardInterrupt:
            return Ending(ExitStatus.INTERRUPTED, "it was interrupted")
        except (UsageError, UntestableError) as error:
            return Ending(ExitStatus.USAGE if isinstance(error, UsageError) else ExitStatus.UNTESTABLE, str(error))
        except Exception:
            return Ending(ExitStatus.INTERNAL_ERROR, Redactor(os.environ.items()).text(traceback.format_exc()))
        return Ending(ExitStatus.INTERRUPTED) if result.exit_status == ExitStatus.INTERRUPTED else Ending()


Done = Callable[[Task, Ending], None]


def named(task: Task, show: Show) -> Show:
    name = task.folder.name
    return lambda progress: show(replace(progress, line=progress.line and f"{name}: {progress.line}"))


def one_by_one(tasks: Sequence[Task], show: Show, done: Done) -> None:
    for task in tasks:
        done(task, ending := task.perform(named(task, show)))
        if ending.status == ExitStatus.INTERRUPTED:
            raise KeyboardInterrupt


def side_by_side(tasks: Sequence[Task], jobs: int, show: Show, done: Done) -> None:
    """Each in a process of its own. They keep off each other's GPUs as any two runs do."""
    workers: list[subprocess.Popen[bytes]] = []
    turn, stopping = threading.Lock(), threading.Event()

    def supervise(task: Task) -> None:
        with turn:
            if stopping.is_set():
                return
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
            workers.append(worker := subprocess.Popen([sys.executable, "-P", "-m", __name__], **pipes))
        ending = Ending(ExitStatus.UNTESTABLE, "the process that ran it was lost")
        with worker:
            assert worker.stdin and worker.stdout  # noqa: PT018
            try:
                pickle.dump(task, worker.stdin)
                worker.stdin.flush()
                while isinstance(message := pickle.load(worker.stdout), Progress):
                    with turn:
                        named(task, show)(message)
                ending = message
            except (EOFError, OSError, pickle.UnpicklingError):
                pass
        with turn:
            done(task, ending)

    with ThreadPoolExecutor(jobs) as pool:
        futures = [pool.submit(supervise, task) for task in tasks]
        try:
            for future in futures:
                future.result()
        finally:
            with uninterrupted():
                with turn:
                    stopping.set()
                    for worker in workers:
                        worker.terminate()
                wait(futures)


def _work() -> None:
    def send(message: Progress | Ending) -> None:
        try:
            os.write(1, pickle.dumps(message))
        except OSError:  # the suite has been killed, so nobody wants this run
            if isinstance(message, Progress) and not gone.is_set():
                gone.set()
                raise KeyboardInterrupt from None

    gone = threading.Event()
    with interruptible():
        send(pickle.load(sys.stdin.buffer).perform(send))


if __name__ == "__main__":
    _work()
