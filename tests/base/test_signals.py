"""Signals become a KeyboardInterrupt."""

import signal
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
