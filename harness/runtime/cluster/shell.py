"""Runs bash on a node. The script goes through standard input, so no secret in it shows in a list of processes."""

import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from subprocess import PIPE
from typing import Self

from harness.base.errors import UntestableError

# Everything else comes from the user's own SSH configuration and host keys.
SSH_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=6"),
    # What is meant for a login: a forwarded port can be had once, and others would come to depend on a master.
    *("RemoteCommand=none", "ClearAllForwardings=yes", "ControlMaster=no"),
)
_BEGINS = "crashladder begins"  # a login script may print something first
_FUNCTIONS = files(__package__).joinpath("node.sh").read_text()


class UnreachableError(UntestableError):
    """A node does not answer."""


@dataclass(frozen=True)
class Shell:
    """The way to one node. Without a `prefix`, that is this machine."""

    name: str
    prefix: tuple[str, ...] = ()

    @classmethod
    def over_ssh(cls, address: str) -> Self:
        options = (word for option in SSH_OPTIONS for word in ("-o", option))
        return cls(address.rpartition("@")[2], ("ssh", "-T", *options, "--", address))

    @classmethod
    def in_allocation(cls, node: str) -> Self:
        """Return the way to a node of this Slurm job."""
        cpus = [f"--cpus-per-task={given}"] if (given := os.environ.get("SLURM_CPUS_PER_TASK")) else []
        step = ("--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}", "--cpu-bind=none", *cpus)
        return cls(node, ("srun", "--quiet", "--unbuffered", *step))

    @property
    def _advice(self) -> str:
        return (
            f"; `ssh {self.prefix[-1]} true` must work without asking anything" if self.prefix[:1] == ("ssh",) else ""
        )

    def start(self, script: str) -> "subprocess.Popen[bytes]":
        """Start a script that may use the functions of `node.sh`. Its standard input stays open."""
        try:
            # In a session of its own, a Ctrl-C does not reach it, and ssh has no terminal to ask on.
            process = subprocess.Popen(
                [*self.prefix, "bash", "-s"], stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            raise UntestableError(f"cannot run {error.filename} to reach {self.name}: {error.strerror}") from None
        assert process.stdin is not None
        unsent = f"{_FUNCTIONS}\n{{\n{script}\n}}; exit\n".encode()
        with suppress(BrokenPipeError):  # its status then says why
            while unsent:
                unsent = unsent[os.write(process.stdin.fileno(), unsent) :]
        return process

    def run(self, *words: str, seconds: float | None = 120) -> str:
        """Run one command and return its output. Raises UntestableError with the last line of its errors."""
        with self.start(f"echo; echo {_BEGINS}; {shlex.join(words)} </dev/null") as process:
            try:
                output, errors = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                raise UnreachableError(f"{self.name} gave no answer in {seconds:g} s") from None
            finally:
                process.kill()
        _, began, text = output.decode(errors="replace").partition(f"{_BEGINS}\n")
        why = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"status {process.returncode}"
        if not began:
            raise UnreachableError(f"{self.name} does not answer: {why}{self._advice}")
        if process.returncode:
            raise UntestableError(f"on {self.name}: {why}")
        return text
