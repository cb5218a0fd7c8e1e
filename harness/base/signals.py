"""Turns stop signals into KeyboardInterrupt and a time limit into TimeIsUp, and delays both during clean-up."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from harness.base import timing

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TIME_IS_UP = signal.SIGVTALRM  # pytest-timeout has SIGALRM, and submitit has SIGUSR2


class TimeIsUp(BaseException):
    """A time limit has passed. It is no Exception, so that no library takes it for an error of its own."""


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None], *numbers: int) -> Iterator[None]:
    """Handle these signals with `handler` during the block. Do nothing outside the main thread."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            # Under nohup the user has asked for the run to outlive the connection.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first stop signal in the block, and ignore the later ones."""
    stopping = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        """Handle a stop signal: raise KeyboardInterrupt, unless an earlier signal has done so."""
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt

    def unraisable(lost: "sys.UnraisableHookArgs") -> None:
        """Send the signal again shortly if Python dropped its KeyboardInterrupt inside a finalizer."""
        nonlocal stopping
        if not (stopping and lost.exc_type is KeyboardInterrupt):
            earlier(lost)
            return
        stopping = False
        timers.append(threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)))
        timers[-1].start()

    earlier = sys.unraisablehook
    timers = list[threading.Timer]()
    with _handled_by(interrupt, *_STOP_SIGNALS):
        sys.unraisablehook = unraisable
        try:
            yield
        finally:
            sys.unraisablehook = earlier
            for timer in timers:
                timer.cancel()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay stop signals and the time limit until the block has ended."""
    received: list[int] = []
    try:
        with _handled_by(lambda number, frame: received.append(number), *_STOP_SIGNALS, _TIME_IS_UP):
            yield
    finally:
        if received:
            stops = [number for number in received if number != _TIME_IS_UP]
            signal.raise_signal(stops[0] if stops else _TIME_IS_UP)


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimeIsUp in the block after so long, whatever it is waiting for. Do nothing outside the main thread."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline, ended, main_thread = timing.now() + seconds, threading.Event(), threading.get_ident()

    def signal_at_deadline() -> None:
        """Wait in another thread until the clock, which need not be the real one, has reached the deadline."""
        while (left := deadline - timing.now()) > 0:
            if ended.wait(min(left, threading.TIMEOUT_MAX)):
                return
        signal.pthread_kill(main_thread, _TIME_IS_UP)

    def time_is_up(number: int, frame: FrameType | None) -> None:
        """Handle the timer's signal: raise TimeIsUp, unless the block has ended meanwhile."""
        if inside:
            raise TimeIsUp

    inside, timer = True, threading.Thread(target=signal_at_deadline, daemon=True)
    with _handled_by(time_is_up, _TIME_IS_UP):
        timer.start()
        try:
            yield
        finally:
            inside = False
            ended.set()
            timer.join()
