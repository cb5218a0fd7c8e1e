"""Turns stop signals into KeyboardInterrupt, and delays them during clean-up."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle the stop signals with `handler` during the block. Do nothing outside the main thread."""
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
    """Raise KeyboardInterrupt at the first stop signal in the block, and ignore the later ones."""
    stopping = False

    def interrupt(number: int, frame: FrameType | None) -> None:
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
    """Delay stop signals until the block has ended."""
    received: list[int] = []
    try:
        with _handled_by(lambda number, frame: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
