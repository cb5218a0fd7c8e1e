"""The segments in /dev/shm that one boot made. A killed vLLM leaves them, and they fill the host's memory."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from . import processes

_SHM = Path("/dev/shm")


class BootSegments:
    """The segments of one boot: those that are newer than it, and that one of its processes was seen to use.

    Only a live process shows what it uses. So what was seen is also kept in a file, for whoever clears the boot away
    after a `kill -9` of its supervisor.
    """

    def __init__(self, notes: Path, known: Iterable[tuple[str, int]] = ()) -> None:
        """Go on from the file `notes` if there is one. Otherwise no segment that exists now is ours, but `known`."""
        self._notes = notes
        self._older = set(_segments())  # inodes
        self.known = {(name, inode) for name, inode in known}
        with suppress(OSError, ValueError):
            if notes.stat().st_uid == os.geteuid():  # anyone can make a folder in /tmp
                saved = json.loads(notes.read_text())
                self._older = set(saved["older"])
                self.known |= {(name, inode) for name, inode in saved["known"]}

    def note(self, pids: Collection[int]) -> None:
        """Remember each new segment that one of these processes uses."""
        new = {(name, inode) for inode, name in _segments().items() if inode not in self._older} - self.known
        in_use = _in_use(pids) if new else set()
        if ours := {(name, inode) for name, inode in new if inode in in_use}:
            self.known = self.known | ours
            self.save()

    def save(self) -> None:
        """Write the notes. A full disk costs only the clean-up after a `kill -9`, so it is no error."""
        with suppress(OSError):
            unfinished = self._notes.with_suffix(".new")
            unfinished.write_text(json.dumps({"older": sorted(self._older), "known": sorted(self.known)}))
            unfinished.replace(self._notes)

    def remove(self) -> bool:
        """Delete the boot's leftover segments that no process uses. Return True if there were leftovers."""
        left = self.known & {(name, inode) for inode, name in _segments().items()}
        in_use = _in_use(processes.all_pids()) if left else set()
        for name, inode in left:
            if inode not in in_use:
                with suppress(OSError):
                    (_SHM / name).unlink()
        return bool(left)


def _segments() -> dict[int, str]:
    """Return the names of the segments on this host, by inode."""
    with suppress(OSError), os.scandir(_SHM) as entries:
        return {entry.inode(): entry.name for entry in entries}
    return {}


def _in_use(pids: Collection[int]) -> set[int]:
    """Return the inodes of the segments that these processes have open or mapped.

    Names would not do, because a semaphore is mapped under a name that it no longer has.
    """
    files = processes.open_files(pids)
    inodes = {inode for inode, name in _segments().items() if str(_SHM / name) in files}
    # A container may have a /dev/shm of its own, with the same inodes on another device.
    number = _SHM.stat().st_dev
    device = f"{os.major(number):02x}:{os.minor(number):02x}".encode()
    for pid in pids:
        with suppress(OSError):
            rows = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            mapped = [row.split() for row in rows if b" /dev/shm/" in row]
            inodes |= {int(fields[4]) for fields in mapped if fields[3] == device}
    return inodes
