"""Runs vLLM as a process: from a source checkout, a virtual environment or the PATH."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from harness.base.errors import UntestableError
from harness.base.files import cpu_rig
from harness.base.terms import Say
from harness.models import hub
from harness.runtime.builds import compile_cache
from harness.runtime.launch import Launch
from harness.runtime.node import ports
from harness.runtime.node.processes import MARK, BootProcesses, open_files
from harness.runtime.node.stacks import dump_stacks
from harness.runtime.protocol import PYTHON_SECONDS, Boot, Handle, ProcessState
from harness.runtime.traits import PROCESS
from harness.scenario import serve
from harness.scenario.schema import Server

_CENSUS = 1.0  # seconds between looks for new processes and segments


class ProcessRuntime:
    traits = PROCESS
    can_restart = True
    other_hosts: tuple[str, ...] = ()

    def ignores(self, setting: tuple[str, ...]) -> bool:
        return setting[:2] in {("server", "image"), ("server", "container")}

    def prepare(self, server: Server, say: Say) -> None:
        if sys.platform != "linux":
            raise UntestableError("the process runtime needs Linux")
        self.program(server)
        for model, _ in hub.models(server):
            require_path(model, "the model")
        hub.fetch(server, Path(hub.own_cache(server) or hub.default_cache()), say)

    def describe(self, server: Server) -> Launch:
        return self.launch(self.on_host(server), 8000)

    def start(self, server: Server, boot: Boot) -> "ServerProcess":
        return ServerProcess(self, self.on_host(server), boot)

    def python(self, server: Server, arguments: Sequence[str], gpus: tuple[str, ...] | None = None) -> str:
        server = self.on_host(server)
        return self.run_once(server, [self.interpreter(server), *arguments], PYTHON_SECONDS, gpus)

    def clear(self, mark: str, handle: Handle) -> bool:
        found = BootProcesses(mark, handle).end()
        shutil.rmtree(_scratch(mark), ignore_errors=True)
        return found

    def run_once(
        self, server: Server, words: list[str], seconds: float | None, gpus: tuple[str, ...] | None = None
    ) -> str:
        variables = serve.environment(server) | _choosing(gpus)
        try:
            done = subprocess.run(
                self.wrapped(server, words, variables),
                env=os.environ | variables | {"PATH": _search_path(server)},
                # From the root, or a checkout in the working folder would pass for the server's vLLM.
                cwd=None if "-m" in server.command else "/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UntestableError(f"cannot run {words[0]}: {error}") from None
        if done.returncode:
            raise UntestableError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
        return done.stdout

    # A launcher changes the rest.

    def on_host(self, server: Server) -> Server:
        return server

    def program(self, server: Server) -> str:
        return _program(server)

    def build(self, server: Server) -> str:
        """Names the vLLM that runs."""
        return _program(server)

    def identity(self, server: Server) -> Handle:
        return {}

    def wrapped(self, server: Server, words: list[str], variables: Mapping[str, str]) -> list[str]:
        return words

    def launch(self, server: Server, port: int) -> Launch:
        """Return the launch for a person to repeat, without crashladder's own variables."""
        name, *arguments = serve.command_line(server, ports.LOOPBACK, port)
        program = shutil.which(name, path=f"{server.venv}/bin") if server.venv else None
        return Launch(command=(program or name, *arguments), port=str(port), env=dict(server.env))

    def interpreter(self, server: Server) -> str:
        return _interpreter(server)


