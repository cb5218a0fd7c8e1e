"""Sends a point's requests in the background, while the watcher looks at the server."""

import asyncio
import resource
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harness.probe.endpoint import Endpoint, Served
from harness.probe.failure import InFlight
from harness.probe.traffic.play import Player
from harness.probe.traffic.trouble import TroubleError
from harness.probe.transport import Client

_MOST_LISTED = 64
_OPEN_FILES = 65_536


class Load:
    """One workload in flight. It stops at the first request that is not served."""

    def __init__(self, endpoint: Endpoint, served: Served, probe: Mapping[str, Any]) -> None:
        _allow_many_connections()
        server = {"url": endpoint.url, "api_key": endpoint.api_key, "model": served.model, "tokens": served.tokens}
        self._client = Client(endpoint)
        self.player = Player(self._client, server, probe)
        self.done = threading.Event()
        self.served = False
        self.trouble: TroubleError | None = None
        self._bug: BaseException | None = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self.player.run())
        self._thread = threading.Thread(target=self._drive, daemon=True)
        self._thread.start()

    @property
    def is_resting(self) -> bool:
        """Nothing has been asked of the server, so its silence means nothing."""
        return not (self.player.in_flight or self.player.asking or self.player.scripts)

    @property
    def is_prefilling(self) -> bool:
        return any(not answer.heard for answer in self.player.in_flight.copy())

    def in_flight(self) -> tuple[int, tuple[InFlight, ...]]:
        """How many requests were when it went wrong, and the first few; the one that showed it comes first."""
        answers = self.player.at_failure or sorted(self.player.in_flight.copy(), key=lambda answer: answer.name)
        listed = (
            InFlight(request=a.name, prompt_tokens=a.prompt_tokens, generated_tokens=a.generated) for a in answers
        )
        return len(answers), tuple(listed)[:_MOST_LISTED]

    def challenge(self) -> bool:
        """A script may be silent for reasons of its own. One small request shows whether the server is."""
        if not self.player.scripts or self.player.in_flight:
            return False
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(lambda: self.player.spawn(self.player.canary()))
        return True

    def close(self) -> None:
        """Hangs up on whatever is still in flight."""
        with suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(10)
        if self._bug:
            raise self._bug

    def _drive(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
            self.served = True
        except TroubleError as trouble:
            self.trouble = trouble
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # raised again in the runner's thread: our bug is not vLLM's
            self._bug = error
        finally:
            self.done.set()
            self._loop.run_until_complete(self._client.close())
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
