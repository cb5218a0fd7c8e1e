"""What the runner needs from a way of running vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from harness.base.terms import Say
from harness.runtime.log import Log
from harness.scenario.schema import Server

Handle = dict[str, Any]  # what the journal keeps of a server, to clear it away after a `kill -9`

PYTHON_SECONDS = 180  # collect_env imports PyTorch, and asks pip and every GPU


class PortTakenError(Exception):
    """Something else took the port between our choosing it and the server binding it."""


@dataclass(frozen=True)
class ProcessState:
    running: bool
    exit_code: int | None = None  # negative for a signal
    restarts: int = 0
    oom_killed: bool = False
    removed: bool = False  # by someone else


@dataclass(frozen=True)
class Boot:
    mark: str  # labels everything that belongs to this boot
    log: Log
    gpus: tuple[str, ...] | None = None  # where they are chosen for it, and not left to its own settings


class Instance(Protocol):
    """One boot of a server."""

    launch: str  # the shell command that it amounts to
    is_ours: bool  # crashladder started it
    untouched: bool  # nothing has been sent to it yet
    comes_back: bool  # something restarts it after it dies

    @property
    def url(self) -> str: ...

    def handle(self) -> Handle: ...

    def state(self) -> ProcessState: ...

    def is_listening(self) -> bool:
        """Whether what answers at `url` is this server and nothing else. May raise PortTakenError."""

    def sync_log(self) -> None:
        """Brings the log up to date, where it does not arrive by itself."""

    def stacks(self) -> str:
        """Where each of its Python processes stands, if py-spy can tell."""

    def kill(self) -> None:
        """Ends it at once, from any thread, if the runtime started it."""

    def stop(self) -> None:
        """Ends and removes all that the runtime started. Safe to call twice."""


class Runtime(Protocol):
    name: str
    can_restart: bool
    other_hosts: tuple[str, ...]  # where the server runs, if not here

    def ignores(self, setting: tuple[str, ...]) -> bool:
        """Whether a setting, given by its path, has no effect here."""

    def prepare(self, server: Server, say: Say) -> None:
        """Checks and fetches what a boot needs. Raises UntestableError."""

    def describe(self, server: Server) -> str:
        """The launch as a shell command, without starting or fetching anything."""

    def start(self, server: Server, boot: Boot) -> Instance:
        """Raises UntestableError or PortTakenError."""

    def python(self, server: Server, arguments: Sequence[str], gpus: tuple[str, ...] | None = None) -> str:
        """What the server's own Python prints for these arguments. Raises UntestableError."""

    def clear(self, mark: str, handle: Handle) -> bool:
        """Removes what is left of an earlier run's boot, and says whether there was anything."""
