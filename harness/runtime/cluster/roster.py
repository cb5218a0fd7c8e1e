"""The nodes that a server may use: those of the site file, or else those of the Slurm job."""

import os
import re
import socket
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil
from pydantic import Field

from harness.base.errors import UntestableError, UsageError
from harness.base.text import count_of
from harness.runtime.cluster.shell import Shell
from harness.scenario.section import Section
from harness.scenario.values import Text


class SiteNode(Section):
    """A node in the site file."""

    ssh: Text | None = None
    """What `ssh` takes to reach it without a password. Leave it out for this machine."""
    interface: Text
    """The network interface that the server uses. It needs an IPv4 address."""
    env: dict[str, Text] = Field(default_factory=dict)
    """Variables for this node alone, such as `CUDA_VISIBLE_DEVICES`."""


@dataclass(frozen=True)
class Facts:
    """What a node says of itself."""

    name: str
    boot: str
    addresses: tuple[tuple[str, str], ...]  # each with its interface first
    gpus: tuple[str, ...]
    xids: tuple[str, ...] | None  # the kernel's lines, or None if this user may not read them

    @classmethod
    def of(cls, shell: Shell) -> "Facts":
        said = defaultdict[str, list[str]](list)
        for line in shell.run("facts", seconds=45).splitlines():
            said[line.partition(" ")[0]].append(line.partition(" ")[2])
        addresses = tuple(each.partition(" ")[::2] for each in said["address"])
        xids = tuple(said["xid"]) if said["kernel-log"] else None
        return cls("".join(said["name"]), "".join(said["boot"]), addresses, tuple(said["gpu"]), xids)


@dataclass(frozen=True)
class Candidate:
    """A node that has not been asked yet. It has an interface, or else a host name that leads to one."""

    shell: Shell
    interface: str | None
    host: str = ""
    env: Mapping[str, str] = field(default_factory=dict)

    def reach(self) -> "Node":
        """Ask the node for its address. Raises UntestableError."""
        facts, wanted = Facts.of(self.shell), _addresses_of(self.host)
        for interface, address in facts.addresses:
            if interface == self.interface or (self.interface is None and address in wanted):
                return Node(self.shell, interface, address, self.env, facts)
        has = ", ".join(dict.fromkeys(interface for interface, _ in facts.addresses)) or "none; is `ip` installed?"
        lacks = f"the interface {self.interface}" if self.interface else "the network that Slurm uses"
        raise UntestableError(f"{self.shell.name} has no IPv4 address on {lacks}; set `interface` to one of: {has}")


@dataclass(frozen=True)
class Node:
    """A node that has answered."""

    shell: Shell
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
            f"server.nodes is {count}, and {has}; list them under `nodes` in the site file, use --slurm, "
            "or --set nodes=1 if this machine has all the GPUs"
        )
    here = [each for each in found if not each.shell.prefix]
    if len(here) != 1:
        advice = "start it with `srun --nodes=1 --ntasks=1`" if in_job else "leave out `ssh` for that one, and no other"
        raise UsageError(f"crashladder must run on exactly one of the nodes, which is then the head; {advice}")
    return [*here, *(each for each in found if each.shell.prefix)][:count]


def _candidate(node: SiteNode) -> Candidate:
    shell = Shell.over_ssh(node.ssh) if node.ssh and not _leads_here(node.ssh) else Shell("this machine")
    return Candidate(shell, node.interface, env=node.env)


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
        shell = Shell(name) if name == os.environ.get("SLURMD_NODENAME") else Shell.in_allocation(name)
        host = re.search(r"NodeAddr=(\S+)", _output("scontrol", "show", "node", name))
        found.append(Candidate(shell, interface, host[1] if host else name))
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
