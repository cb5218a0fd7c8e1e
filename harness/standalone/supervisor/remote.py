"""Runs a member for a crashladder on another node, and ends it when the connection to that node does.

The member's output goes to standard output. News of it goes to standard error: see `News`.
"""

from __future__ import annotations

import json
import os
import select
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypedDict

from . import containers, gpu_locks, gpus
from .errors import SupervisorError
from .member import Footprint, Member
from .memory import MemoryGuard
from .processes import BootProcesses, Process
from .stacks import dump_stacks

NEWS = "crashladder: "  # begins a line of news
CHOSEN_GPUS = "<gpus>"  # in an order's words and variables, stands for the GPUs that the node chooses
_SILENCE_SECONDS = 120  # without a line from the head. After a reset of the head, nothing closes the connection
_POLL = 0.1
_SCAN_SECONDS = 0.5
# Short, because the head holds its own GPUs meanwhile: two runs that need each other's heads would wait for ever.
_GPU_WAIT_SECONDS = 5
_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)  # Slurm warns with the last two
# The head's journal does not have this node's processes, and vLLM's workers overwrite the mark in their environment.
# So a process that keeps the mark stays in the member's session, by which they are found if this supervisor is killed.
_KEEP_MARK = ["/bin/sh", "-c", '(exec sleep infinity >/dev/null 2>&1 &); exec "$@"', "member"]


class Order(TypedDict):
    """What to run."""

    mark: str
    words: list[str]
    env: dict[str, str]  # added to the node's own
    in_docker: bool  # the words are a `docker run`, with the name `short_name(mark)` and the mark as a label
    memory_floor: int  # bytes
    gpu_count: int  # to lock, and to put in the place of CHOSEN_GPUS
    gpus_by_index: bool  # and not by UUID
    visible_gpus: str | None  # CUDA_VISIBLE_DEVICES to choose among. Without it, the node's own applies


class News(TypedDict, total=False):
    """What has happened to a member. Each line of news has one of these keys."""

    refused: str  # why it was not started
    buses: list[str]  # of the GPUs that it was given
    started: bool
    exit: int  # the status of its own process
    rank_ended: bool
    memory_left: int  # bytes, when the memory guard stopped it
    cleared: bool


def supervise(order: Order) -> None:
    """Run one member of a server on this node, as ordered by the head, which is the node that runs crashladder.

    News of the member is sent to the head. When the head is done or gone, or a signal comes, it is cleared away.
    """
    signalled = threading.Event()
    for number in _SIGNALS:
        signal.signal(number, lambda *_: signalled.set())
    with ExitStack() as gpus_held:
        try:
            member = _start(order, _take_gpus(order, gpus_held))
        except (SupervisorError, OSError) as error:
            _tell({"refused": str(error)})
            return
        copier = threading.Thread(target=_copy_to_head, args=(member.output(),), daemon=True)
        try:
            copier.start()
            _tell({"started": True})
            _watch(order, member, signalled)
        finally:
            # Scan first: only a live process shows which shared memory it uses.
            member.footprint.scan()
            # Kill before any container is removed, or a `docker run` that is still starting could create one later.
            member.kill()
            _clear(member.footprint, order["mark"], order["in_docker"])
        _tell({"cleared": True})
        copier.join(1)


def clear(mark: str, in_docker: bool) -> bool:
    """End what a boot has left on this node. Return True if there was anything. Raises SupervisorError."""
    return _clear(Footprint(mark, _temp_folder(mark), {}), mark, in_docker)


def stacks(mark: str) -> str:
    """Return the stacks of a boot's processes, or why there are none."""
    return dump_stacks(BootProcesses(mark).scan())


def short_name(mark: str) -> str:
    """Return the name of a member's container, and of its temporary folder."""
    return f"crashladder-{mark[:17]}"


def _temp_folder(mark: str) -> Path:
    """Return a member's temporary folder. It is not in TMPDIR, which nodes may share and logins may differ in."""
    return Path("/tmp", short_name(mark))


def _take_gpus(order: Order, held: ExitStack) -> str:
    """Lock as many GPUs as the order asks for, until `held` is closed. Return them as CUDA_VISIBLE_DEVICES takes them.

    Their PCI buses are sent to the head, to match the driver's errors by. Raises SupervisorError if too few are free.
    """
    if not (count := order["gpu_count"]):
        return ""
    listed = gpus.listed(order["visible_gpus"] or os.environ.get("CUDA_VISIBLE_DEVICES"))
    if len(listed) < count:
        raise SupervisorError(f"it needs {count} GPUs, and may use {len(listed)}")
    deadline = time.monotonic() + _GPU_WAIT_SECONDS

    def waiting() -> None:
        if time.monotonic() > deadline:
            raise SupervisorError(f"it needs {count} GPUs, and fewer are free of other runs")

    uuids = gpu_locks.take(count, lambda: {gpu.uuid: gpu.used for gpu in listed}, waiting, held)
    taken = [gpu for gpu in listed if gpu.uuid in uuids]
    _tell({"buses": [gpu.bus for gpu in taken]})
    return ",".join(gpu.number if order["gpus_by_index"] else gpu.uuid for gpu in taken)


