"""Asks a server's sanitizer what it saw during a probe. A probe passes only if it looked, and saw no fault."""

import re
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from harness.base.terms import Symptom
from harness.logs.describe import one_line
from harness.probe.endpoint import Endpoint
from harness.records.failure import Cause, Failure
from harness.records.looked import Looked
from harness.records.outcome import Outcome, Status
from harness.standalone.inside.sanitizer import LOGGED, ROUTE, UNTRACED

_SECONDS = 120  # it answers after the engine's present step, which may be that of a request which was cut off


class Answer(BaseModel, frozen=True):
    fault: Cause | None
    looked: dict[str, int]
    kernels: tuple[str, ...]
    troubles: tuple[str, ...]  # why some check does not work on this vLLM


def ask(endpoint: Endpoint) -> Answer | None:
    """Return what the sanitizer has seen since it was last asked, or None if it does not answer."""
    try:
        return Answer.model_validate(endpoint.request_json(ROUTE, {"take": True}, _SECONDS))
    except ValidationError:
        return None


def judged(outcome: Outcome, answer: Answer | None) -> Outcome:
    """Return the outcome of a probe that the server has survived, given the sanitizer's answer.

    A fault comes before any error or wrong output, which may follow from it.
    """
    if answer and answer.fault:
        outcome = Outcome.failed(Failure(**dict(answer.fault), symptom=Symptom.SANITIZER))
    elif outcome.status == Status.PASS and (doubt := _doubt(answer)):
        outcome = Outcome.untestable(f"the sanitizer {doubt}", lasting=True)
    return outcome.model_copy(update={"looked": answer and Looked(counts=answer.looked, kernels=answer.kernels)})


def with_logged_fault(outcome: Outcome, log: bytes) -> Outcome:
    """Return the outcome of a probe that ended the server, with any fault in its part of the `log` as the cause."""
    logged = re.search(rf"{LOGGED}(.*)".encode(), log)
    if not (logged and (failure := outcome.failure)):
        return outcome
    with suppress(ValidationError):  # another process may have written into the line
        fault = dict(Cause.model_validate_json(logged[1])) | {
            "signals": (*failure.signals, f"then {one_line(failure)}")
        }
        return outcome.model_copy(update={"failure": failure.model_copy(update=fault)})
    return outcome


def _doubt(answer: Answer | None) -> str | None:
    """Return why an answer without a fault proves nothing, or None if it does."""
    if answer is None:
        return "does not answer; it needs vLLM's Python server, started by a command that keeps PYTHONPATH"
    if answer.troubles:
        return f"does not know this vLLM: {answer.troubles[0]}"
    return None if any(count for check, count in answer.looked.items() if check != UNTRACED) else "looked at nothing"
