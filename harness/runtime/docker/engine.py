"""Which engine answers at Docker's socket, and what that engine cannot do."""

import re
from dataclasses import dataclass

import docker
from harness.runtime.docker import daemon
from harness.scenario.schema import Server

_ROOTLESS_HOST_NETWORK_FROM = (29, 5)


@dataclass(frozen=True)
class Shortcoming:
    """Something that an engine cannot do, and the way out."""

    problem: str
    cure: str


@dataclass(frozen=True)
class Engine:
    """Docker, or Podman behind Docker's API."""

    version: str
    is_podman: bool
    is_rootless: bool

    @classmethod
    def of(cls, client: docker.DockerClient) -> "Engine":
        """Ask an engine for its version, whether it is Podman, and whether it runs rootless. Raises UntestableError."""
        with daemon.explained("describe itself"):
            info, components = client.info(), client.version().get("Components") or ()
        is_podman = any("podman" in component.get("Name", "").lower() for component in components)
        is_rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return cls(version=info["ServerVersion"], is_podman=is_podman, is_rootless=is_rootless)

    @property
    def name(self) -> str:
        return f"{'rootless ' if self.is_rootless else ''}{'Podman' if self.is_podman else 'Docker'} {self.version}"

    @property
    def no_gpus(self) -> Shortcoming | None:
        """Why this engine cannot give a container GPUs, or None if it can. Only Podman cannot."""
        if not self.is_podman:
            return None
        return Shortcoming(
            f"{self.name} ignores Docker's request for GPUs", cure="use Docker's own engine, or --runtime process"
        )

    @property
    def no_host_network(self) -> Shortcoming | None:
        """Why a container of this engine cannot share the host's network, or None if it can.

        Only an old release of rootless Docker cannot.
        """
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        if self.is_podman or not self.is_rootless or release >= _ROOTLESS_HOST_NETWORK_FROM:
            return None
        first_that_can = ".".join(map(str, _ROOTLESS_HOST_NETWORK_FROM))
        return Shortcoming(
            f"{self.name} cannot share this host's network, which network_mode host and several nodes need",
            cure=f"use Docker {first_that_can} or later, or an engine that runs as root",
        )

    def cannot_run(self, server: Server, *, with_gpus: bool) -> Shortcoming | None:
        """Return why the engine cannot run a server, or None if it can."""
        needs_host_network = server.container.network_mode == "host" or (server.nodes or 1) > 1
        return (self.no_gpus if with_gpus else None) or (self.no_host_network if needs_host_network else None)
