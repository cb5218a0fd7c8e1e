"""Chooses the request of a paste, and proposes what to look for and what to vary."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from harness.importer import captions
from harness.importer.requests import bodies, commands, python
from harness.importer.requests.found import FoundRequest
from harness.importer.text import unquoted
from harness.scenario.schema import Point
from harness.scenario.section import first_cause
from harness.scenario.values import as_list, dig

_RUNGS = (256, 2048, 16384, 131072)
_LIKELY_LIMIT = 4096  # almost every model accepts this many tokens
_PREFERENCE = {"crashes": 0, None: 1, "works": 2}  # by what the paste says of a request
_ERROR = re.compile(r"(?<!except )\b([A-Z]\w{1,40}(?:Error|Exception)): \S")
_MOST_RUNGS = 4
_GUESS = "A proposal. Put rungs on both sides of the length that the report names; max is the longest that fits."


@dataclass(frozen=True)
class Reported:
    """The failure that a paste shows."""

    look_for: dict[str, str] = field(default_factory=dict)
    lengths: tuple[int, ...] = ()  # of each prompt in the step that failed
    generated: int = 0  # the most tokens that one of them had generated
    sampling: tuple[dict[str, str], ...] = ()  # the SamplingParams of each new one, as they are written
    caution: str = ""


def choose(as_pasted: str, tidied: str) -> tuple[FoundRequest | None, list[str]]:
    """Return the request that most likely shows the bug, and a note on each that was left out.

    A prompt keeps its typographic quotes and dashes, so the tidied text is read only if the paste as it is has none.
    """
    for text in dict.fromkeys([as_pasted, tidied]):
        problems: list[str] = []
        plain = "\n".join(unquoted(text.split("\n")))
        read = [*commands.read(plain, problems), *python.read(text, problems)] or list(bodies.read(plain))
        if found := sorted((each for each in read if _is_valid(each, problems)), key=lambda each: each.line):
            lines = text.split("\n")
            claims = {each.line: captions.claim_about(lines, each.line) for each in found}
            best = min(found, key=lambda each: (each.untaken, _PREFERENCE[claims[each.line]]))
            if claims[best.line] == "works":
                best.cautions.append(f"the paste seems to say that the request on line {best.line} works")
            others = (each for each in found if (each.request, each.workload) != (best.request, best.workload))
            return best, problems + [_passed_over(each, best) for each in others]
    return None, problems


def _passed_over(other: FoundRequest, chosen: FoundRequest) -> str:
    """Return the note which says that another request of the paste was not imported."""
    if other.line == chosen.line:
        return f"the other requests that line {chosen.line} sends; the first was imported"
    return f"the request on line {other.line}; line {chosen.line} was imported"


def address_adapter(found: FoundRequest, lora_modules: Any) -> None:
    """Keep the model that a request names if it is one of the launch's LoRA adapters, as NAME=PATH or as JSON."""
    names = [dig(each, "name") or str(each).partition("=")[0] for each in as_list(lora_modules or [])]
    if found.model in names:
        found.request["extra_body"] = found.request.get("extra_body", {}) | {"model": found.model}


def _is_valid(found: FoundRequest, problems: list[str]) -> bool:
    """Return True if a scenario can hold the request. If it cannot, add the reason to `problems`."""
    try:
        Point.model_validate({"server": {"model": "m"}, "request": found.request, "workload": found.workload})
    except ValidationError as error:
        problems.append(f"the request on line {found.line}, since it is not valid: {first_cause(error)}")
        return False
    return True


def failure_cautions(reported: Reported, text: str) -> list[str]:
    """Return the caution on the paste's failure, or one that says that it names an error which is not looked for."""
    if reported.caution:
        return [reported.caution]
    error = _ERROR.search(text)
    if reported.look_for or not error:
        return []
    line = text.count("\n", 0, error.start()) + 1
    return [f"the {error[1]} on line {line} does not say where vLLM failed, so any failure counts; set look_for"]


def blocks(
    found: FoundRequest | None, dumped: dict[str, Any], reported: Reported, limit: Any
) -> list[tuple[str, dict[str, Any]]]:
    """Return the blocks of a scenario after `server`, each with a comment.

    `dumped` is the request by the scheduler's dump, for when none was found. `limit` is the server's max_model_len.
    """
    request, workload = (found.request, found.workload) if found else ({}, {})
    source = (
        f"From line {found.line} of the paste." if found else "As in the step that failed, by the scheduler's dump."
    )
    if not found and reported.lengths:
        request = dumped
        workload = {"concurrency": len(reported.lengths)} if len(reported.lengths) > 1 else {}
    parts = [
        (source, {name: block for name, block in (("request", request), ("workload", workload)) if block}),
        ("The failure that the paste shows. Any other is reported apart.", {"look_for": reported.look_for}),
        _ladder(found, reported, limit if isinstance(limit, int) else _LIKELY_LIMIT),
    ]
    return [(comment, part) for comment, part in parts if any(part.values())]


def _ladder(found: FoundRequest | None, reported: Reported, limit: int) -> tuple[str, dict[str, Any]]:
    """Return a ladder that includes what the reporter sent. One literal request has none, and is only reproduced."""
    most = found.workload.get("concurrency", 1) if found else 1
    if most > 1:
        return "From one request at a time to the reporter's load.", {"ladder": {"concurrency": [1, most]}}
    if found and found.is_literal:
        return "", {}
    given = found.request.get("prompt_tokens") if found else None
    if isinstance(given, dict):
        return "", {}
    if lengths := sorted({given} if given else set(reported.lengths))[-_MOST_RUNGS:]:
        lower = [min(lengths[0] // 4, _RUNGS[0])] if lengths[0] >= 4 else []
        return "The lengths that the paste shows, and one below them.", {"ladder": {"prompt_tokens": lower + lengths}}
    rungs = [rung for rung in _RUNGS if rung <= limit // 2] or [max(1, limit // 4)]
    return _GUESS, {"ladder": {"prompt_tokens": [*rungs, "max"]}}
