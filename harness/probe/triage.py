"""Decides whether an outcome counts against vLLM. It is a pure function of the outcome and its circumstances.

A server can fail for reasons that say nothing about vLLM: the host ran out of memory, someone killed the process, or
vLLM declined the configuration. Counting such a failure would move a boundary, so each is turned into `untestable`.
The first rule that applies decides. A failure that no rule excuses is vLLM's, and is marked with whether it is the one
that the scenario looks for.
"""

import re
from dataclasses import dataclass

from harness.base.terms import Kind, Symptom
from harness.probe.failure import Failure
from harness.probe.outcome import Outcome, Status
from harness.scenario.schema import FailurePattern

NEEDS_INDEXES = Outcome.untestable("this vLLM cannot read a GPU's UUID, so it gets indexes from now on")
_UUID_ERROR = re.compile(r"invalid literal for int\(\).*'GPU-")


@dataclass(frozen=True)
class Circumstances:
    look_for: FailurePattern | None = None
    varies_output_length: bool = False  # the axis is max_tokens
    git_bisect: bool = False  # a commit that cannot start is skipped
    memory_guard: str | None = None  # why the memory guard stopped the server, if it did
    log_error: str | None = None  # why the server's log could not be written, if it could not
    gpus_by_uuid: bool = False
    killed_before: bool = False  # the same point has already ended in a SIGKILL
    xids: tuple[int, ...] = ()


def triage(outcome: Outcome, seen: Circumstances) -> Outcome:
    """Return the outcome to record for a probe or a boot."""
    failure = outcome.failure
    if seen.memory_guard:
        return Outcome.untestable(seen.memory_guard, lasting=True)
    if outcome.status == Status.PASS and outcome.stopped_early and seen.varies_output_length:
        detail = "the reply ended before that many tokens"
        return outcome.model_copy(update={"status": Status.REJECTED, "detail": detail})
    if failure is None:
        return outcome
    if seen.log_error:
        return Outcome.untestable(f"the server failed, but its log was lost: {seen.log_error}")
    if seen.gpus_by_uuid and _UUID_ERROR.search(failure.message):
        return NEEDS_INDEXES
    if outcome.killed and not seen.killed_before:  # one SIGKILL may be anybody's, but two are the point's doing
        return Outcome(status=Status.UNTESTABLE, detail=failure.message, killed=True)
    if _is_skipped_boot(failure, seen):
        detail = f"vLLM would not start: {failure.message}"
        return Outcome(status=Status.UNTESTABLE, detail=detail, lasting=True, refused=True)
    wanted = seen.look_for is None or seen.look_for.matches(failure)
    return outcome.model_copy(update={"wanted": wanted, "failure": failure.model_copy(update={"xids": seen.xids})})


def _is_skipped_boot(failure: Failure, seen: Circumstances) -> bool:
    """A refused configuration is skipped, and under git bisect so is any failed boot, unless `look_for` names it."""
    named = seen.look_for if seen.look_for and seen.look_for.matches(failure) else None
    if failure.symptom != Symptom.BOOT:
        return False
    if failure.kind == Kind.CONFIG_ERROR:
        return named is None or named.kind != Kind.CONFIG_ERROR
    return seen.git_bisect and named is None
