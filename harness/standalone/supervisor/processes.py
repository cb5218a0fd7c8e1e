"""The processes of this host, as /proc shows them, and which of them one boot started."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARK = "CRASHLADDER_BOOT"  # the variable that holds a boot's mark


class Process(NamedTuple):
    """The fields of /proc/PID/stat that identify a process and its relatives."""

    name: str
    parent: int
    session: int
    born: int  # in ticks since the host booted, which no change of the clock affects
    is_alive: bool  # and not a zombie


class BootProcesses:
    """The processes of one boot.

    vLLM's workers outlive a killed parent, rename themselves and overwrite their environment. So a process is ours if
    it carries the boot's mark, was seen to be ours before, or descends from or shares a session with one that is.
    """

    def __init__(self, mark: str, known: Iterable[tuple[int, int]] = ()) -> None:
        """`mark` identifies the boot. `known` has the pid and the start time of its processes seen so far."""
        self._mark = mark
        self.known = {(pid, born) for pid, born in known}
        self._unmarked: set[tuple[int, int]] = set()  # those without the mark, so that each is read only once

    def adopt(self, pid: int) -> None:
        """Count a process as part of this boot."""
        if process := read_process(pid):
            self.known = self.known | {(pid, process.born)}

    def scan(self) -> dict[int, Process]:
        """Look for the boot's processes, remember them, and return the live ones by pid.

        They are those that have the boot's mark or were seen before, and all that descend from one of them or share its
        session. The supervisor's own session does not count.
        """
        table = {pid: process for pid in all_pids() if (process := read_process(pid))}
        ours = {pid for pid, process in table.items() if self._is_marked(pid, process.born)}
        own_session = os.getsid(0)
        while True:
            sessions = {table[pid].session for pid in ours} - {own_session}
            related = {pid for pid, process in table.items() if process.parent in ours or process.session in sessions}
            if related <= ours:
                break
            ours |= related
        # A new set, because `kill` may be reading the old one in another thread.
        self.known = self.known | {(pid, table[pid].born) for pid in ours}
        return {pid: table[pid] for pid in sorted(ours) if table[pid].is_alive}

    def kill(self) -> None:
        """Send SIGKILL to the processes seen so far. Any thread may call this, since it changes no state."""
        same = [pid for pid, born in self.known if (process := read_process(pid)) and process.born == born]
        send_signal(same, signal.SIGKILL)

    def _is_marked(self, pid: int, born: int) -> bool:
        """Return True if a process is known to be the boot's, or has the boot's mark in its environment.

        `born` is its start time, which tells it from another with the same pid. One without the mark is read only once.
        """
        if (pid, born) in self.known:
            return True
        if (pid, born) in self._unmarked:
            return False
        with suppress(OSError):
            if f"{MARK}={self._mark}".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                return True
        self._unmarked.add((pid, born))
        return False


def all_pids() -> list[int]:
    """Return the pid of each process on this host."""
    with os.scandir("/proc") as entries:
        return [int(entry.name) for entry in entries if entry.name.isdigit()]


def read_process(pid: int) -> Process | None:
    """Read a process's entry in /proc. Return None if the process is gone."""
    try:
        # The name is in brackets, and may have brackets of its own.
        start, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
        fields = rest.split()  # from the third of proc(5) on: the state, where Z and X mean that it has ended
        return Process(
            name=start.partition(b"(")[2].decode(errors="replace"),
            parent=int(fields[1]),
            session=int(fields[3]),
            born=int(fields[19]),
            is_alive=fields[0] not in (b"Z", b"X"),
        )
    except (OSError, IndexError):
        return None


def birth(pid: int) -> int | None:
    """Return when a process started, which tells it from a later one with its pid. Return None if it has ended."""
    process = read_process(pid)
    return process.born if process and process.is_alive else None


def open_files(pids: Iterable[int]) -> set[str]:
    """Return the files and sockets that these processes have open."""
    found = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    found.add(str(descriptor.readlink()))
    return found


def send_signal(pids: Iterable[int], number: int) -> None:
    """Send a signal to those of the processes that still exist."""
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)
