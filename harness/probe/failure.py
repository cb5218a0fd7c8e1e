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


class Gauges(BaseModel, frozen=True):
    """The state of vLLM's scheduler in /metrics. vLLM updates it after each step, so a stuck step leaves it stale."""

    running: int
    waiting: int
    kv_cache_usage: float | None = None  # from 0 to 1

    @property
    def never_scheduled(self) -> bool:
        """Return True if requests wait while none runs."""
        return self.running == 0 and self.waiting > 0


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
    gauges: Gauges | None = None  # of a hung server whose log does not explain the hang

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

    @property
    def steady(self) -> bool:
        """Return True if this sort of failure rarely differs from boot to boot.

        Python code and vLLM's scheduler do the same on each boot. Device faults, aborts, memory use and the timing
        between ranks depend on where things were allocated and on what else the host does.
        """
        if self.symptom == Symptom.WRONG_OUTPUT or self.kind == Kind.CONFIG_ERROR:
            return True
        if self.kind == Kind.PYTHON_EXCEPTION:
            return not self.asynchronous
        return self.gauges is not None and self.gauges.never_scheduled


_MESSAGE_LENGTH = 300


def one_line(cause: Cause, quote: Quote = str) -> str:
    """Describe a cause in one line: its exception, message, function and kind."""
    message = cause.message if len(cause.message) <= _MESSAGE_LENGTH else cause.message[:_MESSAGE_LENGTH] + "..."
    raised = ": ".join(part for part in (cause.exception, message) if part)
    place = f" in {quote(cause.function)}" if cause.function else ""
    return f"{quote(raised)}{place} ({cause.kind})".lstrip()
