"""One member of a server on this host: its processes, its shared memory and its temporary folder."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .errors import SupervisorError
from .processes import MARK, BootProcesses, Process, send_signal
from .shared_memory import BootSegments

RELEASE_SECONDS = 60.0  # a killed process can take this long to give a GPU's memory back
_GRACE = 0.5  # seconds before SIGKILL: time for a wrapper to pass SIGTERM on. vLLM has no state to save.


class Footprint:
    """All that a boot has put on this host. A later run can make one from the boot's mark, and clear it away."""

    def __init__(self, mark: str, folder: Path, handle: Mapping[str, Any]) -> None:
        """Begin to track the processes and shared-memory segments of the boot with this mark.

        `folder` is the boot's temporary folder. `handle` has those that an earlier run saw, or is empty.
        """
        self._folder = folder
        self.processes = BootProcesses(mark, handle.get("processes", ()))
        self.segments = BootSegments(folder / "crashladder-segments.json", handle.get("segments", ()))

    def handle(self) -> dict[str, Any]:
        """Return the known processes and segments as plain data, for the journal."""
        return {"processes": sorted(self.processes.known), "segments": sorted(self.segments.known)}

    def scan(self) -> dict[int, Process]:
        """Look for new processes and segments of the boot. Return its live processes by pid."""
        live = self.processes.scan()
        self.segments.note(live)
        return live

    def clear(self) -> bool:
        """End the boot's processes, and delete its shared-memory segments and its temporary folder.

        Return True if there was a process or a segment. The processes get SIGTERM, and soon afterwards SIGKILL. One
        that is stuck in the GPU driver may outlast the wait, and `scan` then still shows it.
        """
        live_at_first = self.scan()
        send_signal(live_at_first, signal.SIGTERM)
        send_signal(live_at_first, signal.SIGCONT)  # a stopped process acts on SIGTERM only once it goes on
        kill_at = time.monotonic() + _GRACE
        while (still_live := self.scan()) and time.monotonic() < kill_at + RELEASE_SECONDS:
            if time.monotonic() > kill_at:
                send_signal(still_live, signal.SIGKILL)
            time.sleep(0.02)
        had_segments = self.segments.remove()
        shutil.rmtree(self._folder, ignore_errors=True)
        return had_segments or bool(live_at_first)


class Member:
    """A command that runs in a session of its own, with a boot's mark in its environment."""

    def __init__(self, mark: str, folder: Path, words: Sequence[str], env: Mapping[str, str]) -> None:
        """Make the temporary `folder`, and start the command `words`. Raises SupervisorError.

        The boot's `mark` is put in its environment, by which its processes are found again.
        """
        folder.mkdir(mode=0o700, exist_ok=True)
        self.footprint = Footprint(mark, folder, {})
        self.footprint.segments.save()  # which are older than the boot, before it can make any
        try:
            # In a session of its own, a Ctrl-C reaches only the supervisor, which then stops it in order.
            self._process = subprocess.Popen(
                words,
                env={**env, MARK: mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise SupervisorError(f"cannot start {words[0]}: {error}") from None
        self.footprint.processes.adopt(self._process.pid)

    def output(self) -> Iterator[bytes]:
        """Return the command's output and errors, chunk by chunk as they come. Unless they are read, it blocks."""
        assert self._process.stdout is not None
        return iter(partial(os.read, self._process.stdout.fileno(), 65536), b"")

    def exit_code(self) -> int | None:
        """Return how the command's own process ended, negative for a signal, or None while it runs."""
        return self._process.poll()

    def kill(self) -> None:
        """Kill the member's known processes at once. Any thread may call this."""
        self.footprint.processes.kill()

    def stop(self) -> None:
        """End the member and delete what it made. The rest of its output can still be read."""
        self.footprint.clear()
        self._process.poll()

    def close(self) -> None:
        """Close the pipe of the output."""
        assert self._process.stdout is not None
        self._process.stdout.close()
