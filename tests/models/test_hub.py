"""Models are checked and fetched before the first boot, here from a Hub of the tests' own."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.forked import command, main_with_a_new_hub_client

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"again", "onnx/model.onnx": b"x"}
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        files = [
            {"rfilename": name, "path": name, "type": "file", "size": len(data), "oid": "b" * 40}
            for name, data in FILES.items()
        ]
        if "org/absent" in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("auth-check"):
            allowed = self.headers["Authorization"] == "Bearer accepted-the-terms"
            self.answer(200 if allowed else 403, b"{}", {} if allowed else {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path:
            data = FILES[path.split("/", 5)[5]]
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


@pytest.fixture
def hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    yield server
    server.shutdown()
    server.server_close()


def run(rig, draft):
    speculative = {"method": "dflash", "model": draft, "num_speculative_tokens": 3}
    file = rig.write(server={"model": "org/target", "speculative": speculative})
    return command("run", file, program=main_with_a_new_hub_client)


def test_both_models_are_fetched_without_their_spare_copies(rig, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "accepted-the-terms")
    done = run(rig, "org/gated")
    assert done.returncode == 0, done.stdout
    assert done.stderr.index("org/gated") < done.stderr.index("boot 1")
    for model in ("target", "gated"):
        snapshot = tmp_path / "hf" / "hub" / f"models--org--{model}" / "snapshots" / COMMIT
        assert sorted(file.name for file in snapshot.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(("draft", "said"), [("org/gated", "accept its terms"), ("org/absent", "check its name")])
def test_a_draft_without_access_stops_the_run_before_any_weights_or_boot(rig, hub, draft, said):
    done = run(rig, draft)
    assert (done.returncode, rig.seen("boot")) == (125, [])
    assert said in done.stdout
    assert not any("safetensors" in path for path in hub.asked)
