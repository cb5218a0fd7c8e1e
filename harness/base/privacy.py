"""Masks home folders and host names in text that may be posted in public.

A run records only fingerprints (hashes) of them, so that another machine can mask the same names when it renders the
run's folder.
"""

import hashlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

HOST = "HOST"
_DEEPEST_HOME = 64  # folders; a bound keeps a huge path in a log from taking long

_PATH = re.compile(r"(?:/[\w.@+-]+)+")
_ANYONES_HOME = re.compile(r"/(?:home|Users)/(?!vllm$)[^/]+")  # vllm is the user inside the official image
_NAME = re.compile(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*")
_NCCL_HOST = re.compile(r"[A-Za-z][\w.-]{0,252}(?=:\d+:\d+ \[\d+\] )")
_BEFORE_ADDRESS = "|".join(f"(?<={text})" for text in ("://", "<", "[_-]ip[ =]", "_ip='", "addr[ =]", "address[ =]"))
_ADDRESS = re.compile(rf"(?:{_BEFORE_ADDRESS})\d{{1,3}}(?:\.\d{{1,3}}){{3}}\b", re.I)


def fingerprints(*other_hosts: str) -> tuple[str, ...]:
    """Return the fingerprints of this machine's name, this user's home folder and `other_hosts`."""
    hosts = {host.lower() for host in (socket.gethostname(), *other_hosts) if not _is_loopback(host)}
    hosts |= {host.partition(".")[0] for host in hosts if not host[:1].isdigit()}
    homes = {str(Path.home()), str(Path.home().resolve())} - {"/"}
    return tuple(sorted(map(_fingerprint, (hosts | homes) - {""})))


def masked_here(text: str) -> str:
    """Mask this machine's name and this user's home folder in text that does not belong to a run."""
    return Mask(fingerprints()).text(text)


class Mask:
    """Masks the host names and home folders whose fingerprints are in `private`."""

    def __init__(self, private: Iterable[str], *, in_container: bool = False) -> None:
        # In a container /root is the image's own folder, and the launch needs it as it is.
        self._private = set(private) - ({_fingerprint("/root")} if in_container else set())

    def text(self, text: str) -> str:
        """Mask home folders, host names and IP addresses in `text`."""
        text = _NCCL_HOST.sub(HOST, self.homes(text))
        text = _ADDRESS.sub(lambda match: match[0] if _is_loopback(match[0]) else HOST, text)
        return _NAME.sub(self._mask_host, text)

    def homes(self, text: str, stand_in: str = "~", *, only_own: bool = False) -> str:
        """Replace home folders with `stand_in`. With `only_own`, replace only those with a known fingerprint."""

        def mask(match: re.Match[str]) -> str:
            parts = match[0].split("/")
            # Directly after a word, as in org/root, a single component is not enough to identify a home folder.
            after_word = re.match(r"[\w.~}-]", text[match.start() - 1 : match.start()]) and "/." not in match[0]
            for depth in range(3 if after_word else 2, min(len(parts), _DEEPEST_HOME) + 1):
                folder = "/".join(parts[:depth])
                if _fingerprint(folder) in self._private or (not only_own and _ANYONES_HOME.fullmatch(folder)):
                    return stand_in + match[0][len(folder) :]
            return match[0]

        return _PATH.sub(mask, text)

    def _mask_host(self, match: re.Match[str]) -> str:
        """Return HOST if the matched word is a private host name, or else the word itself."""
        name, text = match[0], match.string
        first = name.partition(".")[0]
        if not self._private & {_fingerprint(name.lower()), _fingerprint(first.lower())}:
            return name
        # A host may be called `vllm` or `spark`. Such a word is masked only where it is used as a host name.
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
