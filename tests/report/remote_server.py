"""Stands for vLLM's `tests/utils.py`: a `RemoteOpenAIServer` that starts the stand-in, with the real one's checks."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import requests


class RemoteOpenAIServer:
    def __init__(self, model, args, *, env_dict=None, seed=0, max_wait_seconds=480):
        assert not {"--port", "--host", "--seed"} & set(args)
        assert all(isinstance(word, str) for word in (model, *args, *env_dict.values()))
        # The real one builds a Hub model's config here, with this process's variables.
        assert all(os.environ.get(name) == value for name, value in env_dict.items())
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        words = [model, *args, "--seed", str(seed), "--host", "127.0.0.1", "--port", str(self.port)]
        # The tests cure a planted fault by replacing it.
        env = os.environ | env_dict | json.loads(os.environ["REMOTE_ENV"])
        self.proc = subprocess.Popen(
            [*json.loads(os.environ["REMOTE_COMMAND"]), *words], env=env, start_new_session=True
        )
        deadline = time.monotonic() + max_wait_seconds
        while not self.is_up():
            if self.proc.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError("the server did not start")
            time.sleep(0.02)

    def is_up(self):
        try:
            return requests.get(self.url_for("health"), timeout=5).ok
        except requests.ConnectionError:
            return False

    def url_for(self, *parts):
        return f"http://127.0.0.1:{self.port}/" + "/".join(parts)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(ProcessLookupError):
            os.killpg(self.proc.pid, signal.SIGKILL)
        self.proc.wait()
