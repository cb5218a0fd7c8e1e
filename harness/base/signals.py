"""Turns every request to stop into KeyboardInterrupt, and keeps it away from clean-up."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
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
    """The first stop signal raises KeyboardInterrupt. Later ones are dropped: it is already stopping."""
    stopping = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt

    def unraisable(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised inside a finalizer, so that signal is sent again a moment later."""
        nonlocal stopping
        if not (stopping and lost.exc_type is KeyboardInterrupt):
            earlier(lost)
            return
        stopping = False
        timers.append(threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)))
        timers[-1].start()

    earlier, timers = sys.unraisablehook, list[threading.Timer]()
    with _handled_by(interrupt):
        sys.unraisablehook = unraisable
        try:
            yield
        finally:
            sys.unraisablehook = earlier
            for timer in timers:
                timer.cancel()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds stop signals back until the block has ended."""
    received: list[int] = []
    try:
        with _handled_by(lambda number, frame: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
