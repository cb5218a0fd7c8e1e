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
        self.line = ""  # the first that shows a failed request
        self.unexplained = False  # a request has failed, and none has been served since
        self.explained: Cause | None = None
        self._errors: deque[str] = deque(maxlen=_REMEMBERED)
        self._recent = 0  # how many of those came since the server last served a request

    def feed(self, line: Line) -> None:
        """Read a line that is not part of a traceback."""
        if line.level in {"ERROR", "CRITICAL"} and line.text:
            self._errors.append(line.text)
            self._recent += 1
        if self.explained is None and _FAILED.search(line.text):
            self.line = self.line or line.text
            self.unexplained = True

    def note_serving(self, raised: Cause | None) -> None:
        """Note that the server is serving. `raised` is the exception that it has logged since it last served."""
        if self.unexplained and raised and _is_rejection(raised) and "stream generator" in self.line:
            self.line = ""
        elif self.unexplained:
            self.explained = raised or self.cause()
        self.unexplained = False
        self._recent = 0

    def cause(self) -> Cause | None:
        """Return the cause, or None. Without a traceback it is the first ERROR line about that request."""
        if not self.unexplained or not self._recent:
            return self.explained
        lines = list(self._errors)[-self._recent :]
        if named := _REQUEST_ID.search(lines[-1]):
            lines = [
                line for line in self._errors if named[0] in line or (line in lines and not _REQUEST_ID.search(line))
            ]
        return Cause(kind=Kind.UNKNOWN, message=lines[0], excerpt="\n".join(lines))


def _is_rejection(raised: Cause) -> bool:
    """Return True for an exception that vLLM answers with a 400. In a stream it logs one like any other."""
    return (raised.exception or "").endswith("VLLMValidationError")
