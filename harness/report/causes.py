"""Describes a root cause in sentences."""

from collections import Counter
from collections.abc import Iterable, Iterator

from harness.base.terms import Kind
from harness.base.text import Quote, count_of
from harness.logs.describe import one_line
from harness.records.failure import Cause, ScheduledRequest
from harness.records.followups import Effect, Retest

ASYNCHRONOUS = "CUDA reports this error asynchronously, at a later call, so the frame in the traceback may be innocent."
_EXCERPT_LINES = 12
_MOST_SCHEDULED = 3


def describe_scheduled(requests: Iterable[ScheduledRequest]) -> Iterator[str]:
    """Say how far the requests had got in the engine step that failed. Those that were equally far share a sentence."""
    states = Counter((each.computed_tokens, each.generated_tokens, each.scheduled_tokens) for each in requests)
    for (computed, generated, scheduled), count in list(states.items())[:_MOST_SCHEDULED]:
        who = "a request" if count == 1 else f"{count} requests each"
        step = f", with {scheduled} more scheduled" if scheduled else ""
        yield f"In the step that failed, {who} had {computed} tokens computed and {generated} generated{step}."


def describe_core_dump(dump: Retest, kernel: str | None, quote: Quote) -> str:
    """Say what happened when --diagnose repeated a failure with a CUDA core dump, which may have named `kernel`."""
    start = "With a CUDA core dump"
    if kernel:
        return f"{start}, and no other setting changed, the kernel that faulted is {quote(kernel)}."
    if dump.effect == Effect.SERVED:
        return f"{start}, the request was served {count_of(dump.served, 'time')}, so no kernel is named."
    if dump.effect == Effect.SAME_FAILURE:
        return f"{start}, it fails too, but the log names no kernel."
    if dump.effect == Effect.OTHER_FAILURE and dump.failure:
        return f"{start}, it fails, but the log does not show the same fault: {one_line(dump.failure, quote)}."
    return f"{start}, it could not be tested: {quote(dump.detail)}."


def explanation(cause: Cause) -> str:
    """Return what `crashladder explain` prints: the cause, and the end of its traceback."""
    if cause.kind == Kind.NONE:
        return f"none: {cause.message or 'no failure shows. A hang, or a kill from outside, may leave no trace'}."
    lines = [one_line(cause), *describe_scheduled(cause.scheduled)]
    if cause.kernel:
        lines.append(f"The kernel is {cause.kernel}.")
    # The warning is about the frame, so it is dropped where a kernel is named and no frame is.
    if cause.asynchronous and (cause.function or not cause.kernel):
        lines.append(ASYNCHRONOUS)
    if cause.cure:
        lines.append(f"This points to the host, and not to a bug in vLLM. Cure: {cause.cure}.")
    if excerpt := cause.excerpt.splitlines()[-_EXCERPT_LINES:]:
        lines += ["", *(f"    {line}" for line in excerpt)]
    return "\n".join(lines)
