"""Keeps home folders and host names out of what is meant to be posted.

A run records only fingerprints of them, so a folder that is rendered on another machine masks the same names.
"""

import hashlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

HOST = "HOST"

_PATH = re.compile(r"(?:/[\w.@+-]+)+")
_ANYONES_HOME = re.compile(r"/(?:home|Users)/(?!vllm$)[^/]+")  # vllm is the user inside the official image
_NAME = re.compile(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*")
_NCCL_HOST = re.compile(r"[A-Za-z][\w.-]{0,252}(?=:\d+:\d+ \[\d+\] )")
_BEFORE_ADDRESS = "|".join(f"(?<={text})" for text in ("://", "<", "[_-]ip[ =]", "_ip='", "addr[ =]", "address[ =]"))
_ADDRESS = re.compile(rf"(?:{_BEFORE_ADDRESS})\d{{1,3}}(?:\.\d{{1,3}}){{3}}\b", re.I)


def fingerprints(*other_hosts: str) -> tuple[str, ...]:
    """Of this machine's name and this user's home, and of the names in `other_hosts`."""
    hosts = {host.lower() for host in (socket.gethostname(), *other_hosts) if not _is_loopback(host)}
    hosts |= {host.partition(".")[0] for host in hosts if not host[:1].isdigit()}
    homes = {str(Path.home()), str(Path.home().resolve())} - {"/"}
    return tuple(sorted(map(_fingerprint, (hosts | homes) - {""})))


def masked_here(text: str) -> str:
    """For text of this machine that belongs to no one run."""
    return Mask(fingerprints()).text(text)


class Mask:
    def __init__(self, private: Iterable[str], *, in_container: bool = False) -> None:
        # In a container /root is the image's own folder, and the launch needs it as it is.
        self._private = set(private) - ({_fingerprint("/root")} if in_container else set())

    def text(self, text: str) -> str:
        text = _NCCL_HOST.sub(HOST, self.homes(text))
        text = _ADDRESS.sub(lambda match: match[0] if _is_loopback(match[0]) else HOST, text)
        return _NAME.sub(self._host, text)

    def homes(self, text: str, stand_in: str = "~", *, only_own: bool = False) -> str:
        def mask(match: re.Match[str]) -> str:
            parts = match[0].split("/")
            # After a word, as in org/root, one part is too little to go by.
            glued = re.match(r"[\w.~}-]", text[match.start() - 1 : match.start()]) and "/." not in match[0]
            for depth in range(3 if glued else 2, min(len(parts), 8) + 1):
                folder = "/".join(parts[:depth])
                if _fingerprint(folder) in self._private or (not only_own and _ANYONES_HOME.fullmatch(folder)):
                    return stand_in + match[0][len(folder) :]
            return match[0]

        return _PATH.sub(mask, text)

    def _host(self, match: re.Match[str]) -> str:
        name, text = match[0], match.string
        first = name.partition(".")[0]
        if not self._private & {_fingerprint(name.lower()), _fingerprint(first.lower())}:
            return name
        # A host may be called `vllm` or `spark`. Such a word is masked only where it stands as a host.
        before, after = text[max(match.start() - 12, 0) : match.start()], text[match.end() : match.end() + 8]
        as_host = re.search(r"(?i)(?://|@|\b(?:host|node|on)(?:name)?\W{1,3})$", before) or re.match(r"]?:\d\d", after)
        return HOST if as_host or not first.isalpha() else name


@lru_cache(maxsize=8192)
def _fingerprint(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
