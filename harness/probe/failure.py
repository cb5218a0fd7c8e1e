"""A failure, and the signature that tells whether two failures are the same bug."""

import re

from pydantic import BaseModel

from harness.base.terms import Kind, Symptom
from harness.base.text import Quote


class ScheduledRequest(BaseModel, frozen=True):
    """One request in the step that the engine died in, from vLLM's scheduler dump."""

    computed_tokens: int
    scheduled_tokens: int | None = None
    generated_tokens: int = 0
    prompt_tokens: int | None = None


class InFlight(BaseModel, frozen=True):
    """A request that had been sent and had not ended."""

    request: str  # its part and number, or its line in a replay
    prompt_tokens: int | None
    generated_tokens: int


class Cause(BaseModel, frozen=True):
    """The first real failure in a log."""

    kind: Kind = Kind.NONE
    exception: str | None = None
    function: str | None = None  # the innermost frame in vLLM
    message: str = ""
    asynchronous: bool = False  # CUDA reported it at some later call, so `function` may not be the cause
    scheduled: tuple[ScheduledRequest, ...] = ()
    excerpt: str = ""


# For the other kinds, the frame and the wording depend on who noticed the fault first.
_TOLD_APART_BY_PLACE = {Kind.PYTHON_EXCEPTION, Kind.CONFIG_ERROR, Kind.NATIVE_ABORT}
# The parts of a message that differ between two crashes of one bug: quotes, brackets, numbers and paths.
_VARYING = re.compile(r"""'[^']*'|"[^"]*"|\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|\S*[\d/]\S*""")


class Failure(Cause, frozen=True):
    """A cause, together with what was seen from outside the server."""

    symptom: Symptom
    signals: tuple[str, ...] = ()  # each sign of the failure, in words
    restarted: bool = False
    stacks: str = ""  # the stack of each process of a hung server
    xids: tuple[int, ...] = ()  # the error codes that the GPU's driver reported meanwhile
    sent: int = 0  # how many requests the probe had sent by then
    at_once: int = 0  # of those, how many were in flight
    in_flight: tuple[InFlight, ...] = ()  # the first few of those in flight

    @property
    def signature(self) -> str:
        """Return a text that is equal for failures that look like one bug, whatever their pids and lengths."""
        # One fault can kill the server or leave it stuck, depending on which rank meets it first.
        explained_hang = self.symptom == Symptom.HANG and self.kind != Kind.UNKNOWN
        parts = [Symptom.CRASH if explained_hang else self.symptom, self.kind.value]
        if self.kind in _TOLD_APART_BY_PLACE and not self.asynchronous:
            wording = " ".join(_VARYING.sub(" ", self.message[:300]).split()[:8])
            parts += [self.exception or "", self.function or "", wording]
        return " ".join(part for part in parts if part)

    @property
    def fatal(self) -> bool:
        """Return True if the failure leaves the server unable to serve."""
        return self.symptom not in {Symptom.REQUEST_ERROR, Symptom.WRONG_OUTPUT}


_MESSAGE_LENGTH = 300


def one_line(cause: Cause, quote: Quote = str) -> str:
    """Describe a cause in one line: its exception, message, function and kind."""
    message = cause.message if len(cause.message) <= _MESSAGE_LENGTH else cause.message[:_MESSAGE_LENGTH] + "..."
    raised = ": ".join(part for part in (cause.exception, message) if part)
    place = f" in {quote(cause.function)}" if cause.function else ""
    return f"{quote(raised)}{place} ({cause.kind})".lstrip()
