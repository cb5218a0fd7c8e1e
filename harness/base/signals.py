"""Turns stop signals into KeyboardInterrupt and a time limit into TimeIsUp, and delays both during clean-up."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from harness.base import timing

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TIME_IS_UP = signal.SIGVTALRM  # pytest-timeout has SIGALRM, and submitit has SIGUSR2
# The last two wait for a child. Ctrl-C ends that too, and its death must not be taken for an error meanwhile.
_SAFE = {"harness", "subprocess", "selectors"}
_RESEND_SECONDS, _MOST_RESENDS = 0.02, 50  # so a library that computes without a pause is stopped after a second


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


class _Stop:
    """Raises one exception in the main thread for a signal, at a place where that is safe.

    In a library, it may not be: an exception just after a lock is taken leaves the lock held, and the clean-up then
    waits for it for ever. So there the signal is sent again, until the thread is in crashladder's own code, or is found
    at the same instruction twice and so is waiting.
    """

    def __init__(self, exception: type[BaseException], number: int) -> None:
        """`number` is the signal to send again. It must have `handle` as its handler."""
        self._exception, self._number = exception, number
        self._is_over = False  # the exception has been raised, or is wanted no more
        self._place: tuple[CodeType, int] | None = None  # where the last signal found the thread
        self._timers: list[threading.Timer] = []

    def handle(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal: raise the exception now or shortly, unless an earlier signal has done so."""
        if self._is_over:
            return
        place = (frame.f_code, frame.f_lasti) if frame else None
        is_in_library = frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] not in _SAFE
        if is_in_library and place != self._place and len(self._timers) < _MOST_RESENDS:
            self._place = place
            self._resend()
            return
        self._is_over = True
        raise self._exception

    def take_back(self, dropped: type[BaseException]) -> bool:
        """Raise the exception again shortly if it is the one that Python has `dropped`, and then return True."""
        if not (self._is_over and dropped is self._exception):
            return False
        self._is_over = False
        self._resend()
        return True

    def end(self) -> bool:
        """Ignore all further signals. Return True if one has come, and its exception has not been raised."""
        is_owed = bool(self._timers) and not self._is_over
        self._is_over = True
        for timer in self._timers:
            timer.cancel()
            timer.join()
        return is_owed

    def _resend(self) -> None:
        timer = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.get_ident(), self._number))
        timer.daemon = True  # any other takes a lock as it starts, which the main thread may hold
        timer.start()
        self._timers.append(timer)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first stop signal in the block, such as SIGTERM, and ignore the later ones.

    So a second Ctrl-C cannot break the clean-up. Python drops an exception that is raised inside a finalizer, and in
    that case it is raised again.
    """
    stop, previous_hook = _Stop(KeyboardInterrupt, signal.SIGINT), sys.unraisablehook

    def unraisable(dropped: "sys.UnraisableHookArgs") -> None:
        if not stop.take_back(dropped.exc_type):
            previous_hook(dropped)

    with _handled_by(stop.handle, *_STOP_SIGNALS):
        sys.unraisablehook = unraisable
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook
            if stop.end():
                raise KeyboardInterrupt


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

    stop = _Stop(TimeIsUp, _TIME_IS_UP)
    timer = threading.Thread(target=signal_at_deadline, daemon=True)
    with _handled_by(stop.handle, _TIME_IS_UP):
        timer.start()
        try:
            yield
        finally:
            stop.end()
            block_ended.set()
            timer.join()
