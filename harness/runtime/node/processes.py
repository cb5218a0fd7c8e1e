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

import psutil

from harness.runtime.protocol import Handle

MARK = "CRASHLADDER_BOOT"
_SHM = Path("/dev/shm")
_GRACE = 0.5  # seconds before SIGKILL: time for a wrapper to pass SIGTERM on. vLLM has no state to save.
_RELEASE = 60.0  # a killed process can take this long to give a GPU's memory back


class BootProcesses:
    def __init__(self, mark: str, handle: Handle) -> None:
        self._mark = mark
        self._known: set[tuple[int, int]] = {(pid, born) for pid, born in handle.get("processes", ())}
        self._segments: set[tuple[str, int]] = {(name, inode) for name, inode in handle.get("segments", ())}
        self._strangers: set[tuple[int, int]] = set()
        self._there_before: set[int] | None = None

    def handle(self) -> Handle:
        return {"processes": sorted(self._known), "segments": sorted(self._segments)}

    def begin(self) -> None:
        """Call before the first process starts: segments that exist already are not ours."""
        self._there_before = set(_segments())

    def adopt(self, pid: int) -> None:
        if stat := _stat(pid):
            self._known.add((pid, stat[2]))

    def members(self) -> list[int]:
        """The live ones. Also notes their segments, which cannot be traced once they are dead."""
        table = {pid: stat for pid in psutil.pids() if (stat := _stat(pid))}
        ours = {pid for pid, (_, _, born, _) in table.items() if self._is_marked(pid, born)}
        own_session = os.getsid(0)
        while True:
            sessions = {table[pid][1] for pid in ours} - {own_session}
            kin = {pid for pid, (parent, session, _, _) in table.items() if parent in ours or session in sessions}
            if kin <= ours:
                break
            ours |= kin
        self._known = self._known | {(pid, table[pid][2]) for pid in ours}
        live = sorted(pid for pid in ours if table[pid][3] not in "ZX")
        self._note_segments(live)
        return live

    def end(self) -> bool:
        """Ends every member and removes its segments. Says whether there was anything to end."""
        found = self.members()
        _send(found, signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + _GRACE
        while (left := self.members()) and time.monotonic() < deadline + _RELEASE:
            if time.monotonic() > deadline:
                _send(left, signal.SIGKILL)
            time.sleep(0.02)
        return self._remove_segments() or bool(found)

    def kill(self) -> None:
        """Kills those seen so far. It changes nothing here, so any thread may call it."""
        _send([pid for pid, born in self._known if (stat := _stat(pid)) and stat[2] == born], signal.SIGKILL)

    def _is_marked(self, pid: int, born: int) -> bool:
        if (pid, born) in self._known or (pid, born) in self._strangers:
            return (pid, born) in self._known
        with suppress(OSError):
            if f"{MARK}={self._mark}".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                return True
        self._strangers.add((pid, born))
        return False

    def _note_segments(self, pids: Iterable[int]) -> None:
        present = _segments()
        new = {inode: name for inode, name in present.items() if (name, inode) not in self._segments}
        if self._there_before is not None:
            new = {inode: name for inode, name in new.items() if inode not in self._there_before}
        if new:
            self._segments |= {(new[inode], inode) for inode in _segments_in_use(pids) & set(new)}

    def _remove_segments(self) -> bool:
        left = self._segments & {(name, inode) for inode, name in _segments().items()}
        shared = _segments_in_use(psutil.pids()) if left else set()
        for name, inode in left:
            if inode not in shared:
                with suppress(OSError):
                    (_SHM / name).unlink()
        return bool(left)


def open_files(pids: Iterable[int]) -> set[str]:
    found = set()
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    found.add(str(descriptor.readlink()))
    return found


def _stat(pid: int) -> tuple[int, int, int, str] | None:
    """Parent, session, start time in ticks since the host booted (which no clock change moves), and state."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[1]), int(fields[3]), int(fields[19]), fields[0].decode()
    except (OSError, IndexError):
        return None


def _send(pids: Iterable[int], *signals: int) -> None:
    for pid in pids:
        for number in signals:
            with suppress(OSError):
                os.kill(pid, number)


def _segments() -> dict[int, str]:
    with suppress(OSError), os.scandir(_SHM) as entries:
        return {entry.inode(): entry.name for entry in entries}
    return {}


def _segments_in_use(pids: Iterable[int]) -> set[int]:
    """By inode, because a semaphore is mapped under a name that it no longer has."""
    pids = list(pids)
    files = open_files(pids)
    inodes = {inode for inode, name in _segments().items() if str(_SHM / name) in files}
    for pid in pids:
        with suppress(OSError):
            maps = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(row.split()[4]) for row in maps if b" /dev/shm/" in row}
    return inodes
