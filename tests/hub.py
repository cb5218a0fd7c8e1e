"""A Hugging Face Hub of the tests' own. `python hub.py PORT` serves it, with the standard library alone."""

import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40
FILES = {
    "README.md": b"documentation",
    "config.json": b"{}",
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"again",
    "onnx/model.onnx": b"x",
}
SPECULATOR = {"config.json": json.dumps({"speculators_config": {"verifier": {"name_or_path": "org/target"}}}).encode()}


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        self.server.tokens.add(self.headers["Authorization"])
        repo = FILES | next((files for name, files in self.server.repos.items() if name in path), {})
        files = [
            {"rfilename": name, "path": name, "type": "file", "size": len(data), "oid": "b" * 40}
            for name, data in repo.items()
        ]
        if self.server.down:
            self.answer(501, b"{}")  # a status that the client does not try again
        elif "org/absent" in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("auth-check"):
            allowed = self.headers["Authorization"] == "Bearer accepted-the-terms"
            self.answer(200 if allowed else 403, b"{}", {} if allowed else {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path:
            data = repo[re.sub(r".*/resolve/\w+/", "", path)]
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})
        elif "/tree/" in path:
            self.answer(200, json.dumps(files).encode())
        else:
            info = {"id": "org/any", "sha": COMMIT, "siblings": files, "gated": "gated" in path and "auto"}
            self.answer(200, json.dumps(info).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, data, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))


def listen(port=0):
    server = ThreadingHTTPServer(("127.0.0.1", port), Hub)
    server.asked, server.down, server.repos = [], False, {"org/speculator": SPECULATOR}
    server.tokens = set()
    return server


@contextmanager
def serving():
    with listen() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fill_cache(cache, repo, files=None):
    """Put a model into a cache as vLLM would: only the files that it reads, as links to blobs."""
    folder = cache / f"models--{repo.replace('/', '--')}"
    snapshot = folder / "snapshots" / COMMIT
    for made in (snapshot, folder / "blobs", folder / "refs", cache / ".locks" / folder.name):
        made.mkdir(parents=True)
    (folder / "refs" / "main").write_text(COMMIT)
    for name, data in (files or {name: FILES[name] for name in ("config.json", "model.safetensors")}).items():
        blob = hashlib.sha256(data).hexdigest()
        (folder / "blobs" / blob).write_bytes(data)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot


if __name__ == "__main__":
    with listen(int(sys.argv[1])) as hub:
        print("listening", flush=True)
        hub.serve_forever()
