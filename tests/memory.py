"""A runtime that serves the stand-in from threads of the test's own process, on a frozen clock.

It takes the place of the process runtime, and describes the same launch. So a report, `repro.sh` and a saved run are
what they would be with a process. Requests still go over loopback, through crashladder's own client.

A server that needs more than threads is started as a process after all. A test of processes is marked `processes`.
"""

import secrets
import shutil
import signal
import socket
import tempfile
import threading
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from harness.records.deployment import Deployment
from harness.records.launch import Launch
from harness.runtime import inherited, own_flags
from harness.runtime.machine.gpus import visible_variables
from harness.runtime.process import ProcessRuntime
from harness.runtime.protocol import Instance, ProcessState
from harness.scenario import serve
from tests.standin import FOR_EVER, StandIn, answer
from tests.support import STANDIN

BOOT_SECONDS, REQUEST_SECONDS = 0.2, 0.02  # about what a stand-in's process takes on an idle machine
NEED_A_PROCESS = {"STANDIN_IMPORTS", "STANDIN_WAIT_FOR"}
PROGRAMS = (STANDIN, ["standin"])  # saved runs have the second
NO_SUCH_PID = 2**22  # Linux gives none from here up


class MemoryRuntime(ProcessRuntime):
    clock = None  # each test gives its own

    def start(self, server, boot):
        env = inherited.passed_on() | serve.environment(server) | visible_variables(boot.gpus)
        found = as_standin(server.command)
        if found is None or NEED_A_PROCESS & set(env) or "nnodes" in server.args:
            self.clock.thaw()
            return super().start(server, boot)
        self.clock.freeze()
        arguments, variables = found
        return MemoryServer(self, server, boot, arguments, env | variables)


def as_standin(command):
    """Return the arguments and the variables that a command gives the stand-in, or None if it runs something else."""
    words = list(dropwhile(lambda word: word == "env" or "=" in word, command))
    variables = dict(word.split("=", 1) for word in command[: -len(words)] if word != "env")
    for program in PROGRAMS:
        if words[: len(program)] == program:
            return words[len(program) :], variables
    return None


class MemoryServer(Instance):
    """One boot. To crashladder it is an `Instance`, and to the stand-in it is what `standin.Process` is."""

    can_skip_time = True

    def __init__(self, runtime, server, boot, arguments, env):
        self.pid = NO_SUCH_PID + secrets.randbelow(NO_SUCH_PID)
        self._clock, self.later = runtime.clock, runtime.clock.later
        self._log, self._status, self._is_up = boot.log, None, False
        self._ended, self._lock, self._connections = threading.Event(), threading.Lock(), set()
        self._idle = []  # one item for each thread that waits for a connection
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._port = self._listener.getsockname()[1]
        self.deployment = Deployment.of(runtime.launch(server, self._port))

        self._folder = tempfile.mkdtemp(prefix="standin-")
        words = Launch.of(own_flags.added(server, boot, self._folder), "127.0.0.1", self._port).command
        self._vllm = StandIn([*arguments, *words[len(server.command) :]], env, self)
        # In place of a segment of shared memory, this file shows whether the server has been stopped.
        segment = Path(self._folder, "segment")
        segment.touch()
        self._vllm.begin(engine=None, processes=[], segment=str(segment))
        self.later(BOOT_SECONDS, self._come_up)

    def _come_up(self):
        if not self._ended.is_set() and self._vllm.survives_boot():
            self._vllm.load_engine()
            self._vllm.say_it_serves()
            self._add_thread()
            self._is_up = True

    def _add_thread(self):
        self._idle.append(None)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        """Answer one connection after another, until the server ends. Another thread takes the next if this is busy."""
        with suppress(OSError, threading.BrokenBarrierError):
            while True:
                with self._listener.accept()[0] as connection:
                    self._idle.pop()
                    if not self._idle:
                        self._add_thread()
                    self._connections.add(connection)
                    if not self._ended.is_set():
                        answer(connection, self._vllm)
                self._connections.discard(connection)
                self._idle.append(None)

    # For crashladder.

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    def state(self):
        return ProcessState(running=self._status is None, exit_code=self._status)

    def is_listening(self):
        return self._is_up

    def read_file(self, path):
        return Path(path).read_text() if Path(path).is_file() else ""

    def kill(self):
        self.end(-signal.SIGKILL)

    def stop(self):
        self.end(0)
        shutil.rmtree(self._folder, ignore_errors=True)

    # For the stand-in.

    def write(self, descriptor, data):
        with self._lock:
            if self._status is None:
                self._log.write(data)

    def sleep(self, seconds):
        """Wait in real time too, so that requests overlap. If the server ends meanwhile, so does this request."""
        if seconds < FOR_EVER:
            self._clock.skip(seconds)
        if self._ended.wait(seconds):
            raise ConnectionAbortedError

    def skip_time(self, seconds):
        """Take a step of a hang. The next waits for a look, and the watcher looks only if time passes meanwhile."""
        self._clock.thaw()
        self._clock.skip(seconds)

    def take_a_requests_time(self):
        self._clock.skip(REQUEST_SECONDS)

    def end(self, status):
        """Drop every connection, as the end of a process does."""
        with self._lock:
            if self._status is not None:
                return
            self._status = status
        self._ended.set()
        for each in (self._listener, *self._connections.copy()):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for barrier in list(self._vllm.barriers.values()):
            barrier.abort()

    leave = end
