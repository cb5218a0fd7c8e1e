"""The nodes that a server may use: those of the site file, or else those of the Slurm job."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import psutil
from pydantic import BaseModel, Field

from harness.base.errors import UntestableError, UsageError
from harness.base.text import count_of
from harness.runtime.cluster.host import Host
from harness.scenario.section import Section
from harness.scenario.values import Text
from harness.standalone.supervisor.facts import facts


class SiteNode(Section):
    """A node in the site file."""

    ssh: Text | None = None
    """What `ssh` takes to reach it without a password. Leave it out for this machine."""
    interface: Text
    """The network interface that the server uses. It needs an IPv4 address."""
    env: dict[str, Text] = Field(default_factory=dict)
    """Variables for this node alone, such as `CUDA_VISIBLE_DEVICES`."""


class Facts(BaseModel, frozen=True):
    """What a node says of itself."""

    name: str
    boot: str
    addresses: tuple[tuple[str, str], ...]  # each with its interface first
    gpus: tuple[str, ...]
    xids: tuple[str, ...] | None  # the kernel's lines, or None if this user may not read them

    @classmethod
    def of(cls, host: Host) -> Self:
        """Ask a node. Raises UntestableError."""
        return cls.model_validate(host.call(facts, seconds=45))


@dataclass(frozen=True)
class Candidate:
    """A node that has not been asked yet. It has an interface, or else a host name that leads to one."""

    host: Host
    interface: str | None
    host_name: str = ""
    env: Mapping[str, str] = field(default_factory=dict)

    def reach(self) -> "Node":
        """Ask the node for its facts, and return it with the network interface and address that a server will use.

        That is the interface which the site file names, or else the one that has an address of the node's host name.
        Raises UntestableError if it does not answer, or has no such interface.
        """
        node_facts, addresses_of_name = Facts.of(self.host), _addresses_of(self.host_name)
        for interface, address in node_facts.addresses:
            if interface == self.interface or (self.interface is None and address in addresses_of_name):
                return Node(self.host, interface, address, self.env, node_facts)
        interfaces = (
            ", ".join(dict.fromkeys(interface for interface, _ in node_facts.addresses)) or "none; is `ip` installed?"
        )
        wanted_network = f"the interface {self.interface}" if self.interface else "the network that Slurm uses"
        raise UntestableError(
            f"{self.host.name} has no IPv4 address on {wanted_network}", cure=f"set `interface` to one of: {interfaces}"
        )


@dataclass(frozen=True)
class Node:
    """A node that has answered."""

    host: Host
    interface: str
    address: str
    env: Mapping[str, str]
    facts: Facts


def candidates(listed: Sequence[SiteNode], slurm_interface: str | None, count: int) -> list[Candidate]:
    """Return the `count` nodes for a server, this machine first: from the Slurm job, or else from the site file.

    `listed` has the site file's nodes, and `slurm_interface` is the network interface for a job's. Raises UsageError if
    there are too few nodes, or unless exactly one of them is this machine.
    """
    job_nodes = _of_slurm_job(slurm_interface)
    nodes = job_nodes or [_candidate(node) for node in listed]
    if len(nodes) < count:
        has = f"{'this Slurm job has' if job_nodes else 'the site file lists'} {count_of(len(nodes), 'node')}"
        raise UsageError(
            f"server.nodes is {count}, and {has}",
            cure="list them under `nodes` in the site file, use --slurm, "
            "or --set nodes=1 if this machine has all the GPUs",
        )
    local_nodes = [node for node in nodes if node.host.is_local]
    if len(local_nodes) != 1:
        advice = (
            "start it with `srun --nodes=1 --ntasks=1`" if job_nodes else "leave out `ssh` for that one, and no other"
        )
        raise UsageError("crashladder must run on exactly one of the nodes, which is then the head", cure=advice)
    return [*local_nodes, *(node for node in nodes if not node.host.is_local)][:count]


def _candidate(node: SiteNode) -> Candidate:
    host = Host.over_ssh(node.ssh) if node.ssh and not _leads_here(node.ssh) else Host("this machine")
    return Candidate(host, node.interface, env=node.env)


def _leads_here(address: str) -> bool:
    """Return True if `ssh ADDRESS` would log in to this same machine, by the user's SSH configuration.

    Another port than 22, or a proxy, may lead anywhere, and so counts as another machine.
    """
    lines = _output("ssh", "-G", "--", address).splitlines()  # -G prints the settings, and does not connect
    config = {key: value for key, _, value in (line.partition(" ") for line in lines)}
    if config.get("port") != "22" or config.keys() & {"proxyjump", "proxycommand"}:
        return False
    local_addresses = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    host = config.get("hostname", "")
    return host == socket.gethostname().lower() or not local_addresses.isdisjoint(_addresses_of(host))


def _of_slurm_job(interface: str | None) -> list[Candidate]:
    """Return the nodes of the Slurm job that crashladder runs in, or an empty list outside a job.

    `interface` is the network interface that they are to use. Without one, it is found by each node's address in Slurm.
    """
    if not (listed := os.environ.get("SLURM_JOB_NODELIST")):
        return []
    found = []
    for name in _output("scontrol", "show", "hostnames", listed).split():
        is_this_machine = name == os.environ.get("SLURMD_NODENAME")
        host = Host(name) if is_this_machine else Host.in_allocation(name)
        address = re.search(r"NodeAddr=(\S+)", _output("scontrol", "show", "node", name))
        found.append(Candidate(host, interface, host_name=address[1] if address else name))
    return found


def _addresses_of(host: str) -> set[str]:
    with suppress(OSError, ValueError):
        return set(socket.gethostbyname_ex(host)[2]) if host else set()
    return set()


def _output(*command: str) -> str:
    """Run a command that helps to find the nodes, and return its output. Raises UsageError if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"server.nodes needs {command[0]}: {error}") from None
    if done.returncode:
        raise UsageError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
