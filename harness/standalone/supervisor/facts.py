"""What a node says of itself."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import gpus
from .errors import SupervisorError, output_of


def facts() -> dict[str, Any]:
    """Return this node's name, the id of its current boot, its addresses, its GPUs, and the kernel's GPU errors."""
    return {
        "name": os.uname().nodename,
        "boot": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "addresses": _addresses(),
        "gpus": gpus.names(),
        "xids": gpus.xid_lines(),
    }


def _addresses() -> list[tuple[str, str]]:
    """Return (interface, address) for each IPv4 address of this node. The list is empty without the program `ip`."""
    ip = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin") or "ip"
    found = []
    with suppress(SupervisorError):
        for row in output_of([ip, "-o", "-4", "address"]).splitlines():
            _, interface, _, network, *_ = row.split()  # 2: eth0 inet 10.0.0.2/24 ...
            found.append((interface, network.partition("/")[0]))
    return found