class ServerProcess:
    is_ours = True
    untouched = True
    comes_back = False

    def __init__(self, runtime: ProcessRuntime, server: Server, boot: Boot) -> None:
        self._port = ports.free_port()
        self._boot = boot
        self._counted_at = 0.0
        self._processes = BootProcesses(boot.mark, {})
        self.url = f"http://{ports.LOOPBACK}:{self._port}"
        program, self._identity = runtime.program(server), runtime.identity(server)
        words = serve.command_line(server, ports.LOOPBACK, self._port)
        self.launch: Launch | str = runtime.launch(server, self._port)

        cache = compile_cache.cache_folder(server, runtime.build(server))
        compile_cache.make_cache(cache)
        # vLLM leaves its sockets in the temporary folder when it is killed.
        scratch = _scratch(boot.mark)
        scratch.mkdir(mode=0o700)
        variables = (
            {"TMPDIR": str(scratch)}
            | serve.environment(server)
            | compile_cache.cache_variables(server, cache, cache)
            | _choosing(boot.gpus)
            | {MARK: boot.mark}
        )
        words = runtime.wrapped(server, words, variables)
        env = os.environ | variables | {"PATH": _search_path(server)}
        self._processes.begin()
        try:
            # In a session of its own, a Ctrl-C reaches only crashladder, which then stops it in order.
            self._process = subprocess.Popen(
                [program, *words[1:]],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            scratch.rmdir()
            raise UntestableError(f"cannot start {program}: {error}") from None
        self._processes.adopt(self._process.pid)
        assert self._process.stdout is not None
        boot.log.follow(iter(partial(os.read, self._process.stdout.fileno(), 65536), b""))

    def handle(self) -> Handle:
        return self._processes.handle() | self._identity

    def state(self) -> ProcessState:
        if time.monotonic() - self._counted_at > _CENSUS:
            self._processes.members()
            self._counted_at = time.monotonic()
        code = self._process.poll()
        return ProcessState(running=code is None, exit_code=code)

    def is_listening(self) -> bool:
        listening = ports.listeners(self._port)
        if listening:
            ports.require_own(self._port, listening, open_files(self._processes.members()))
        return bool(listening)

    def sync_log(self) -> None:
        pass

    def stacks(self) -> str:
        return dump_stacks(self._processes.members())

    def kill(self) -> None:
        self._processes.kill()

    def stop(self) -> None:
        self._processes.end()
        self._process.poll()
        self._boot.log.drain(1)
        if self._process.stdout:
            self._process.stdout.close()
        shutil.rmtree(_scratch(self._boot.mark), ignore_errors=True)


def require_path(path: str, what: str) -> None:
    if path.startswith("/") and not Path(path).exists():
        in_rig = Path(path).is_relative_to(cpu_rig())
        advice = "; `crashladder demo --setup-only` makes it" if in_rig else ""
        raise UntestableError(f"{what} {path} does not exist{advice}")


def _scratch(mark: str) -> Path:
    # Short, because a socket's whole path must fit in 107 bytes.
    folder = tempfile.gettempdir()
    return Path(folder if len(folder) < 30 else "/tmp", f"crashladder-{mark[:12]}")


def _search_path(server: Server) -> str:
    """The scenario's environment first, and last the one that crashladder itself is installed in."""
    first = [f"{server.venv}/bin"] if server.venv else []
    path = server.env.get("PATH") or os.environ.get("PATH", os.defpath)
    return os.pathsep.join([*first, path, str(Path(sys.executable).parent)])


def _program(server: Server) -> str:
    name = server.command[0]
    if server.venv:
        require_path(server.venv, "the virtual environment")
    # The wrong vLLM would give a wrong answer, so one that the environment lacks is not looked for elsewhere.
    path = f"{server.venv}/bin" if server.venv and name == "vllm" else _search_path(server)
    if program := shutil.which(name, path=path):
        return program
    if server.venv or "/" in name:
        raise UntestableError(f"the command {name} is not a program in {server.venv or 'that place'}")
    raise UntestableError(
        f"the command {name} was not found; set server.venv to the environment that has vLLM, "
        "or server.image to run it in Docker"
    )


def _interpreter(server: Server) -> str:
    """The Python that runs the server. Any other would describe another vLLM."""
    program = Path(_program(server))
    if program.name.startswith("python"):
        return str(program)
    with program.open("rb") as file:
        named = re.match(rb"#! ?(/\S*/python[\d.]*)\s", file.readline(4096))
    if named:
        return os.fsdecode(named[1])
    if server.venv or (program.name == "vllm" and program.with_name("python").exists()):
        return f"{server.venv}/bin/python" if server.venv else str(program.with_name("python"))
    raise UntestableError(f"cannot tell which Python {program} runs; set server.venv")


def _choosing(gpus: tuple[str, ...] | None) -> dict[str, str]:
    """Indexes are NVML's, which goes by the bus."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus is not None else {}
