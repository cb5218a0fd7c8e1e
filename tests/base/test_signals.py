"""Signals become a KeyboardInterrupt."""

import queue
import signal
import subprocess
import sys
import time

import pytest

from harness.base import timing
from harness.base.signals import TimeIsUp, interruptible, time_limit
from tests.clock import Clock


def test_a_signal_that_arrives_inside_a_finalizer_still_stops_the_run():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def run():
        with interruptible():
            Garbage()
            time.sleep(10)

    with pytest.raises(KeyboardInterrupt):
        run()


def test_a_time_limit_ends_any_wait_and_is_measured_on_the_given_clock():
    clock, reached = Clock(), []
    clock.freeze()

    def run():
        with timing.given(timing.Timing(clock, timing.Waits())), time_limit(0.01):
            time.sleep(0.05)
            reached.append("past the limit in real time")
            clock.skip(1)
            time.sleep(60)

    with pytest.raises(TimeIsUp):
        run()
    assert reached


def put_with_a_signal_once_the_lock_is_taken(items, number):
    """Put an item in a queue, as urllib3 does with the Docker client's connections."""

    def send(frame, event, function):
        if event == "c_return" and function.__name__ == "__enter__":
            sys.setprofile(None)
            signal.getsignal(number)(number, frame)

    sys.setprofile(send)
    items.put("connection")


@pytest.mark.parametrize(
    ("block", "number", "raised"),
    [(interruptible, signal.SIGHUP, KeyboardInterrupt), (lambda: time_limit(600), signal.SIGVTALRM, TimeIsUp)],
)
def test_a_signal_leaves_no_lock_of_a_library_held(block, number, raised):
    items = queue.LifoQueue()

    def run():
        with block():
            put_with_a_signal_once_the_lock_is_taken(items, number)
            time.sleep(60)

    with pytest.raises(raised):
        run()
    assert not items.mutex.locked()


def test_a_signal_just_before_the_end_is_not_lost():
    with pytest.raises(KeyboardInterrupt), interruptible():
        put_with_a_signal_once_the_lock_is_taken(queue.LifoQueue(), signal.SIGTERM)


def test_a_library_that_never_waits_is_stopped_too():
    def run():
        with interruptible():
            signal.raise_signal(signal.SIGTERM)
            while True:
                sorted(map(str, range(100)), key=lambda text: text[::-1])

    with pytest.raises(KeyboardInterrupt):
        run()


def test_a_child_that_dies_of_the_same_signal_is_not_taken_for_an_error():
    reached = []

    def run():
        with interruptible():
            reached.append(subprocess.run(["sh", "-c", "sleep 0.2; kill -TERM $PPID $$"], capture_output=True))

    with pytest.raises(KeyboardInterrupt):
        run()
    assert not reached
