"""Runs vLLM as a process: from a source checkout, a virtual environment or the PATH."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.base.errors import UntestableError
from harness.base.files import require_path
from harness.base.terms import Say
from harness.models import hub
from harness.records.build import Build
from harness.records.deployment import Deployment
from harness.records.launch import Launch
from harness.runtime import inherited, own_flags
from harness.runtime.checkup import BuildToCheck, Item, State, check_start
from harness.runtime.compile_cache import CompileCache
from harness.runtime.machine import ports
from harness.runtime.machine.gpus import visible_variables
from harness.runtime.machine.host import as_untestable
from harness.runtime.protocol import PYTHON_SECONDS, Boot, Handle, Instance, LocalRuntime, ProcessState
from harness.scenario import serve
from harness.scenario.schema import Server
from harness.standalone.supervisor.member import Footprint, Member
from harness.standalone.supervisor.processes import MARK, open_files
from harness.standalone.supervisor.stacks import dump_stacks

_SCAN_SECONDS = 1.0  # between scans for new processes and shared-memory segments


class ProcessRuntime(LocalRuntime):
    """The `Runtime` that starts each server as a child process."""

    name = "process"
    ignored: tuple[str, ...] = ("image", "container")

    def shell_variables(self) -> Mapping[str, str]:
        """Return all of crashladder's own variables, which a child process inherits."""
        return os.environ

    def check_machine(self, builds: Sequence[BuildToCheck], *, has_gpus: bool) -> Iterator[Item]:
        """Yield the lines of `doctor` on each build: whether its program exists, and vLLM works in its Python."""
        for build in builds:
            state: State = "problem"
            try:
                self.program(build.server)  # raises if it is not found
                # An error from here on is only a warning: a wrapper script hides its Python, but may well work.
                state = "warning"
                self.interpreter(build.server)  # raises if it cannot tell which Python that is
            except (UntestableError, OSError) as error:
                yield Item.of_error(build.name, error, state)
            else:
                yield from check_start(build, self.python)

    def prepare(self, server: Server, say: Say) -> None:
        """Check that the program and any local models exist, and fetch the other models."""
        if sys.platform != "linux":
            raise UntestableError("the process runtime needs Linux")
        self.program(server)  # raises if it is not found
        hub.require_local(server)
        self.fetch(server, say)

    def describe(self, server: Server) -> Deployment:
        """Return the launch, on vLLM's default port."""
        return Deployment.of(self.launch(self.on_host(server), 8000))

    def start(self, server: Server, boot: Boot) -> "ServerProcess":
        """Start the server on a free port."""
        return ServerProcess(self, self.on_host(server), boot)

    def python(self, server: Server, arguments: Sequence[str], gpus: tuple[str, ...] | None = None) -> str:
        """Run the server's own Python, and return its output."""
        server = self.on_host(server)
        return self.run_once(server, [self.interpreter(server), *arguments], PYTHON_SECONDS, gpus)

    def clear(self, mark: str, handle: Handle) -> bool:
        """End an earlier boot's processes and delete its temporary folder. Return True if anything was left."""
        return Footprint(mark, _temp_folder(mark), handle).clear()

    def run_once(
        self, server: Server, words: list[str], seconds: float | None, gpus: tuple[str, ...] | None = None
    ) -> str:
        """Run the command `words` with the server's variables, and return its output. Raises UntestableError.

        `seconds` is its time limit, if any. `gpus` are the only ones that it may see; None sets no limit.
        """
        variables = serve.environment(server) | hub.without_login(server) | visible_variables(gpus)
        try:
            done = subprocess.run(
                self.wrapped(server, words, variables),
                env=inherited.passed_on() | variables | {"PATH": search_path(server)},
                # Run in /, so that Python does not import a vLLM checkout in the working folder by mistake.
                # A server that is started with `python -m` does import from there, so then this must too.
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

    def fetch(self, server: Server, say: Say) -> None:
        """Download what the server loads from the Hub."""
        self.downloads.fetch(server, self.model_cache(server), say)

    def model_cache(self, server: Server) -> Path:
        """Return the folder in which the server keeps the Hub's models."""
        return Path(hub.own_cache(self.on_host(server)) or hub.default_cache())

    def hub_variables(self, server: Server) -> dict[str, str]:
        """Return the variables with which the server finds its downloaded models, and that withhold any login."""
        # vLLM would fail on a token file that it cannot read, even for a public model.
        _, why_token_is_unreadable = hub.login()
        no_login = {"HF_TOKEN_PATH": os.devnull} if why_token_is_unreadable else {}
        return no_login | hub.without_login(server) | self.downloads.variables(server, self.model_cache(server))

    # LauncherRuntime overrides the methods below.

    def on_host(self, server: Server) -> Server:
        """Return the server with its paths as this host sees them."""
        return server

    def program(self, server: Server) -> str:
        """Return the path of the program to start. Raises UntestableError if it is not found."""
        name = server.command[0]
        if server.venv:
            require_path(server.venv, "the virtual environment")
        # With a virtual environment, look for `vllm` only there: one from the PATH would be another build.
        path = f"{server.venv}/bin" if server.venv and name == "vllm" else search_path(server)
        if program := shutil.which(name, path=path):
            return program
        if server.venv or "/" in name:
            raise UntestableError(f"the command {name} is not a program in {server.venv or 'that place'}")
        raise UntestableError(
            f"the command {name} was not found",
            cure="set server.venv to the environment that has vLLM, or server.image to run it in Docker",
        )

    def build(self, server: Server) -> Build:
        """Return the vLLM that runs, as far as that is known before it does."""
        return Build(program=self.program(server))

    def identity(self, server: Server) -> Handle:
        """Return the image and digest for the journal. A plain process has none."""
        return {}

    def wrapped(self, server: Server, words: list[str], variables: Mapping[str, str]) -> list[str]:
        """Return the command that runs `words` with these variables. A plain process needs no wrapper."""
        return words

    def launch(self, server: Server, port: int) -> Launch:
        """Return the launch for a person to repeat, without crashladder's own variables.

        A program that is in the server's virtual environment is named by its whole path.
        """
        name, *arguments = server.command
        program = shutil.which(name, path=f"{server.venv}/bin") if server.venv else None
        return Launch.of(server, ports.LOOPBACK, port, (program or name, *arguments))

    def interpreter(self, server: Server) -> str:
        """Return the path of the Python that runs the server, since any other Python might import another vLLM.

        It is the program itself, the one in its `#!` line, or the one in its environment. Raises UntestableError.
        """
        program = Path(self.program(server))
        if program.name.startswith("python"):
            return str(program)
        with program.open("rb") as file:
            shebang = re.match(rb"#! ?(/\S*/python[\d.]*)\s", file.readline(4096))
        if shebang:
            return os.fsdecode(shebang[1])
        if server.venv or (program.name == "vllm" and program.with_name("python").exists()):
            return f"{server.venv}/bin/python" if server.venv else str(program.with_name("python"))
        raise UntestableError(f"cannot tell which Python {program} runs", cure="set server.venv")


class ServerProcess(Instance):
    """The `Instance` for one boot as a process tree."""

    def __init__(self, runtime: ProcessRuntime, server: Server, boot: Boot) -> None:
        """Start the server on a free port, with its own temporary folder and compile cache. Raises UntestableError.

        Its output is copied to the boot's log. `deployment` has the launch without what crashladder adds for one boot.
        """
        self._port = ports.free_port()
        self._boot = boot
        self._scanned_at = 0.0
        program, self._identity = runtime.program(server), runtime.identity(server)
        self.deployment = Deployment.of(runtime.launch(server, self._port))

        cache = CompileCache.of(server, runtime.build(server))
        cache.make()
        # vLLM leaves its sockets in the temporary folder when it is killed.
        temp = _temp_folder(boot.mark)
        variables = (
            {"TMPDIR": str(temp)}
            | serve.environment(server)
            | runtime.hub_variables(server)
            | cache.variables(server, cache.graphs, cache.kernels)
            | visible_variables(boot.gpus)
            | {MARK: boot.mark}
        )
        words = Launch.of(own_flags.added(server, boot, str(temp)), ports.LOOPBACK, self._port).command
        _program_name, *arguments = runtime.wrapped(server, words, variables)  # `program` is that name's whole path
        env = inherited.passed_on() | variables | {"PATH": search_path(server)}
        with as_untestable():
            self._member = Member(boot.mark, temp, [program, *arguments], env)
        boot.log.follow(self._member.output())

    @property
    def url(self) -> str:
        return f"http://{ports.LOOPBACK}:{self._port}"

    def handle(self) -> Handle:
        """Return what identifies the boot's processes and its image, for the journal."""
        return self._member.footprint.handle() | self._identity

    def state(self) -> ProcessState:
        """Return the main process's state, and keep track of any new child processes."""
        if time.monotonic() - self._scanned_at > _SCAN_SECONDS:
            self._member.footprint.scan()
            self._scanned_at = time.monotonic()
        code = self._member.exit_code()
        return ProcessState(running=code is None, exit_code=code)

    def is_listening(self) -> bool:
        """Return True if one of the boot's processes holds the port. Raises PortTakenError if another does."""
        listening = ports.listeners(self._port)
        if listening:
            ports.require_own(self._port, listening, open_files(self._member.footprint.scan()))
        return bool(listening)

    def stacks(self) -> str:
        """Return the stacks of the boot's processes."""
        return dump_stacks(self._member.footprint.scan())

    def read_file(self, path: str) -> str:
        """Return the text of a file on this host."""
        try:
            return Path(path).read_text(errors="replace") if Path(path).is_file() else ""
        except OSError:
            return ""

    def kill(self) -> None:
        """Kill the boot's processes at once."""
        self._member.kill()

    def stop(self) -> None:
        """End the boot's processes, delete what they made, and read the rest of the log."""
        self._member.stop()
        self._boot.log.drain(1)
        self._member.close()


def _temp_folder(mark: str) -> Path:
    """Return the temporary folder of the boot with this mark. It is in /tmp if the usual place has a long path."""
    # Short, because vLLM makes its sockets in it, and a socket's whole path must fit in 107 bytes.
    folder = tempfile.gettempdir()
    return Path(folder if len(folder) < 30 else "/tmp", f"crashladder-{mark[:12]}")


def search_path(server: Server) -> str:
    """Return the server's PATH: its virtual environment first, and crashladder's own environment last."""
    first = [f"{server.venv}/bin"] if server.venv else []
    path = server.env.get("PATH") or os.environ.get("PATH", os.defpath)
    return os.pathsep.join([*first, path, str(Path(sys.executable).parent)])
