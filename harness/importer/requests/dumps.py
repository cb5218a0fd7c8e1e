"""Makes a request from the SamplingParams in a scheduler dump, and names those that are not carried over."""

import re
from typing import Any

from harness.importer.requests.choose import Reported
from harness.importer.requests.found import FoundRequest

_BEYOND = 16  # tokens to generate past the point at which the reporter's engine died
_MOST_TOKENS = 1024  # a larger max_tokens is usually the server's "as many as fit", and makes every trial slow
_NUMBER = re.compile(r"-?\d{1,19}(\.\d{1,20})?(e-\d\d)?")
_CARRIED = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "logprobs", "prompt_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_UNSET = {"None", "[]", "{}", "False"}
_DEFAULTS = {
    **dict.fromkeys(("n", "top_p", "repetition_penalty"), ("1", "1.0")),
    **dict.fromkeys(("min_p", "min_tokens", "presence_penalty", "frequency_penalty"), ("0", "0.0")),
    "top_k": ("0", "-1"),
}
# These only change the reply's text. A generated request sets ignore_eos itself, to reach its length.
_IGNORED = {"skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "ignore_eos"}


def request_of(reported: Reported, sent: FoundRequest | None) -> tuple[dict[str, Any], list[str]]:
    """Return the `request` block that a dump stands for, and notes on what it lacks.

    If the paste has a request of its own, that is used instead, and the notes name what only the dump has.
    """
    first, *others = [_not_default(each) for each in reported.sampling] or [{}]
    if sent or not reported.lengths:
        given = sent.request | sent.request.get("extra_body", {}) if sent else {}
        lacking = [name for each in (first, *others) for name in each if given.get(name) is None]
        return {}, _note("the request that was imported does not set", [n for n in lacking if n != "max_tokens"])
    numbers = {name: _number(text) for name, text in first.items() if _NUMBER.fullmatch(text)}
    extra = {name: value for name, value in numbers.items() if name in _CARRIED}
    asked = numbers.get("max_tokens", 0)
    request: dict[str, Any] = {"max_tokens": _reply_length(int(asked), int(extra.get("min_tokens", 0)), reported)}
    if (temperature := extra.pop("temperature", 0)) > 0:
        request["temperature"] = temperature
    request |= {"extra_body": extra} if extra else {}
    notes = _note("these cannot be carried over", [n for n in first if n not in {*extra, "temperature", "max_tokens"}])
    if asked and asked != request["max_tokens"]:
        notes.append(f"of the scheduler's dump, max_tokens {asked}; the request gets {request['max_tokens']}")
    differing = [name for each in others for name in each | first if each.get(name) != first.get(name)]
    return request, notes + _note("the first request was imported, and others differ in", differing)


def _reply_length(asked: int, least: int, reported: Reported) -> int:
    """Return the dump's max_tokens if it is small. Always go past the point at which the engine died."""
    if 0 < asked <= _MOST_TOKENS and asked > reported.generated:
        return asked
    return max(reported.generated + _BEYOND, least)


def _not_default(params: dict[str, str]) -> dict[str, str]:
    return {
        name: text
        for name, text in params.items()
        if name not in _IGNORED and text not in _UNSET and text not in _DEFAULTS.get(name, ())
    }


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _note(what: str, names: list[str]) -> list[str]:
    return (
        [f"of the SamplingParams in the scheduler's dump, {what}: {', '.join(dict.fromkeys(names))}"] if names else []
    )
