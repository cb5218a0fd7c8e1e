"""One small HTTP request, with limits on the time and the size of its whole reply.

HTTP libraries limit only each read, so a server that trickles could hold them for ever.
"""

import base64
import http.client
import io
import json
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

_LARGEST_REPLY = 64 * 2**20  # bytes. The tokens of the longest prompt take a tenth of it


class NoReplyError(Exception):
    """A request got no whole reply."""


class SilenceError(NoReplyError):
    """The server took the connection or ignored it, and its reply did not end in time."""


@dataclass(frozen=True)
class Fetched:
    """A whole reply."""

    status: int
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")


def fetch(url: str, headers: Mapping[str, str], body: Any, seconds: float) -> Fetched:
    """Get a URL, or post `body` to it as JSON, on a new connection. No proxy is used, and no redirect is followed.

    Raise SilenceError if the reply is not whole within so many seconds, and NoReplyError if the connection fails.
    """
    parts, deadline = urlsplit(url), time.monotonic() + seconds
    target = quote(parts.path, safe="/%:@+,;=") + (f"?{parts.query}" if parts.query else "")
    headers = {**headers, **_login(parts)}
    try:
        with closing(_connection(parts, seconds)) as connection:
            if body:
                connection.request("POST", target, json.dumps(body), {**headers, "Content-Type": "application/json"})
            else:
                connection.request("GET", target, headers=headers)
            return _read_reply(_Until(connection.sock, deadline))
    except TimeoutError:
        raise SilenceError from None
    except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
        raise NoReplyError(str(error)) from None


def _login(url: SplitResult) -> dict[str, str]:
    """Return the header for the user and the password in a URL, if it has any."""
    if not (url.username or url.password):
        return {}
    pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _connection(url: SplitResult, seconds: float) -> http.client.HTTPConnection:
    address = url.netloc.rpartition("@")[2]
    if url.scheme == "https":
        return http.client.HTTPSConnection(address, timeout=seconds, context=_certificates())
    return http.client.HTTPConnection(address, timeout=seconds)


@cache
def _certificates() -> ssl.SSLContext:
    """Load the trusted certificates, which is slow."""
    import httpx

    return httpx.create_ssl_context(trust_env=False)


def _read_reply(source: Any) -> Fetched:
    with http.client.HTTPResponse(source) as reply:
        reply.begin()
        content = bytearray()
        while chunk := reply.read(65_536):
            content += chunk
            if len(content) > _LARGEST_REPLY:
                raise SilenceError
        if reply.length:
            raise NoReplyError("the reply is shorter than it said")
        return Fetched(reply.status, bytes(content))


class _Until(io.RawIOBase):
    """The reading end of a socket, which raises TimeoutError once a deadline has passed."""

    def __init__(self, connected: socket.socket, deadline: float) -> None:
        self._socket, self._deadline = connected, deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        """Stand for the socket, of which `HTTPResponse` asks only this."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
        return self._socket.recv_into(buffer)
