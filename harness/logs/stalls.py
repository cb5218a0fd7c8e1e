"""The signs of a hang in a log. A stuck engine logs no error, but vLLM goes on reporting that nothing moves."""

import re
from collections import Counter, deque

from harness.base.terms import Kind
from harness.logs import kinds
from harness.logs.lines import Line
from harness.records.failure import Cause

# vLLM logs this once a minute while one of its processes waits for another.
_WAITING = "No available shared memory broadcast block"
CUES = ("broadcast block", "generation throughput: 0.0 ")
_STATS = re.compile(
    r"prompt throughput: (?P<prompt>[\d.]+) tokens/s, Avg generation throughput: (?P<generation>[\d.]+) tokens/s, "
    r"Running: (?P<running>\d+) reqs,(?: Swapped: \d+ reqs,)? (?:Waiting|Pending): (?P<waiting>\d+) reqs"
    r"(?:.*?KV cache usage: (?P<cache>[\d.]+))?"
)
# A start-up that gets this far was only slow.
_STARTING = (kinds.READY, "init engine", "capturing finished", "torch.compile t", "KV cache size", "oading took")
_STILL_REPORTS = 3  # they come every 10 s, and one slow step can span two
_EXCERPT_LINES = 12
_MAX_WRITERS = 1000


class Stall:
    """The signs of a hang since the engine last made progress."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_EXCERPT_LINES)
        self._minutes: Counter[str] = Counter()  # by writer: how long it has waited
        self._still = 0  # how many reports in a row had requests, no tokens, and the same use of the KV cache
        self._report: re.Match[str] | None = None

    @property
    def suspected(self) -> bool:
        """Return True if there is a sign, which later progress would take back."""
        return bool(self._lines)

    def needs(self, text: str) -> bool:
        """Return True if this text may show progress after a sign."""
        return self.suspected and any(cue in text for cue in ("throughput", "POST ", *_STARTING))

    def feed(self, line: Line) -> None:
        """Read the next line of the log."""
        text = line.text
        if _WAITING in text and len(self._minutes) < _MAX_WRITERS:
            self._minutes[line.writer] += 1
            self._lines.append(text)
        elif "throughput" in text and (report := _STATS.search(text)):
            self._read_report(report)
        elif self.suspected and (any(cue in text for cue in _STARTING) or self._answered(text)):
            self._forget()

    def cause(self) -> Cause | None:
        """Return the hang in which the log ends, or None. One sign is not enough, since compiling gives it too."""
        minutes = max(self._minutes.values(), default=0)
        has_both_signs = minutes > 0 and self._still > 0
        if not (has_both_signs or minutes >= 2 or self._still >= _STILL_REPORTS):
            return None
        signs = []
        if report := self._report:
            signs.append(f"no tokens with {report['running']} running and {report['waiting']} waiting")
        if minutes:
            signs.append(f"one process waited {minutes} min for another")
        return Cause(kind=Kind.HANG, message=", and ".join(signs), excerpt="\n".join(self._lines))

    def _answered(self, text: str) -> bool:
        """Return True if a request was served. A stream gets its 200 before any token, so vLLM's reports go first."""
        return not self._still and bool(kinds.SERVED.search(text))

    def _read_report(self, report: re.Match[str]) -> None:
        """Read one of vLLM's periodic reports. A long prefill gives no tokens either, but it fills the KV cache."""
        moving = re.search("[1-9]", report["prompt"] + report["generation"])
        busy = re.search("[1-9]", report["running"] + report["waiting"])
        if moving or (self._report and (not busy or report["cache"] != self._report["cache"])):
            self._forget()
        if busy and not moving:
            self._still = self._still + 1
            self._report = report
            self._lines.append(report.string)

    def _forget(self) -> None:
        """Forget every sign of a hang, since the engine has made progress."""
        self._lines.clear()
        self._minutes.clear()
        self._still = 0
        self._report = None
