"""What the runner needs from a way of running vLLM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from harness.base.terms import Say
from harness.models.downloads import Downloads
from harness.records.launch import Launch
from harness.records.traits import Traits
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
    node: int = 0  # the rank of the node on which it ended


@dataclass(frozen=True)
class NodeNews:
    """What has happened to the other nodes of a server. Each text says which node, and how."""

    memory_guard: str | None = None
    reset: str | None = None
    lost: str | None = None
    xids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Boot:
    """What a runtime is given to start one server."""

    number: int
    mark: str  # labels everything that belongs to this boot
    log: Log
    gpus: tuple[str, ...] | None = None  # where they are chosen for it, and not left to its own settings
    memory_floor: int = 0  # bytes of a host's memory below which the server is stopped
    dump_after: int | None = None  # seconds of one step after which vLLM is to write its stacks, if it can


class Instance(Protocol):
    """One boot of a server."""

    launch: Launch | str  # text for the reader, if crashladder did not start the server
    is_ours: bool  # crashladder started it
    is_watched: bool  # its process, its container or its log can be read
    untouched: bool  # nothing has been sent to it yet
    comes_back: bool  # something restarts it after it dies

    @property
    def url(self) -> str: ...

    def handle(self) -> Handle:
        """Return what the journal must keep in order to remove this server after a `kill -9`."""

    def state(self) -> ProcessState: ...

    def is_listening(self) -> bool:
        """Return True once this server, and nothing else, listens at `url`. May raise PortTakenError."""

    def sync_log(self) -> None:
        """Bring the log up to date, where it does not arrive by itself."""

    def news(self, seconds: float, waiting: Callable[[str], None]) -> NodeNews:
        """Ask any other nodes what has happened to them. Wait so long, calling `waiting`, for one that is silent."""

    def stacks(self) -> str:
        """Return the stack of each of the server's Python processes, or why py-spy cannot get them."""

    def read_file(self, path: str) -> str:
        """Return the text of a file that the server has written, or "" if it cannot be read."""

    def kill(self) -> None:
        """End the server at once, from any thread, if the runtime started it."""

    def stop(self) -> None:
        """End and remove all that the runtime started. Safe to call twice."""


class Runtime(Protocol):
    """A way of running vLLM."""

    traits: Traits
    can_restart: bool

    @property
    def other_hosts(self) -> tuple[str, ...]:
        """The machines other than this one on which the server runs."""

    def ignores(self, setting: tuple[str, ...]) -> bool:
        """Return True if a setting, given by its path, has no effect in this runtime."""

    def prepare(self, server: Server, say: Say) -> None:
        """Check and fetch what a boot needs. Raises UntestableError."""

    def describe(self, server: Server) -> Launch | str:
        """Return the launch of a server, without starting or fetching anything."""

    def start(self, server: Server, boot: Boot) -> Instance:
        """Start a server, without waiting for it to come up. Raises UntestableError or PortTakenError."""

    def python(self, server: Server, arguments: Sequence[str], gpus: tuple[str, ...] | None = None) -> str:
        """Run the server's own Python with these arguments, and return what it prints. Raises UntestableError."""

    def clear(self, mark: str, handle: Handle) -> bool:
        """Remove what is left of an earlier run's boot. Return True if there was anything."""


class LocalRuntime(Runtime, Protocol):
    """A runtime that starts a server on this machine, and so can start the head of one on several."""

    downloads: Downloads

    def describe(self, server: Server) -> Launch: ...

    def model_cache(self, server: Server) -> Path | None:
        """Return the folder of this host in which the server finds the Hub's models, or None if it has its own."""
