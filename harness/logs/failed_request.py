"""The cause of a request that failed with an internal error, in a server that went on."""

import re
from collections import deque

from harness.base.terms import Kind
from harness.logs.lines import Line
from harness.records.failure import Cause

CUES = ('" 500', "an internal error", "stream generator")
# A stream has had its 200 by the time that it fails, so only vLLM's own line shows that.
_FAILED = re.compile(
    r'"POST \S+ HTTP/[\d.]+" 500\b|failed with an internal error|Error in (?:chat )?completion stream generator'
)
_REQUEST_ID = re.compile(r"\b[a-z]+-[0-9a-f]{8,}")
_REMEMBERED = 20


class FailedRequest:
    """The first failed request that the log explains, and the ERROR lines that may explain one."""

    def __init__(self) -> None:
        self.line = ""  # the first log line that shows a failed request
        self.unexplained = False  # a request has failed, and none has been served since
        self.explained: Cause | None = None  # the failure's cause, settled when the next request is served
        self._error_lines: deque[str] = deque(maxlen=_REMEMBERED)
        self._errors_since_served = 0  # how many of those came since the server last served a request

    def feed(self, line: Line) -> None:
        """Read a line that is not part of a traceback. Remember it if it is an error or shows a failed request."""
        if line.level in {"ERROR", "CRITICAL"} and line.text:
            self._error_lines.append(line.text)
            self._errors_since_served += 1
        if self.explained is None and _FAILED.search(line.text):
            self.line = self.line or line.text
            self.unexplained = True

    def note_serving(self, raised: Cause | None) -> None:
        """Note that the server has served a request, and so decide the cause of one that failed before that.

        `raised` is the exception that the server logged in between, if any. A stream that was only rejected as invalid
        is logged like a failure, but is none, so its `line` is forgotten.
        """
        if self.unexplained and raised and _is_rejection(raised) and "stream generator" in self.line:
            self.line = ""
        elif self.unexplained:
            self.explained = raised or self.cause()
        self.unexplained = False
        self._errors_since_served = 0

    def cause(self) -> Cause | None:
        """Return why a request failed, or None if none did or the log does not say.

        If the failure is not yet `explained`, the cause is made from the ERROR lines since the last served request. If
        the last of them has a request's id, lines about other requests are left out, and older ones about it are added.
        """
        if not self.unexplained or not self._errors_since_served:
            return self.explained
        lines = list(self._error_lines)[-self._errors_since_served :]
        if request_id := _REQUEST_ID.search(lines[-1]):
            lines = [
                line
                for line in self._error_lines
                if request_id.group() in line or (line in lines and not _REQUEST_ID.search(line))
            ]
        return Cause(kind=Kind.UNKNOWN, message=lines[0], excerpt="\n".join(lines))


def _is_rejection(raised: Cause) -> bool:
    """Return True for an exception that vLLM answers with a 400. In a stream it logs one like any other."""
    return (raised.exception or "").endswith("VLLMValidationError")
