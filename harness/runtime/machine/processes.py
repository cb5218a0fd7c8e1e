"""The processes that one boot started, and the shared memory that they use.

vLLM's workers outlive a killed parent, rename themselves and overwrite their environment. So a process
is ours if it carries the boot's mark, was seen to be ours before, or descends from or shares a session
with one that is.
"""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.runtime.protocol import Handle

MARK = "CRASHLADDER_BOOT"
_SHM = Path("/dev/shm")
_GRACE = 0.5  # seconds before SIGKILL: time for a wrapper to pass SIGTERM on. vLLM has no state to save.
_RELEASE = 60.0  # a killed process can take this long to give a GPU's memory back


class _Stat(NamedTuple):
    """The fields of /proc/PID/stat that identify a process and its relatives."""

    parent: int
    session: int
    born: int  # in ticks since the host booted, which no change of the clock affects
    state: str


class BootProcesses:
    """The processes and shared memory segments of one boot. `handle` restores what an earlier run knew of them."""

    def __init__(self, mark: str, handle: Handle) -> None:
        self._mark = mark
        self._known: set[tuple[int, int]] = {(pid, born) for pid, born in handle.get("processes", ())}
        self._segments: set[tuple[str, int]] = {(name, inode) for name, inode in handle.get("segments", ())}
        self._unmarked: set[tuple[int, int]] = set()
        self._segments_before: set[int] = set()

    def handle(self) -> Handle:
        """Return the known processes and segments as plain data, with which a later run can clean them up."""
        return {"processes": sorted(self._known), "segments": sorted(self._segments)}

    def begin(self) -> None:
        """Note the segments that exist already, which are not ours. Call this before the first process starts."""
        self._segments_before = set(_segments())

    def adopt(self, pid: int) -> None:
        """Count a process as part of this boot."""
        if stat := _stat(pid):
            self._known.add((pid, stat.born))

    def members(self) -> list[int]:
        """Return the pids of the boot's live processes. Also note their segments, which only a live process shows."""
        table = {pid: stat for pid in psutil.pids() if (stat := _stat(pid))}
        ours = {pid for pid, stat in table.items() if self._is_marked(pid, stat.born)}
        own_session = os.getsid(0)
        while True:
            sessions = {table[pid].session for pid in ours} - {own_session}
            related = {pid for pid, stat in table.items() if stat.parent in ours or stat.session in sessions}
            if related <= ours:
                break
            ours |= related
        # A new set, because `kill` may be reading the old one in another thread.
        self._known = self._known | {(pid, table[pid].born) for pid in ours}
        live = sorted(pid for pid in ours if table[pid].state not in "ZX")
        self._note_segments(live)
        return live

    def end(self) -> bool:
        """End the boot's processes and remove their segments. Return True if there were any of either."""
        found = self.members()
        _send_signals(found, signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + _GRACE
        while (left := self.members()) and time.monotonic() < deadline + _RELEASE:
            if time.monotonic() > deadline:
                _send_signals(left, signal.SIGKILL)
            time.sleep(0.02)
        return self._remove_segments() or bool(found)

    def kill(self) -> None:
        """Send SIGKILL to the processes seen so far. Any thread may call this, since it changes no state."""
        _send_signals([pid for pid, born in self._known if (stat := _stat(pid)) and stat.born == born], signal.SIGKILL)

    def _is_marked(self, pid: int, born: int) -> bool:
        """Return True if a process is known to be ours, or has the boot's mark in its environment."""
        if (pid, born) in self._known or (pid, born) in self._unmarked:
            return (pid, born) in self._known
        with suppress(OSError):
            if f"{MARK}={self._mark}".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                return True
        self._unmarked.add((pid, born))
        return False

    def _note_segments(self, pids: Iterable[int]) -> None:
        """Remember each new shared memory segment that one of these processes uses."""
        new = {(name, inode) for inode, name in _segments().items() if inode not in self._segments_before}
        if new := new - self._segments:
            in_use = _segments_in_use(pids)
            self._segments |= {(name, inode) for name, inode in new if inode in in_use}

    def _remove_segments(self) -> bool:
        """Delete the boot's leftover segments that no process uses. Return True if there were leftovers."""
        left = self._segments & {(name, inode) for inode, name in _segments().items()}
        shared = _segments_in_use(psutil.pids()) if left else set()
        for name, inode in left:
            if inode not in shared:
                with suppress(OSError):
                    (_SHM / name).unlink()
        return bool(left)


def open_files(pids: Iterable[int]) -> set[str]:
    """Return the files and sockets that these processes have open."""
    found = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    found.add(str(descriptor.readlink()))
    return found


def birth(pid: int) -> int | None:
    """Return when a process started, which tells it from a later one with its pid. Return None if it has ended."""
    stat = _stat(pid)
    return stat.born if stat and stat.state not in "ZX" else None


def _stat(pid: int) -> _Stat | None:
    """Read a process's entry in /proc. Return None if the process is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return _Stat(int(fields[1]), int(fields[3]), int(fields[19]), fields[0].decode())
    except (OSError, IndexError):
        return None


def _send_signals(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        for number in signals:
            with suppress(OSError):
                os.kill(pid, number)


def _segments() -> dict[int, str]:
    """Return the names of the shared memory segments on this machine, by inode."""
    with suppress(OSError), os.scandir(_SHM) as entries:
        return {entry.inode(): entry.name for entry in entries}
    return {}


def _segments_in_use(pids: Iterable[int]) -> set[int]:
    """Return the inodes of the segments that these processes have open or mapped.

    Names would not do, because a semaphore is mapped under a name that it no longer has.
    """
    pids = list(pids)
    files = open_files(pids)
    inodes = {inode for inode, name in _segments().items() if str(_SHM / name) in files}
    for pid in pids:
        with suppress(OSError):
            maps = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(row.split()[4]) for row in maps if b" /dev/shm/" in row}
    return inodes
