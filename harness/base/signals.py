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
def _handled_by(handler: Callable[[int, FrameType | None], None], *signal_numbers: int) -> Iterator[None]:
    """Handle these signals with `handler` during the block. Do nothing outside the main thread."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal_numbers:
            # nohup ignores SIGHUP so that the run outlives the connection, and that must stay so.
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first stop signal in the block, such as SIGTERM, and ignore the later ones.

    So a second Ctrl-C cannot break the clean-up. Python drops an exception that is raised inside a finalizer, and in
    that case the signal is sent again.
    """
    stopping = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        """Handle a stop signal: raise KeyboardInterrupt, unless an earlier signal has done so."""
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt

    def unraisable(dropped: "sys.UnraisableHookArgs") -> None:
        """Handle an exception that Python had to drop, as it does inside a finalizer.

        If it is the stop signal's KeyboardInterrupt, send SIGINT again shortly. Pass any other to the previous hook.
        """
        nonlocal stopping
        if not (stopping and dropped.exc_type is KeyboardInterrupt):
            previous_hook(dropped)
            return
        stopping = False
        resend_timers.append(threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)))
        resend_timers[-1].start()

    previous_hook = sys.unraisablehook
    resend_timers = list[threading.Timer]()
    with _handled_by(interrupt, *_STOP_SIGNALS):
        sys.unraisablehook = unraisable
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook
            for timer in resend_timers:
                timer.cancel()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay stop signals and the time limit until the block has ended.

    Then one signal is raised again: the first stop signal if there was one, and otherwise that of the time limit.
    """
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
    """Raise TimeIsUp in the block after `seconds`, whatever it is waiting for.

    A second thread waits for the deadline and then signals the main one. So this does nothing outside the main thread,
    and nothing if `seconds` is None.
    """
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = timing.now() + seconds
    block_ended = threading.Event()
    main_thread = threading.get_ident()

    def signal_at_deadline() -> None:
        """Signal the main thread at the deadline, unless the block ends first. The clock may be a test's own."""
        while (left := deadline - timing.now()) > 0:
            if block_ended.wait(min(left, threading.TIMEOUT_MAX)):
                return
        signal.pthread_kill(main_thread, _TIME_IS_UP)

    def time_is_up(number: int, frame: FrameType | None) -> None:
        """Handle the timer's signal: raise TimeIsUp, unless the block has ended meanwhile."""
        if block_is_running:
            raise TimeIsUp

    block_is_running = True
    timer = threading.Thread(target=signal_at_deadline, daemon=True)
    with _handled_by(time_is_up, _TIME_IS_UP):
        timer.start()
        try:
            yield
        finally:
            block_is_running = False
            block_ended.set()
            timer.join()
