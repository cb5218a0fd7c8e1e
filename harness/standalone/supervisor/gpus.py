"""The GPUs of a node, from `nvidia-smi`, and their Xids, from the kernel's log.

Another node has no bindings for NVML. crashladder's own host has them: see `runtime/machine/`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from .errors import SupervisorError, output_of

_SECONDS = 20  # a driver in trouble can keep nvidia-smi for ever
_KERNEL_LOGS = (["dmesg"], ["journalctl", "--dmesg", "--quiet", "--no-pager"])
_XID = re.compile(r"NVRM: Xid \(PCI:(?P<bus>\w+:\w+:\w+)[^)]*\): (?P<xid>\d+)")


class ListedGpu(NamedTuple):
    """One GPU, as `nvidia-smi` lists it."""

    used: int  # bytes, or 0 if it has no memory of its own
    number: str  # its index
    uuid: str
    bus: str


def names() -> list[str]:
    """Return the name of each GPU. Without a driver there are none."""
    with suppress(SupervisorError):
        return output_of(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], _SECONDS).splitlines()
    return []


def listed(visible: str | None) -> list[ListedGpu]:
    """Ask nvidia-smi for the GPUs that `visible` names, as CUDA_VISIBLE_DEVICES would, or for all if it is None.

    Raises SupervisorError.
    """
    words = ["nvidia-smi", "--query-gpu=memory.used,index,uuid,pci.bus_id", "--format=csv,noheader,nounits"]
    if visible:
        words.append(f"--id={visible}")
    found = []
    for row in output_of(words, _SECONDS).splitlines():
        with suppress(ValueError):  # a warning among the rows
            mib, number, uuid, bus = row.split(", ")
            used = int(mib) * 2**20 if mib.isdecimal() else 0  # no number if it has no memory of its own
            found.append(ListedGpu(used=used, number=number, uuid=uuid, bus=bus))
    return found


def xid_lines() -> list[str] | None:
    """Return the kernel's log lines that report an Xid, a GPU's error code, or None if this user may not read them."""
    for words in _KERNEL_LOGS:
        with suppress(SupervisorError):
            if log := output_of(words, _SECONDS):
                return [line for line in log.splitlines() if _XID.search(line)]
    return None


def xids_on(buses: Sequence[str], lines: Iterable[str]) -> tuple[int, ...]:
    """Return the Xids, the NVIDIA driver's error codes, that these kernel log lines report for GPUs on these buses."""
    found = []
    for match in filter(None, map(_XID.search, lines)):
        # The kernel writes 0000:3b:00 where nvidia-smi writes 00000000:3B:00.0.
        if any(match["bus"].lower() in bus.lower() for bus in buses):
            found.append(int(match["xid"]))
    return tuple(found)
