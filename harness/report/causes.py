"""A root cause in words."""

from harness.base.terms import Kind
from harness.probe.failure import Cause, ScheduledRequest, one_line

ASYNCHRONOUS = "CUDA reports this error asynchronously, at a later call, so the frame in the traceback may be innocent."
_EXCERPT_LINES = 12


def scheduled(request: ScheduledRequest) -> str:
    step = f", with {request.scheduled_tokens} more scheduled" if request.scheduled_tokens else ""
    return (
        f"In the step that failed, a request had {request.computed_tokens} tokens computed and "
        f"{request.generated_tokens} generated{step}."
    )


def explanation(cause: Cause) -> str:
    if cause.kind == Kind.NONE:
        return f"none: {cause.message or 'no failure shows. A hang, or a kill from outside, may leave no trace'}."
    lines = [one_line(cause), *map(scheduled, cause.scheduled[:3]), *[ASYNCHRONOUS] * cause.asynchronous]
    excerpt = cause.excerpt.splitlines()[-_EXCERPT_LINES:]
    return "\n".join(lines + ([""] if excerpt else []) + [f"    {line}" for line in excerpt])
