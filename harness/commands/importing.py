"""`crashladder import`: reads a paste's launch and request, and the failure that its log shows."""

import io
import os
from pathlib import Path
from typing import IO

from harness.base.errors import UsageError
from harness.base.terms import Kind, Symptom
from harness.importer.convert import Imported, convert
from harness.importer.requests.choose import Reported
from harness.importer.text import MAX_BYTES
from harness.logs.bug import Bug
from harness.logs.reader import read_log
from harness.logs.reading import Reading
from harness.records.failure import Cause, Failure, ScheduledRequest

# These say that something stopped, and the same bug may show in another way here.
_TOO_VAGUE = {Kind.NONE, Kind.UNKNOWN, Kind.WORKER_DIED, Kind.NCCL_ERROR, Kind.RPC_TIMEOUT}


def import_launch(source: str | os.PathLike[str] | IO[bytes], *, line: int | None = None) -> Imported:
    """Convert a pasted launch or issue, given as a path or a binary stream, into a scenario.

    If the paste has several launches, `line` chooses the one that starts there. Raise UsageError if it has none.
    """
    if isinstance(source, str | os.PathLike):
        try:
            with Path(source).open("rb") as file:
                return import_launch(file, line=line)
        except OSError as error:
            raise UsageError(f"{source}: {error.strerror}") from None
    raw = source.read(MAX_BYTES + 1)
    return convert(raw, _reported(read_log(io.BytesIO(raw))), line)


def _reported(reading: Reading) -> Reported:
    """Return what a scenario can take from the log in a paste: the error to look for, and the requests that met it.

    If the error is a problem of the reporter's machine, return only a caution that says so.
    """
    cause = reading.cause()
    if cause.kind == Kind.HOST_ERROR:
        return Reported(caution=f"the paste's error is a problem of the reporter's host, not of vLLM: {cause.cure}")
    lengths = tuple(filter(None, map(_prompt_length, cause.scheduled)))
    generated = max((request.generated_tokens for request in cause.scheduled), default=0)
    return Reported(look_for=_look_for(cause), lengths=lengths, generated=generated, sampling=reading.sampling)


def _look_for(cause: Cause) -> dict[str, str]:
    """Return the `look_for` of a pasted failure, or nothing if its log does not show a cause."""
    if cause.kind in _TOO_VAGUE:
        return {}
    failure = Failure(**dict(cause), symptom=Symptom.HANG if cause.kind == Kind.HANG else Symptom.CRASH)
    return Bug(failure).as_pattern().model_dump(exclude_none=True)


def _prompt_length(request: ScheduledRequest) -> int:
    """Return the prompt length of a request in the scheduler's dump, which vLLM logs when it crashes.

    If the dump does not give the length, return the least that it can be, from the request's counts of tokens.
    """
    if request.prompt_tokens:
        return request.prompt_tokens
    if request.generated_tokens:  # the last token generated has not been computed yet
        return max(request.computed_tokens - request.generated_tokens + 1, 0)
    return request.computed_tokens + (request.scheduled_tokens or 0)
