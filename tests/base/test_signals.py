"""Signals become a KeyboardInterrupt."""

import signal
import time

import pytest

from harness.base.signals import interruptible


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
