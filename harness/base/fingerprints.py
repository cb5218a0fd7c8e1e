"""Fingerprints of what is private about a host: its name, the user's home folder, and the values in the shell.

A run records only these hashes. So another machine can hide the same things when it renders the run's folder.
"""

import hashlib
import ipaddress
import os
import re
import socket
from functools import lru_cache
from pathlib import Path

from harness.base.credentials import is_secret
from harness.base.listed import is_listed_variable
from harness.base.vocabulary import is_common

NAME = re.compile(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*")  # a word, or several that are joined
SHORTEST_ODD = 8  # characters; a shorter piece of a value would turn up by chance
_PLAIN = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[\d._-]+|[0-9a-f]{40}")  # a word, a number or a commit
_MOST_OF_THE_SHELL = 500


def of_this_host(*other_hosts: str) -> tuple[str, ...]:
    """Return hashes of what is private about this machine, by which a report can hide it wherever it is rendered.

    They cover the names of this host and of `other_hosts`, also without their domain, the user's home folder, also as
    `~name`, and the unusual pieces of the shell's variables.
    """
    hosts = {host.lower() for host in (socket.gethostname(), *other_hosts) if not is_loopback(host)}
    hosts |= {host.partition(".")[0] for host in hosts if not host[:1].isdigit()}  # an IP address has no domain
    homes = {str(Path.home()), str(Path.home().resolve())} - {"/"}
    homes |= {f"~{Path(home).name}" for home in homes}
    places = (hosts | homes) - {""}
    return tuple(sorted([*map(of_place, places), *_of_the_shell(tuple(os.environ.items()))]))


@lru_cache(maxsize=8192)
def of_place(name: str) -> str:
    """Return the fingerprint of a host's name or of a home folder."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]


def of_value(piece: str) -> str:
    """Return the fingerprint of a piece of a variable's value. It differs from that of a host with the same name."""
    return of_place(f"={piece}")


def is_odd(piece: str) -> bool:
    """Return True if a piece of text is so unlike a word or a number that it can be recognised anywhere."""
    return len(piece) >= SHORTEST_ODD and not _PLAIN.fullmatch(piece) and not is_common(piece)


def is_loopback(host: str) -> bool:
    """Return True for a name or an address that leads only to the machine that uses it."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


@lru_cache(maxsize=1)  # a history asks once for each of its runs
def _of_the_shell(variables: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    """Return hashes of the pieces of these variables that no report may show, and that are unusual enough to recognise.

    A server inherits the shell's variables, and may print them. Paths, and variables that are listed as safe to post,
    are left out. So are secrets: they are masked before anything is saved, and a hash would help to guess a weak one.
    """
    pieces: set[str] = set()
    for name, value in variables:
        if not (is_listed_variable(name) or is_secret(name, value) or value.startswith("/")):
            pieces.update(filter(is_odd, NAME.findall(value)))
    return tuple(map(of_value, sorted(pieces)[:_MOST_OF_THE_SHELL]))
