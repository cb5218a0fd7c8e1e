"""Describes a root cause in sentences."""

from harness.base.terms import Kind
from harness.probe.failure import Cause, ScheduledRequest, one_line

ASYNCHRONOUS = "CUDA reports this error asynchronously, at a later call, so the frame in the traceback may be innocent."
_EXCERPT_LINES = 12


def describe_scheduled(request: ScheduledRequest) -> str:
    """Say how far a request had got in the engine step that failed."""
    step = f", with {request.scheduled_tokens} more scheduled" if request.scheduled_tokens else ""
    return (
        f"In the step that failed, a request had {request.computed_tokens} tokens computed and "
        f"{request.generated_tokens} generated{step}."
    )


def explanation(cause: Cause) -> str:
    """Return what `crashladder explain` prints: the cause, and the end of its traceback."""
    if cause.kind == Kind.NONE:
        return f"none: {cause.message or 'no failure shows. A hang, or a kill from outside, may leave no trace'}."
    lines = [one_line(cause), *map(describe_scheduled, cause.scheduled[:3])]
    if cause.asynchronous:
        lines.append(ASYNCHRONOUS)
    if excerpt := cause.excerpt.splitlines()[-_EXCERPT_LINES:]:
        lines += ["", *(f"    {line}" for line in excerpt)]
    return "\n".join(lines)
