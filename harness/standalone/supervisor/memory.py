"""The guard that stops a server before this host runs out of memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_GUARD_INTERVAL = 0.05  # seconds; a long prefill can allocate gigabytes in a second


class MemoryGuard:
    """A thread that calls `stop` once if the host's available memory falls below `floor` bytes.

    Where the GPU shares the host's memory, as on DGX Spark, running out freezes or resets the machine instead of
    killing a process.
    """

    def __init__(self, floor: int, stop: Callable[[], None]) -> None:
        """Start a thread that calls `stop` if the host's available memory falls below `floor` bytes. 0 turns it off."""
        self._floor, self._stop = floor, stop
        self.left: int | None = None  # the bytes that were available, once the guard has acted
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def complaint(self) -> str | None:
        """Why the guard stopped the server, or None if it has not."""
        if self.left is None:
            return None
        return (
            f"the memory guard stopped the server with {self.left / 2**30:.1f} GiB of the host's "
            f"memory left (--min-free-memory is {self._floor / 2**30:.1f} GiB)"
        )

    def close(self) -> None:
        """Stop watching the memory."""
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        """Poll the available memory until the guard is closed. Below the floor, note it and stop the server."""
        while self._floor and not self._done.wait(_GUARD_INTERVAL):
            available = available_memory()
            if available is not None and available < self._floor:
                self.left = available
                self._stop()
                return


def available_memory() -> int | None:
    """Return the bytes of memory that programs can still take, or None if the kernel does not say."""
    with suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return None
