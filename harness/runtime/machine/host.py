"""The machine itself: which one it is, whether it has rebooted, and whether it is running out of memory."""

import hashlib
import platform
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.records.environment import Hardware, Host
from harness.runtime.machine.gpus import Gpu

_GUARD_INTERVAL = 0.05  # seconds; a long prefill can allocate gigabytes in a second


def this_host() -> Host:
    """Return the identity of this machine."""
    machine = _read_or_empty("/etc/machine-id") + socket.gethostname()
    boot = _read_or_empty("/proc/sys/kernel/random/boot_id") or str(round(psutil.boot_time() / 60))
    return Host(machine=_digest(machine), boot=_digest(boot))


def hardware_with(gpus: Sequence[Gpu]) -> Hardware:
    """Describe this machine with the given GPUs."""
    names = tuple(gpu.name for gpu in gpus)
    return Hardware(machine=platform.machine(), cpu=_cpu_name(), gpus=names, driver=gpus[0].driver if gpus else "")


class MemoryGuard:
    """A thread that calls `stop` once if the host's available memory falls below `floor` bytes.

    Where the GPU shares the host's memory, as on DGX Spark, running out freezes or resets the machine instead of
    killing a process.
    """

    def __init__(self, floor: int, stop: Callable[[], None]) -> None:
        self.complaint: str | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(floor, stop), daemon=True)
        self._thread.start()

    def _watch(self, floor: int, stop: Callable[[], None]) -> None:
        """Poll the available memory until the guard is closed or trips. A floor of 0 turns the guard off."""
        while floor and not self._done.wait(_GUARD_INTERVAL):
            if (available := psutil.virtual_memory().available) < floor:
                self.complaint = (
                    f"the memory guard stopped the server with {available / 2**30:.1f} GiB of the host's "
                    f"memory left (--min-free-memory is {floor / 2**30:.1f} GiB)"
                )
                stop()
                return

    def close(self) -> None:
        """Stop watching the memory."""
        self._done.set()
        self._thread.join()


def default_floor() -> int:
    """Return the memory guard's default floor: 2% of the host's memory (2.5 GiB on a DGX Spark), at most 4 GiB."""
    return min(int(psutil.virtual_memory().total) // 50, 4 * 2**30)


def _read_or_empty(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return ""
