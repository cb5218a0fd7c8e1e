"""One HTTP request, against servers that answer in odd ways."""

import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from harness.probe.fetch import NoReplyError, SilenceError, fetch


@contextmanager
def answering(reply, then=b""):
    """Answer one request with `reply`, and then repeat `then`. Yield the address, and a list for the request."""
    received, done = [], threading.Event()

    def serve():
        with listener.accept()[0] as connection, suppress(OSError):
            received.append(connection.recv(65_536))
            connection.sendall(reply)
            while then and not done.wait(0.01):
                connection.sendall(then)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", received
        done.set()


def test_a_chunked_reply_is_joined_and_a_login_in_the_url_is_sent():
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"
    with answering(reply) as (address, received):
        found = fetch(f"http://me:p%40ss@{address}/under/health?x=1", {}, None, 60)
    assert (found.status, found.text) == (200, "ab")
    assert received[0].startswith(b"GET /under/health?x=1 HTTP/1.1\r\n")
    assert b"Authorization: Basic bWU6cEBzcw==\r\n" in received[0]


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nSlow: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["head", "body"])
def test_a_reply_that_never_ends_is_silence(start):
    with answering(start, then=b"x") as (address, _), pytest.raises(SilenceError):
        fetch(f"http://{address}/health", {}, None, 0.1)


@pytest.mark.parametrize("reply", [b"", b"not HTTP\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort"])
def test_a_broken_reply_is_none(reply):
    with answering(reply) as (address, _), pytest.raises(NoReplyError) as caught:
        fetch(f"http://{address}/health", {}, None, 60)
    assert not isinstance(caught.value, SilenceError)
