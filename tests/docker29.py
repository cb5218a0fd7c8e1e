"""Docker 29's replies, made from those of any engine, or given by a test.

From API 1.52, Docker leaves out the keys of an image's config that are empty. New installs use the containerd image
store, which lists an image's own id as the digest of a local build.
"""

import json
import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from itertools import takewhile

VERSION = "29.1.0"
_REWRITTEN = re.compile(r"GET (?:/v[\d.]+)?/(?:(images)/\S+/json|(info))[? ]")


def as_in_29(sort, reply):
    if sort == "info":
        return reply | {"ServerVersion": VERSION}
    found = reply | {"Config": {key: value for key, value in reply["Config"].items() if value}}
    if not reply.get("RepoDigests"):
        found["RepoDigests"] = [f"{tag.rpartition(':')[0]}@{reply['Id']}" for tag in reply.get("RepoTags") or ()]
    return {key: value for key, value in found.items() if key not in {"ContainerConfig", "Container", "DockerVersion"}}


@contextmanager
def _serving(path, handle):
    class Handler(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            head = b"".join(takewhile(bytes.strip, self.rfile))
            with suppress(OSError):
                handle(head.decode(), self.connection)

    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"unix://{path}"
        finally:
            server.shutdown()


def _send(client, status, data):
    body = json.dumps(data).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    client.sendall(f"{head}Connection: close\r\n\r\n".encode() + body)


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)


def in_front_of(engine, path):
    """Serve at `path` what the engine at another socket answers, with its descriptions as Docker 29 gives them."""

    def handle(head, client):
        with socket.socket(socket.AF_UNIX) as real:
            real.connect(str(engine))
            if found := _REWRITTEN.match(head):
                real.sendall(f"GET {head.split()[1]} HTTP/1.0\r\n\r\n".encode())
                top, _, body = real.makefile("rb").read().partition(b"\r\n\r\n")
                status, reply = int(top.split()[1]), json.loads(body)
                return _send(client, status, as_in_29(found[1] or found[2], reply) if status == 200 else reply)
            if "upgrade" not in head.lower():
                head = re.sub(r"(?im)^connection:.*\n", "", head) + "Connection: close\r\n"
            real.sendall(f"{head}\r\n".encode())
            threading.Thread(target=_copy, args=(client, real), daemon=True).start()
            return _copy(real, client)

    return _serving(path, handle)


def answering(path, replies, asked):
    """Serve an engine that has a status and a reply for each pattern of requests, and notes what it is `asked`."""
    replies = {**replies, "GET /version": replies.get("GET /version", (200, {"ApiVersion": "1.52"}))}

    def handle(head, client):
        asked.append(request := re.sub(r"/v\d\.\d+/", "/", head.partition(" HTTP")[0]))
        found = (reply for pattern, reply in replies.items() if re.match(pattern, request))
        _send(client, *next(found, (404, {"message": "No such object"})))

    return _serving(path, handle)
