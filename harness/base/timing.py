"""The clock on which a server is watched, and how long crashladder waits for a sign from it.

Code that times a server, or waits for one, calls `now`, `sleep` and `waits`. They follow the `Timing` that was last
`given`, in every thread. So a test can supply a clock on which an hour's wait takes no real time.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol


class Clock(Protocol):
    """The two functions of the `time` module that a clock must have."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclass(frozen=True)
class Waits:
    """Seconds of waiting, sized for real vLLM."""

    poll: float = 0.1  # between checks of whether a boot or a probe has ended
    between_looks: float = 2.0  # the most between health checks during a probe
    still_alive: float = 3.5  # for a death after an error. After a worker's segfault, /health has stayed 200 for 2.7 s
    for_log: float = 6.0  # for the cause of a death. vLLM's watchdog takes up to 5 s to notice one, and logs it then
    for_gpus: float = 5.0  # for a stopped server's GPU memory to be freed, after which a spare is left out
    quiet: float = 0.2  # without a new line, after which a log is taken to be complete


@dataclass(frozen=True)
class Timing:
    """A clock, and the waits that are measured on it."""

    clock: Clock
    waits: Waits


_given = [Timing(time, Waits())]


@contextmanager
def given(timing: Timing) -> Iterator[None]:
    """Use this clock and these waits in the block."""
    _given.append(timing)
    try:
        yield
    finally:
        _given.pop()


def now() -> float:
    """Return the time in seconds. Only the difference between two such times has a meaning."""
    return _given[-1].clock.monotonic()


def sleep(seconds: float) -> None:
    """Let so many seconds pass."""
    _given[-1].clock.sleep(seconds)


def waits() -> Waits:
    """Return how long to wait for each sign from a server."""
    return _given[-1].waits
