"""Pinning an image's tag to its digest."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import harness
from harness.runtime import digests


def test_a_tag_is_pinned_through_its_registry_where_there_is_no_engine():
    class Registry(BaseHTTPRequestHandler):
        def do_HEAD(self):
            allowed = self.headers["Authorization"] == "Bearer granted"
            self.send_response(401 if not allowed else 200 if self.path == "/v2/a/b/manifests/nightly" else 404)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{host}/token",service="s"')
            self.send_header("Docker-Content-Digest", "sha256:abc")
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"token": "granted"}')

    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            assert digests.by_registry(f"{host}/a/b:nightly") == f"{host}/a/b@sha256:abc"
            with pytest.raises(harness.CrashladderError, match="it answered 404"):
                digests.by_registry(f"{host}/a/b:absent")
        finally:
            server.shutdown()
