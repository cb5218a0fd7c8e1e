"""The clock that the tests give to crashladder."""

import heapq
import itertools
import threading
import time

from tests.standin import CLOCK_BYTES_PER_SECOND


class Clock:
    """Real time, plus the time that has been skipped. It can also be frozen.

    While it is frozen, time passes only when someone skips it or sleeps, and a sleep takes no real time. So whatever
    crashladder measures is the same on any machine and under any load. Only a server in memory can live on it.
    """

    def __init__(self):
        self.file = None  # its size is the time that other processes have skipped
        self._skipped = 0.0
        self._frozen_at = None  # in real time
        self._alarms, self._order = [], itertools.count()
        self._lock = threading.RLock()

    def monotonic(self):
        elsewhere = self.file.stat().st_size / CLOCK_BYTES_PER_SECOND if self.file else 0
        return (self._frozen_at or time.monotonic()) + self._skipped + elsewhere

    def sleep(self, seconds):
        if not self._frozen_at:
            time.sleep(seconds)
            seconds = 0
        self.skip(seconds)

    def skip(self, seconds):
        """Move the time on, and do what has become due."""
        with self._lock:
            # A floor, or a wait for the last fraction of a second would be lost in rounding and never end.
            self._skipped += max(seconds, 1e-6)
            while self._alarms and self._alarms[0][0] <= self.monotonic():
                heapq.heappop(self._alarms)[-1]()

    def later(self, seconds, action):
        """Do something once so many seconds have passed, at the next skip or sleep."""
        with self._lock:
            heapq.heappush(self._alarms, (self.monotonic() + seconds, next(self._order), action))

    def freeze(self):
        self._frozen_at = self._frozen_at or time.monotonic()

    def thaw(self):
        if self._frozen_at:
            self._skipped -= time.monotonic() - self._frozen_at
            self._frozen_at = None
