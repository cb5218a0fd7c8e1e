"""A host on which the supervisor's functions can be called: this machine, or a node behind `ssh` or `srun`.

Another node gets the supervisor's source with each call, so it needs only Python. All of it goes through standard
input, so that no secret shows in a list of processes.
"""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from subprocess import PIPE
from typing import Self, TypeVar, TypeVarTuple, cast

from harness.base.errors import UntestableError
from harness.standalone.supervisor import receiver
from harness.standalone.supervisor.errors import SupervisorError

# Everything else comes from the user's own SSH configuration and host keys.
SSH_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=6"),
    # What is meant for a login: a forwarded port can be had once, and others would come to depend on a master.
    *("RemoteCommand=none", "ClearAllForwardings=yes", "ControlMaster=no"),
)
_SSH_FAILED = 255  # the status of ssh itself, as against that of its command
_READ_AND_RUN = (
    "import json, sys; "
    'sys.version_info >= (3, 9) or sys.exit("python3 is " + sys.version.split()[0]); '
    "exec(json.loads(sys.stdin.buffer.readline()))"
)
# -I and -S keep out the server's PYTHONPATH and all packages. The last word only names it in a list of processes.
_PYTHON = ("python3", "-I", "-S", "-c", _READ_AND_RUN, "crashladder-supervisor")
_NAMES_PYTHON = re.compile(r"python3[: ]|: python3$")  # each shell and language has its own words for "not found"
_PACKAGE = "supervisor"  # its name on another node

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


@dataclass(frozen=True)
class Host:
    """The way to one node. Without a `prefix`, that is this machine."""

    name: str
    prefix: tuple[str, ...] = ()  # the command that runs another command there

    @classmethod
    def over_ssh(cls, address: str) -> Self:
        """Return the host that `ssh` reaches at an address such as `user@name`. It is named without the user."""
        options = (word for option in SSH_OPTIONS for word in ("-o", option))
        return cls(name=address.rpartition("@")[2], prefix=("ssh", "-T", *options, "--", address))

    @classmethod
    def in_allocation(cls, node: str) -> Self:
        """Return the host for a node of this Slurm job, on which `srun` runs commands beside the job's other steps."""
        # Some releases of Slurm do not pass the job's CPUs per task on to `srun`.
        cpus = [f"--cpus-per-task={cpu_count}"] if (cpu_count := os.environ.get("SLURM_CPUS_PER_TASK")) else []
        srun_options = ("--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--cpu-bind=none", *cpus)
        return cls(name=node, prefix=("srun", "--quiet", "--unbuffered", *srun_options))

    @property
    def is_local(self) -> bool:
        """True for the machine that crashladder runs on."""
        return not self.prefix

    @property
    def _is_over_ssh(self) -> bool:
        return self.prefix[:1] == ("ssh",)

    def call(
        self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments, seconds: float | None = 120
    ) -> _Result:
        """Call a function of `standalone/supervisor/` on this host, and return its result. Raises UntestableError.

        The arguments and the result must be plain JSON. Another node has `seconds` to answer, and prints its answer on
        standard error, after a marker.
        """
        if self.is_local:
            try:
                return function(*arguments)
            except (SupervisorError, OSError) as error:
                raise UntestableError(f"on {self.name}: {error}") from None
        with self.begin(function, *arguments) as process:
            try:
                stderr = process.communicate(timeout=seconds)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                raise UntestableError(f"{self.name} gave no answer in {seconds:g} s") from None
            finally:
                process.kill()
        _, marker, after_marker = stderr.partition(receiver.ANSWER)
        if not marker:
            raise self._why_no_answer(stderr, process.returncode)
        answer, _ = json.JSONDecoder().raw_decode(after_marker)  # other output may follow the JSON
        if "error" in answer:
            raise UntestableError(f"on {self.name}: {answer['error']}")
        return cast(_Result, answer["result"])

    def begin(self, function: Callable[[*_Arguments], object], *arguments: *_Arguments) -> "subprocess.Popen[bytes]":
        """Start a call of a supervisor function on another node, and return the `ssh` or `srun` process for it.

        The node needs only Python. It reads two lines from standard input: the source of a small receiver, which it
        runs, and then the call with the supervisor's source. That input stays open. Raises UntestableError.
        """
        command = [shlex.join(_PYTHON)] if self._is_over_ssh else _PYTHON  # ssh hands its words to a shell
        try:
            # In a session of its own, a Ctrl-C does not reach it, and ssh has no terminal to ask on.
            process = subprocess.Popen(
                [*self.prefix, *command], stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            raise UntestableError(f"cannot run {error.filename} to reach {self.name}: {error.strerror}") from None
        assert process.stdin is not None
        call = {
            "sources": _sources(),
            "module": f"{_PACKAGE}.{function.__module__.rpartition('.')[2]}",
            "function": function.__name__,
            "arguments": arguments,
        }
        receiver_source = _sources()[f"{_PACKAGE}.receiver"]
        unsent = f"{json.dumps(receiver_source)}\n{json.dumps(call)}\n".encode()
        with suppress(BrokenPipeError):  # its status then says why
            while unsent:
                unsent = unsent[os.write(process.stdin.fileno(), unsent) :]
        return process

    def _why_no_answer(self, errors: str, status: int) -> UntestableError:
        """Return the error to raise for a call to another node that ended without an answer.

        `errors` is its standard error, and `status` its exit status. They show either that the node lacks a suitable
        Python, or why it cannot be reached.
        """
        lines = errors.strip().splitlines()
        about_python = [line.strip() for line in lines if _NAMES_PYTHON.search(line)]
        if about_python and status != _SSH_FAILED:
            return UntestableError(
                f"{self.name} needs Python 3.9 or later ({about_python[-1]})",
                cure="install it there as `python3`, on the PATH of a shell that is not interactive",
            )
        why = lines[-1] if lines else f"status {status}"
        cure = f"`ssh {self.prefix[-1]} true` must work without asking anything" if self._is_over_ssh else ""
        return UntestableError(f"{self.name} does not answer: {why}", cure=cure)


@cache
def _sources() -> dict[str, str]:
    """Return the supervisor's source, by the name that each module has on another node."""
    files = Path(receiver.__file__).parent.glob("*.py")
    return {f"{_PACKAGE}.{file.stem}".removesuffix(".__init__"): file.read_text("utf-8") for file in files}
