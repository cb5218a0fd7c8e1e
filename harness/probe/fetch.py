"""One small HTTP request, with limits on the time and the size of its whole reply."""

from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from threading import Thread
from typing import Any

import httpx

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
    """Get a URL, or post `body` to it as JSON. No proxy is used, and no redirect is followed.

    Raise SilenceError if the reply is not whole within so many seconds, and NoReplyError if the connection fails.
    httpx limits only each read, so the reply is read in a thread, which is left behind if it trickles in.
    """
    done = Future[Fetched]()

    def read() -> None:
        """Fetch the reply in this thread, and hand it or its error to the caller through the future `done`."""
        try:
            done.set_result(_whole_reply(url, headers, body, seconds, done))
        except Exception as error:
            with suppress(InvalidStateError):  # the caller has stopped waiting
                done.set_exception(error)

    Thread(target=read, daemon=True).start()
    try:
        return done.result(seconds)
    except (TimeoutError, httpx.TimeoutException):
        raise SilenceError from None
    except httpx.HTTPError as error:
        raise NoReplyError(str(error)) from None
    finally:
        done.cancel()


def _whole_reply(url: str, headers: Mapping[str, str], body: Any, seconds: float, awaited: Future[Fetched]) -> Fetched:
    """Send a request and read its reply. Raise SilenceError if that is endless, or is no longer `awaited`."""
    # A request of its own gets no cookie from an earlier reply.
    timeout = {"timeout": httpx.Timeout(seconds).as_dict()}
    request = httpx.Request("POST" if body else "GET", url, headers=headers, json=body, extensions=timeout)
    with closing(_client(is_https=url.startswith("https")).send(request, stream=True)) as reply:
        content = bytearray()
        for chunk in reply.iter_bytes():
            content += chunk
            if awaited.cancelled() or len(content) > _LARGEST_REPLY:
                raise SilenceError
    return Fetched(reply.status_code, bytes(content))


@cache
def _client(*, is_https: bool) -> httpx.Client:
    """Return a client that keeps no connection. Loading certificates is slow, and plain HTTP needs none."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(trust_env=False, verify=is_https, limits=limits)
