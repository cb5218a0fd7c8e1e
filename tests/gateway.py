"""A proxy in front of some stand-ins, as a gateway or a load balancer would be."""

import itertools
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

_TRIES = 1000


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = httpx.Response(200) if self.path == "/health" and self.server.own_health else self.forward(body)
        for _ in range(_TRIES):
            is_served = reply.status_code < 500 and b"EngineCore" not in reply.content
            if is_served or not self.server.retries_while():
                break
            time.sleep(0.05)
            reply = self.forward(body)
        with suppress(OSError):
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("content-type", "text/plain"))
            self.end_headers()
            self.wfile.write(reply.content)

    def do_POST(self):
        self.do_GET()

    def forward(self, body):
        try:
            reply = self.server.client.request(self.command, next(self.server.urls) + self.path, content=body)
        except httpx.HTTPError:
            return httpx.Response(502)
        return httpx.Response(502) if self.server.own_health and b"EngineCore" in reply.content else reply


@contextmanager
def gateway(*urls, own_health=False, retries_while=lambda: False):
    """Yield the URL of a proxy. It may answer /health itself and hide errors behind a 502.

    It tries a failed request again for as long as `retries_while` returns True.
    """
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server,
        httpx.Client(trust_env=False, verify=False) as client,
    ):
        server.urls, server.client = itertools.cycle(urls), client
        server.own_health, server.retries_while = own_health, retries_while
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
