"""Reads the failure that a paste shows: in a log or, failing that, in a sentence that quotes an error."""

import io
import re
from dataclasses import dataclass, field, replace
from typing import Any

from harness.base.terms import Kind, Symptom
from harness.importer import described, prose
from harness.importer.launch import Block, Paste
from harness.importer.text import line_at
from harness.logs.bug import Bug
from harness.logs.kinds import CLIENT_ERROR
from harness.logs.reader import read_log
from harness.logs.reading import Reading
from harness.records.failure import Cause, Failure, ScheduledRequest

# These say that something stopped, and the same bug may show in another way here.
_TOO_VAGUE = {Kind.NONE, Kind.UNKNOWN, Kind.WORKER_DIED, Kind.NCCL_ERROR, Kind.RPC_TIMEOUT}
_MOST_LOGS = 8
_MAY_FAIL = re.compile(r"(?i)error|exception|fault|assert")
_OF_A_CLIENT = re.compile(rf"{CLIENT_ERROR.pattern}|litellm\.|API\w+Error|InternalServer")
_QUOTED_ERROR = re.compile(
    r"(?<![\w.])(?<!except )(?<!raise )(?P<name>[\w.]{0,60}[A-Z]\w{1,40}(?:Error|Exception))"
    r"""(?:: |\(["'])(?P<message>[^`\n]{1,500})"""
)


@dataclass(frozen=True)
class Reported:
    """The failure that a paste shows."""

    look_for: dict[str, str] = field(default_factory=dict)
    lengths: tuple[int, ...] = ()  # of each prompt in the step that failed
    generated: int = 0  # the most tokens that one of them had generated
    sampling: tuple[dict[str, str], ...] = ()  # the SamplingParams of each new one, as they are written
    message: str = ""
    traceback: str = ""
    is_at_start: bool = False  # so no request led to it
    caution: str = ""
    guessed_from: int | None = None  # the line of the sentence that quotes it


def read(raw: bytes, paste: Paste, settings: dict[str, Any]) -> Reported:
    """Return the failure in a paste, which is given both as it came and decoded.

    If its code blocks show different failures, none is looked for, since any of them would reproduce the report.
    Nor is one that is said to come with other flags than the imported launch's `settings`.
    """
    text = paste.text
    reported = _of_log(read_log(io.BytesIO(raw)))
    logs = [each for each in paste.blocks if each.is_code and any(map(_MAY_FAIL.search, each.lines))][:_MOST_LOGS]
    shown = {each.line: _of_log(read_log(io.BytesIO("\n".join(each.lines).encode()))) for each in logs if logs[1:]}
    lines_by_failure = {str(each.look_for): line for line, each in shown.items() if each.look_for}
    # One error may be shown with its frames, and without.
    if len(lines_by_failure) > 1 and len({each.message for each in shown.values() if each.look_for}) > 1:
        lines = ", ".join(map(str, lines_by_failure.values()))
        return replace(reported, look_for={}, caution=f"the logs on lines {lines} differ, so any failure counts")
    if reported.look_for and (caution := _of_another_launch(reported, logs, settings, paste)):
        return Reported(caution=caution)
    if (name := reported.look_for.get("exception")) and "function" not in reported.look_for:
        return replace(reported, guessed_from=_line_outside_a_log(reported.message or name, text))
    return reported if reported.look_for or reported.caution else _with_quoted_error(reported, text)


def _with_quoted_error(reported: Reported, text: str) -> Reported:
    """Add the first error that a text quotes to what its logs show, as a guess, or else a caution that names it."""
    if not (error := _QUOTED_ERROR.search(text)):
        return reported
    line = line_at(text, error.start())
    message = re.sub(r"""["']\).*""", "", error["message"])
    if not reported.traceback and (
        look_for := _of_log(read_log(io.BytesIO(f"{error['name']}: {message}".encode()))).look_for
    ):
        return replace(reported, look_for=look_for, guessed_from=line)
    caution = f"the {error['name']} on line {line} does not say where vLLM failed, so any failure counts; set look_for"
    return replace(reported, caution=caution)


def _line_outside_a_log(message: str, text: str) -> int | None:
    """Return the first line with an error's message, unless one is of a log. By itself it may be any program's."""
    found = [(number, line) for number, line in enumerate(text.split("\n"), 1) if message in line]
    return found[0][0] if found and not any(prose.LOG_LINE.search(line) for _, line in found) else None


def _of_another_launch(reported: Reported, logs: list[Block], settings: dict[str, Any], paste: Paste) -> str | None:
    """Return a caution if each log with the failure comes after a sentence that gives a flag another value."""
    lines = paste.text.split("\n")
    caution = None
    for log in (each for each in logs if any(reported.message in line for line in each.lines)):
        sentence = next(filter(str.strip, reversed(lines[: max(log.line - 2, 0)])), "")  # before its fence
        if not (flag := described.other_setting(sentence, settings, paste)):
            return None
        caution = f"the log on line {log.line} is of a launch with another {flag}, so any failure counts"
    return caution


def _of_log(reading: Reading) -> Reported:
    """Return the error to look for, and the requests that met it. For a problem of the host, return only a caution."""
    cause = reading.cause()
    if cause.kind == Kind.HOST_ERROR:
        is_in_vllm = "/vllm/" in cause.excerpt and "collect_env" not in cause.excerpt
        unless = "" if is_in_vllm else f", so it counts only with `look_for.kind: {cause.kind}`"
        return Reported(
            look_for={"kind": str(cause.kind)} if is_in_vllm else {},  # a run would not count it otherwise
            caution=f"the paste's error is usually a problem of the reporter's host, not of vLLM{unless}: {cause.cure}",
        )
    return Reported(
        look_for=_look_for(cause),
        lengths=tuple(filter(None, map(_prompt_length, cause.scheduled))),
        generated=max((request.generated_tokens for request in cause.scheduled), default=0),
        sampling=reading.sampling,
        message=cause.message,
        traceback=cause.excerpt,
        is_at_start=reading.cause_is_at_start,
    )


def _look_for(cause: Cause) -> dict[str, str]:
    """Return the `look_for` of a pasted failure, or nothing if it is no cause, or is one that no server logs."""
    is_of_a_client = _OF_A_CLIENT.match(cause.exception or "") and "/vllm/" not in cause.excerpt
    if cause.kind in _TOO_VAGUE or is_of_a_client or "NCCL WARN" in cause.excerpt:  # that is logged only on request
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
