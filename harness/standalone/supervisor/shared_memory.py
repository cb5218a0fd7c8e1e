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
        """Begin to track a boot's files in /dev/shm. `known` has the name and the inode of those seen so far.

        Any other that exists now is older than the boot, and so not its own. But if an earlier supervisor of this boot
        has saved the file `notes`, that says which are older, and adds to the known ones.
        """
        self._notes_file = notes
        self._older_inodes = set(_segments())
        self.known = {(name, inode) for name, inode in known}
        with suppress(OSError, ValueError):
            if notes.stat().st_uid == os.geteuid():  # anyone can make a folder in /tmp
                saved = json.loads(notes.read_text())
                self._older_inodes = set(saved["older"])
                self.known |= {(name, inode) for name, inode in saved["known"]}

    def note(self, pids: Collection[int]) -> None:
        """Remember each file in /dev/shm that is newer than the boot, and that one of these processes uses."""
        new = {(name, inode) for inode, name in _segments().items() if inode not in self._older_inodes} - self.known
        in_use = _in_use(pids) if new else set()
        if ours := {(name, inode) for name, inode in new if inode in in_use}:
            self.known = self.known | ours
            self.save()

    def save(self) -> None:
        """Save which shared-memory segments are the boot's, so that they can be deleted even after a `kill -9`.

        A failure, such as a full disk, costs only that clean-up, and so is ignored.
        """
        with suppress(OSError):
            unfinished = self._notes_file.with_suffix(".new")
            unfinished.write_text(json.dumps({"older": sorted(self._older_inodes), "known": sorted(self.known)}))
            unfinished.replace(self._notes_file)

    def remove(self) -> bool:
        """Delete the boot's files in /dev/shm, except those that are still in use. Return True if any were there."""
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
    device_number = _SHM.stat().st_dev
    device = f"{os.major(device_number):02x}:{os.minor(device_number):02x}".encode()
    for pid in pids:
        with suppress(OSError):
            rows = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            mapped = [row.split() for row in rows if b" /dev/shm/" in row]
            inodes |= {int(inode) for _range, _mode, _offset, on_device, inode, *_ in mapped if on_device == device}
    return inodes