def _start(order: Order, chosen_gpus: str) -> Member:
    """Start the order's command, with `chosen_gpus` in place of the placeholder in its words and its variables."""
    folder = _temp_folder(order["mark"])
    words = [word.replace(CHOSEN_GPUS, chosen_gpus) for word in order["words"]]
    order_env = {name: value.replace(CHOSEN_GPUS, chosen_gpus) for name, value in order["env"].items()}
    # `_KEEP_MARK` runs it beside a sleeping process that keeps the mark, which vLLM's workers overwrite.
    return Member(order["mark"], folder, [*_KEEP_MARK, *words], {**os.environ, "TMPDIR": str(folder), **order_env})


def _watch(order: Order, member: Member, signalled: threading.Event) -> None:
    """Watch a member, and tell the head, which sent the order, when it exits or one of vLLM's workers in it ends.

    Return once the head is gone, `signalled` is set, or the memory guard has killed the member for lack of memory.
    """
    head, ranks = _Head(), _Ranks(member, short_name(order["mark"]) if order["in_docker"] else None)
    guard = MemoryGuard(order["memory_floor"], member.kill)
    told_exit = False
    while head.still_there(_POLL) and not signalled.is_set():
        code = member.exit_code()
        # `guard.left` is set once the guard acts. It is read after the exit code, so its kill is never told as an exit.
        if guard.left is not None:
            _tell({"memory_left": guard.left})
            break
        if code is not None and not told_exit:
            _tell({"exit": code})
            told_exit = True
        if ranks.one_has_ended():
            _tell({"rank_ended": True})
    guard.close()


class _Head:
    """The node that sent the order. It sends a line now and then, and closes standard input to end the member."""

    def __init__(self) -> None:
        self._heard_at = time.monotonic()

    def still_there(self, seconds: float) -> bool:
        """Wait up to `seconds` for a line on standard input, which the head sends now and then while it is alive.

        Return False if the head has closed the input, or has been silent for too long.
        """
        readable, _, _ = select.select([0], [], [], seconds)
        if readable:
            self._heard_at = time.monotonic()
            return bool(os.read(0, 4096))
        return time.monotonic() - self._heard_at < _SILENCE_SECONDS


class _Ranks:
    """The ranks and engines of a member. When one of them ends, the member's own process may go on without a word."""

    def __init__(self, member: Member, container: str | None) -> None:
        """Begin to watch vLLM's workers and engines in a member. `container` names its container, if any."""
        self._member, self._container = member, container
        # A container's processes are only watched, and never signalled: its engine's pids may be another host's.
        self._in_container = BootProcesses(container or "")
        self._times_seen: Counter[int] = Counter()  # by pid
        self._scanned_at = time.monotonic()

    def one_has_ended(self) -> bool:
        """Return True if one of vLLM's workers or engines in the member has ended since the last scan of its processes.

        If that scan was only a moment ago, return False without another.
        """
        if time.monotonic() - self._scanned_at < _SCAN_SECONDS:
            return False
        live = self._live_processes()
        self._scanned_at = time.monotonic()
        sightings_of_ended = [self._times_seen.pop(pid) for pid in list(self._times_seen) if pid not in live]
        self._times_seen.update(_ranks_among(live))
        # One that was seen only once may have been a passing helper.
        return any(times > 1 for times in sightings_of_ended)

    def _live_processes(self) -> Mapping[int, Process]:
        """Return the member's live processes by pid. For a container, those are its first process and its relatives."""
        if self._container is None:
            return self._member.footprint.scan()
        if not self._in_container.known and (pid := containers.main_pid(self._container)):
            self._in_container.adopt(pid)
        return self._in_container.scan()


def _ranks_among(processes: Mapping[int, Process]) -> list[int]:
    """Return the pids of vLLM's workers and engines among these processes, which name themselves `VLLM::...`.

    A process that one of them has just forked still has its parent's name, and is left out.
    """
    found = []
    for pid, process in processes.items():
        parent = processes.get(process.parent)
        if process.name.startswith("VLLM::") and not (parent and parent.name == process.name):
            found.append(pid)
    return found


def _clear(footprint: Footprint, mark: str, in_docker: bool) -> bool:
    """Remove a boot's containers, processes, shared memory and temporary folder. Return True if it had left anything.

    Raises SupervisorError if a container or a process will not go.
    """
    try:
        had_containers = in_docker and containers.remove(mark)
    finally:
        had_more = footprint.clear()
    if left := footprint.processes.scan():
        raise SupervisorError(f"the processes {' '.join(map(str, left))} do not end")
    return had_containers or had_more


def _copy_to_head(output: Iterable[bytes]) -> None:
    """Copy the member's output to standard output, which is the connection to the node that runs crashladder.

    The member does not write there itself, or it would keep the connection open after this supervisor was killed.
    """
    for chunk in output:
        with suppress(OSError):  # the head is gone, and the member is about to end
            while chunk:
                chunk = chunk[os.write(1, chunk) :]


def _tell(news: News) -> None:
    """Send news to the head, if it is still there."""
    with suppress(OSError):
        os.write(2, f"\n{NEWS}{json.dumps(news)}\n".encode())
