"""Loopback ports, and who listens on them."""

import socket
from pathlib import Path

from harness.runtime.protocol import PortTakenError

LOOPBACK = "127.0.0.1"
_LISTENING = "0A"  # a socket's state in /proc/net/tcp


def free_port() -> int:
    """Return a loopback port that is free at this moment."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def listeners(port: int) -> set[str]:
    """Return the sockets that listen on a port, named as the links in /proc/PID/fd name them."""
    found = set()
    for table in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")):
        for row in table.read_text().splitlines()[1:] if table.exists() else ():
            fields = row.split()
            if fields[3] == _LISTENING and fields[1].endswith(f":{port:04X}"):
                found.add(f"socket:[{fields[9]}]")
    return found


def require_own(port: int, listening: set[str], own: set[str]) -> None:
    """Raise PortTakenError if a socket in `listening` is not in `own` and still listens on the port.

    vLLM can share a port with another server without any error, so every listener must be ours.
    """
    if (others := listening - own) and others & listeners(port):
        raise PortTakenError(f"another program listens on port {port}")
