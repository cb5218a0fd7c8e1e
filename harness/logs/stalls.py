"""The signs of a hang in a log. A stuck engine logs no error, but vLLM goes on reporting that nothing moves."""

import re
from collections import Counter, deque

from harness.base.terms import Kind
from harness.logs import kinds
from harness.logs.lines import Line
from harness.records.failure import Cause

# vLLM logs this once a minute while one of its processes waits for another.
_WAITING_FOR_PEER = "No available shared memory broadcast block"
CUES = ("broadcast block", "generation throughput: 0.0 ")
_STATS = re.compile(
    r"prompt throughput: (?P<prompt>[\d.]+) tokens/s, Avg generation throughput: (?P<generation>[\d.]+) tokens/s, "
    r"Running: (?P<running>\d+) reqs,(?: Swapped: \d+ reqs,)? (?:Waiting|Pending): (?P<waiting>\d+) reqs"
    r"(?:.*?KV cache usage: (?P<cache>[\d.]+))?"
)
# A start-up that gets this far was only slow.
_START_UP_PROGRESS = (
    kinds.READY,
    "init engine",
    "capturing finished",
    "torch.compile t",
    "KV cache size",
    "oading took",
)
_STUCK_REPORTS_FOR_HANG = 3  # they come every 10 s, and one slow step can span two
_EXCERPT_LINES = 12
_MAX_WRITERS = 1000


class Stall:
    """The signs of a hang since the engine last made progress."""

    def __init__(self) -> None:
        self._sign_lines: deque[str] = deque(maxlen=_EXCERPT_LINES)
        self._minutes_waited: Counter[str] = Counter()  # by writer: how long it has waited
        self._stuck_reports = 0  # reports in a row with requests, no tokens, and the same use of the KV cache
        self._last_stuck_report: re.Match[str] | None = None

    @property
    def suspected(self) -> bool:
        """Return True if there is a sign, which later progress would take back."""
        return bool(self._sign_lines)

    def needs(self, text: str) -> bool:
        """Return True if this text may show progress after a sign."""
        return self.suspected and any(cue in text for cue in ("throughput", "POST ", *_START_UP_PROGRESS))

    def feed(self, line: Line) -> None:
        """Read the next line of the log: note it if it is a sign of a hang, and forget all signs if it shows progress.

        The signs are the line that a process logs once a minute while it waits for another, and a throughput report
        that has requests but no tokens.
        """
        text = line.text
        if _WAITING_FOR_PEER in text and len(self._minutes_waited) < _MAX_WRITERS:
            self._minutes_waited[line.writer] += 1
            self._sign_lines.append(text)
        elif "throughput" in text and (report := _STATS.search(text)):
            self._read_report(report)
        elif self.suspected and (any(cue in text for cue in _START_UP_PROGRESS) or self._shows_served_request(text)):
            self._forget()

    def cause(self) -> Cause | None:
        """Return the hang in which the log ends, or None if the signs are too few.

        There are two signs: a process waits for another, and vLLM reports requests but no tokens. Compiling gives a
        sign too, so a hang needs both of them, or one that goes on.
        """
        minutes = max(self._minutes_waited.values(), default=0)
        has_both_signs = minutes > 0 and self._stuck_reports > 0
        if not (has_both_signs or minutes >= 2 or self._stuck_reports >= _STUCK_REPORTS_FOR_HANG):
            return None
        signs = []
        if report := self._last_stuck_report:
            signs.append(f"no tokens with {report['running']} running and {report['waiting']} waiting")
        if minutes:
            signs.append(f"one process waited {minutes} min for another")
        return Cause(kind=Kind.HANG, message=", and ".join(signs), excerpt="\n".join(self._sign_lines))

    def _shows_served_request(self, text: str) -> bool:
        """Return True if a line shows a served request, and that counts as progress.

        It does not count after vLLM has reported stuck requests, because a stream gets its 200 before any token.
        """
        return not self._stuck_reports and bool(kinds.SERVED.search(text))

    def _read_report(self, report: re.Match[str]) -> None:
        """Read one of vLLM's periodic throughput reports, and count it as stuck if it has requests but no tokens.

        Earlier signs of a hang are forgotten if tokens flow. They also are if, since the last stuck report, the
        requests have gone or the use of the KV cache has changed. A long prefill gives no tokens, but it fills the
        cache.
        """
        has_tokens = re.search("[1-9]", report["prompt"] + report["generation"])
        has_requests = re.search("[1-9]", report["running"] + report["waiting"])
        previous = self._last_stuck_report
        if has_tokens or (previous and (not has_requests or report["cache"] != previous["cache"])):
            self._forget()
        if has_requests and not has_tokens:
            self._stuck_reports += 1
            self._last_stuck_report = report
            self._sign_lines.append(report.string)

    def _forget(self) -> None:
        """Forget every sign of a hang, since the engine has made progress."""
        self._sign_lines.clear()
        self._minutes_waited.clear()
        self._stuck_reports = 0
        self._last_stuck_report = None
