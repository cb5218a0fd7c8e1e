"""Which engine answers at Docker's socket, and what that engine cannot do."""

import re
from dataclasses import dataclass

import docker
from harness.runtime.docker import daemon
from harness.scenario.schema import Server

_ROOTLESS_HOST_NETWORK_FROM = (29, 5)


@dataclass(frozen=True)
class Engine:
    """Docker, or Podman behind Docker's API."""

    version: str
    is_podman: bool
    is_rootless: bool

    @classmethod
    def of(cls, client: docker.DockerClient) -> "Engine":
        """Ask an engine what it is. Raises UntestableError."""
        with daemon.explained("describe itself"):
            info, parts = client.info(), client.version().get("Components") or ()
        is_podman = any("podman" in each.get("Name", "").lower() for each in parts)
        return cls(info["ServerVersion"], is_podman, "name=rootless" in (info.get("SecurityOptions") or ()))

    @property
    def name(self) -> str:
        return f"{'rootless ' if self.is_rootless else ''}{'Podman' if self.is_podman else 'Docker'} {self.version}"

    @property
    def no_gpus(self) -> str | None:
        """Why it cannot give a container GPUs, with the way out, or None if it can."""
        if not self.is_podman:
            return None
        return f"{self.name} ignores Docker's request for GPUs; use Docker's own engine, or --runtime process"

    @property
    def no_host_network(self) -> str | None:
        """Why a container cannot share this host's network, with the way out, or None if it can."""
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        if self.is_podman or not self.is_rootless or release >= _ROOTLESS_HOST_NETWORK_FROM:
            return None
        return (
            f"{self.name} cannot share this host's network, which network_mode host and several nodes need; "
            f"use Docker {'.'.join(map(str, _ROOTLESS_HOST_NETWORK_FROM))} or later, or an engine that runs as root"
        )

    def cannot_run(self, server: Server, *, with_gpus: bool) -> str | None:
        """Return why the engine cannot run a server, or None if it can."""
        needs_host_network = server.container.network_mode == "host" or (server.nodes or 1) > 1
        return (self.no_gpus if with_gpus else None) or (self.no_host_network if needs_host_network else None)
