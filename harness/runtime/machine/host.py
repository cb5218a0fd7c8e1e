"""The machine itself: which one it is, whether it has rebooted, and how much of its memory must stay free."""

import hashlib
import platform
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.base.errors import UntestableError
from harness.records.environment import Hardware, Host
from harness.runtime.machine.gpus import Gpu
from harness.standalone.supervisor.errors import SupervisorError


def this_host() -> Host:
    """Return two hashes: one that identifies this machine, and one that changes whenever it reboots."""
    machine = _read_or_empty("/etc/machine-id") + socket.gethostname()
    # Without the kernel's id of this boot, the minute at which the machine booted stands in for it.
    boot = _read_or_empty("/proc/sys/kernel/random/boot_id") or str(round(psutil.boot_time() / 60))
    return Host(machine=_digest(machine), boot=_digest(boot))


def hardware_with(gpus: Sequence[Gpu]) -> Hardware:
    """Describe this machine with the given GPUs."""
    names = tuple(gpu.name for gpu in gpus)
    return Hardware(machine=platform.machine(), cpu=_cpu_name(), gpus=names, driver=gpus[0].driver if gpus else "")


@contextmanager
def as_untestable() -> Iterator[None]:
    """Turn an error of the supervisor in the block into UntestableError."""
    try:
        yield
    except SupervisorError as error:
        raise UntestableError(str(error)) from None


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
