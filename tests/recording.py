"""A made-up production server under the real recorder, on a clock that the test moves."""

import asyncio
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

from harness.standalone import recorder

FOLDER = Path("recording")
USAGE = b'{"choices": [], "usage": {"prompt_tokens": 7, "total_tokens": 10, "completion_tokens": 3}}'


class Production:
    """Starts servers one after another. It is also the recorder's `time`."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.now = monkeypatch, time.time()
        self.loop = asyncio.new_event_loop()
        self.loop.time = self.time
        self.processes, self.open = [], []
        monkeypatch.setattr(recorder, "time", SimpleNamespace(time=self.time, monotonic=self.time))
        monkeypatch.setenv("CRASHLADDER_RECORD_DIR", str(FOLDER))

    def time(self):
        return self.now

    def start(self, *arguments, version="0.29.0", processes=1):
        self.kill()
        self.wait(1)
        process = SimpleNamespace(authkey=os.urandom(8))
        self.monkeypatch.setattr(recorder, "multiprocessing", SimpleNamespace(current_process=lambda: process))
        words = ["vllm", "serve", *(arguments or ["tiny/model"]), "--middleware", "recorder.Recorder"]
        modules = {"vllm": SimpleNamespace(__version__=version)}
        self.monkeypatch.setattr(
            recorder, "sys", SimpleNamespace(argv=words, modules=modules, prefix="", base_prefix="")
        )
        recorder._launch.cache_clear()
        self.engine_client = SimpleNamespace(errored=False)
        self.processes = [recorder.Recorder(_vllm) for _ in range(processes)]
        return self

    def begin(self, body, route="/v1/completions", process=0, **scope):
        """Send a request, which stays open until the test ends it."""
        parts = body if isinstance(body, list) else [body if isinstance(body, bytes) else json.dumps(body).encode()]
        self.wait(0.001)
        scope = {"method": "POST", "path": route, "app": SimpleNamespace(state=self), **scope}
        self.open.append(Exchange(self.processes[process], scope, parts, self))
        return self.open[-1]

    def serve(self, body, *where, **scope):
        return self.begin(body, *where, **scope).answer()

    def wait(self, seconds):
        """Let time pass, a minute at most in one step."""
        while seconds > 0:
            self.now += min(seconds, 60)
            seconds -= 60
            self.settle()

    def settle(self):
        self.loop.run_until_complete(asyncio.sleep(0))

    def kill(self):
        """End the server as `kill -9` does, so that it writes nothing more."""
        for process in self.processes:
            process._on_disk = lambda *arguments: None
            if process._files._descriptor is not None:
                os.close(process._files._descriptor)
        for exchange in self.open:
            exchange.task.cancel()
        self.processes, self.open = [], []
        self.settle()

    def close(self):
        self.kill()
        self.loop.close()
        recorder._network_disk.cache_clear()
        recorder._launch.cache_clear()


class Exchange:
    """One request. `got` is what vLLM received of it, and `sent` what its client received."""

    def __init__(self, process, scope, parts, production):
        self.production, self.got, self.sent = production, [], []
        self.incoming, self.orders = asyncio.Queue(), asyncio.Queue()
        for number, part in enumerate(parts, 1):
            self.incoming.put_nowait({"type": "http.request", "body": part, "more_body": number < len(parts)})
        self.task = production.loop.create_task(process(scope | {"exchange": self}, self.incoming.get, self._send))
        production.settle()

    async def _send(self, message):
        self.sent.append(message)

    def answer(self, status=200, chunks=(USAGE,)):
        messages = [{"type": "http.response.body", "body": chunk, "more_body": True} for chunk in chunks]
        messages[-1]["more_body"] = False
        return self._order([{"type": "http.response.start", "status": status}, *messages])

    def hang_up(self):
        self.incoming.put_nowait({"type": "http.disconnect"})
        return self._order(None)

    def _order(self, order):
        self.production.wait(0.001)
        self.orders.put_nowait(order)
        self.production.loop.run_until_complete(self.task)
        self.production.open.remove(self)
        return self


async def _vllm(scope, receive, send):
    exchange = scope["exchange"]
    while not exchange.got or exchange.got[-1]["more_body"]:
        exchange.got.append(await receive())
    if (messages := await exchange.orders.get()) is None:
        await receive()
    for message in messages or ():
        await send(message)


def recorded_text():
    return "".join(file.read_text() for file in sorted(FOLDER.glob("*/*")))
