"""The background thread that sends a probe's requests while the watcher checks the server."""

import asyncio
import resource
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harness.base import timing
from harness.probe.endpoint import Endpoint, Served
from harness.probe.traffic.forms import as_text
from harness.probe.traffic.play import Player
from harness.probe.traffic.trouble import TroubleError
from harness.probe.transport import Client
from harness.records.failure import InFlight

_MAX_LISTED = 64
_OPEN_FILES = 65_536


class Load:
    """One workload that is being sent in a thread of its own. It stops at the first request that is not served."""

    def __init__(self, endpoint: Endpoint, served: Served, probe: Mapping[str, Any]) -> None:
        _allow_many_connections()
        server = {"url": endpoint.url, "api_key": endpoint.api_key, "model": served.model, "tokens": served.tokens}
        self._client = Client(endpoint)
        self.player = Player(self._client, server, probe, timing.now)
        self.done = threading.Event()
        self.served = False
        self.trouble: TroubleError | None = None
        self._bug: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self.player.run())
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    @property
    def is_resting(self) -> bool:
        """Return True if no reply is awaited, so that the server's silence is no sign of a hang."""
        return not (self.player.in_flight or self.player.asking or self.player.scripts)

    def waiting_since(self, now: float) -> float:
        """Return the time since which the server has left the load waiting, which is `now` if it is resting."""
        return now if self.is_resting else self.player.heard_at

    @property
    def is_prefilling(self) -> bool:
        """Return True if some request in flight has had no output yet."""
        return any(not reply.heard for reply in self.player.in_flight.copy())

    def tokens_to_come(self, limit: int | None) -> int:
        """Return the most tokens that any request in flight may still generate, on a server with this length limit."""
        left = (min(reply.wanted, limit or reply.wanted) - reply.generated for reply in self.player.in_flight.copy())
        return max([0, *left])

    def in_flight(self) -> tuple[int, tuple[InFlight, ...]]:
        """Return how many requests were in flight at the failure, and the first few. The one that failed is first."""
        replies = self.player.at_failure or sorted(self.player.in_flight.copy(), key=lambda reply: reply.name)
        rows = [InFlight(request=a.name, prompt_tokens=a.prompt_tokens, generated_tokens=a.generated) for a in replies]
        return len(replies), tuple(rows[:_MAX_LISTED])

    def challenge(self) -> bool:
        """Send a tiny request if only a script is running, and return True if one was sent.

        A script may be silent for reasons of its own. The request shows whether the server has hung.
        """
        if not self.player.scripts or self.player.in_flight:
            return False
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(lambda: self.player.spawn(self.player.canary()))
        return True

    def close(self) -> None:
        """Cancel the requests in flight and end the thread. Raise any unexpected error that the thread met."""
        with suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(10)
        if self._bug:
            raise self._bug

    def _run_loop(self) -> None:
        """Send the workload and note how it ended. This runs in the background thread."""
        try:
            self._loop.run_until_complete(self._task)
            self.served = True
        except TroubleError as trouble:
            trouble.detail = as_text(trouble.detail)  # it may quote the server
            self.trouble = trouble
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # a bug in crashladder; `close` raises it, so that it is not blamed on vLLM
            self._bug = error
        finally:
            self.done.set()
            self._loop.run_until_complete(self._client.close())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()


def _allow_many_connections() -> None:
    """Raise this process's limit on open files, as far as the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
