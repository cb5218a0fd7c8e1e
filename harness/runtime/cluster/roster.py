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
        """Ask the node for its address. Raises UntestableError."""
        said, wanted = Facts.of(self.host), _addresses_of(self.host_name)
        for interface, address in said.addresses:
            if interface == self.interface or (self.interface is None and address in wanted):
                return Node(self.host, interface, address, self.env, said)
        has = ", ".join(dict.fromkeys(interface for interface, _ in said.addresses)) or "none; is `ip` installed?"
        lacks = f"the interface {self.interface}" if self.interface else "the network that Slurm uses"
        raise UntestableError(
            f"{self.host.name} has no IPv4 address on {lacks}", cure=f"set `interface` to one of: {has}"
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
    """Return so many nodes, this machine first. Raises UsageError if there are too few, or this is none of them."""
    in_job = _of_slurm_job(slurm_interface)
    found = in_job or [_candidate(each) for each in listed]
    if len(found) < count:
        has = f"{'this Slurm job has' if in_job else 'the site file lists'} {count_of(len(found), 'node')}"
        raise UsageError(
            f"server.nodes is {count}, and {has}",
            cure="list them under `nodes` in the site file, use --slurm, "
            "or --set nodes=1 if this machine has all the GPUs",
        )
    here = [each for each in found if each.host.is_local]
    if len(here) != 1:
        advice = "start it with `srun --nodes=1 --ntasks=1`" if in_job else "leave out `ssh` for that one, and no other"
        raise UsageError("crashladder must run on exactly one of the nodes, which is then the head", cure=advice)
    return [*here, *(each for each in found if not each.host.is_local)][:count]


def _candidate(node: SiteNode) -> Candidate:
    host = Host.over_ssh(node.ssh) if node.ssh and not _leads_here(node.ssh) else Host("this machine")
    return Candidate(host, node.interface, env=node.env)


def _leads_here(address: str) -> bool:
    """Return True if the user's SSH configuration resolves an address to this machine's own SSH port."""
    config = dict(line.partition(" ")[::2] for line in _output("ssh", "-G", "--", address).splitlines())
    if config.get("port") != "22" or config.keys() & {"proxyjump", "proxycommand"}:
        return False
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    host = config.get("hostname", "")
    return host == socket.gethostname().lower() or not own.isdisjoint(_addresses_of(host))


def _of_slurm_job(interface: str | None) -> list[Candidate]:
    if not (listed := os.environ.get("SLURM_JOB_NODELIST")):
        return []
    found = []
    for name in _output("scontrol", "show", "hostnames", listed).split():
        host = Host(name) if name == os.environ.get("SLURMD_NODENAME") else Host.in_allocation(name)
        address = re.search(r"NodeAddr=(\S+)", _output("scontrol", "show", "node", name))
        found.append(Candidate(host, interface, address[1] if address else name))
    return found


def _addresses_of(host: str) -> set[str]:
    with suppress(OSError, ValueError):
        return set(socket.gethostbyname_ex(host)[2]) if host else set()
    return set()


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"server.nodes needs {command[0]}: {error}") from None
    if done.returncode:
        raise UsageError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
