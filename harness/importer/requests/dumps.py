"""Makes a request from the SamplingParams in a scheduler dump, and names those that are not carried over."""

import re
from typing import Any

from harness.importer.requests.choose import Reported
from harness.importer.requests.found import FoundRequest

_BEYOND = 16  # tokens to generate past the point at which the reporter's engine died
_MOST_TOKENS = 1024  # a larger max_tokens is usually the server's "as many as fit", and makes every probe slow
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
    dumped = [_not_default(params) for params in reported.sampling]
    if sent or not reported.lengths:
        return {}, _note("the request that was imported does not set", _not_set_by(sent, dumped))
    first, *others = dumped or [{}]
    request, notes = _from_params(first, reported)
    differing = [name for other in others for name in other | first if other.get(name) != first.get(name)]
    return request, notes + _note("the first request was imported, and others differ in", differing)


def _not_set_by(sent: FoundRequest | None, dumped: list[dict[str, str]]) -> list[str]:
    """Return the names of the dumped SamplingParams, except max_tokens, that the paste's own request does not set."""
    given = sent.request | sent.request.get("extra_body", {}) if sent else {}
    names = [name for params in dumped for name in params]
    return [name for name in names if name != "max_tokens" and given.get(name) is None]


def _from_params(params: dict[str, str], reported: Reported) -> tuple[dict[str, Any], list[str]]:
    """Return the `request` block for one request's SamplingParams, and notes on those that it lacks or changes."""
    numbers = {name: _number(text) for name, text in params.items() if _NUMBER.fullmatch(text)}
    extra = {name: value for name, value in numbers.items() if name in _CARRIED}
    asked = numbers.get("max_tokens", 0)
    request: dict[str, Any] = {"max_tokens": _reply_length(int(asked), int(extra.get("min_tokens", 0)), reported)}
    temperature = extra.pop("temperature", 0)
    if temperature > 0:
        request["temperature"] = temperature
    if extra:
        request["extra_body"] = extra
    carried = {*extra, "temperature", "max_tokens"}
    notes = _note("these cannot be carried over", [name for name in params if name not in carried])
    if asked and asked != request["max_tokens"]:
        notes.append(f"of the scheduler's dump, max_tokens {asked}; the request gets {request['max_tokens']}")
    return request, notes


def _reply_length(asked: int, least: int, reported: Reported) -> int:
    """Return the dump's max_tokens if it is small. Always go past the point at which the engine died."""
    if 0 < asked <= _MOST_TOKENS and asked > reported.generated:
        return asked
    return max(reported.generated + _BEYOND, least)


def _not_default(params: dict[str, str]) -> dict[str, str]:
    """Return the SamplingParams that differ from vLLM's defaults and change what the engine does."""
    return {
        name: text
        for name, text in params.items()
        if name not in _IGNORED and text not in _UNSET and text not in _DEFAULTS.get(name, ())
    }


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _note(what: str, names: list[str]) -> list[str]:
    """Return one note that says `what` of the SamplingParams with these names, or none if there are no names."""
    if not names:
        return []
    return [f"of the SamplingParams in the scheduler's dump, {what}: {', '.join(dict.fromkeys(names))}"]
