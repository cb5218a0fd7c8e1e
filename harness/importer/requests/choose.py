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

_DEFAULT_RUNGS = (256, 2048, 16384, 131072)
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
    """Return the request in a paste that most likely shows the bug, or None, and notes on those that are left out.

    Requests come from shell commands and Python code, or else from bare JSON. `tidied` is the paste with its
    typographic quotes and dashes made plain. That would change a prompt, so it is read only if `as_pasted` has no valid
    request.
    """
    for text in dict.fromkeys([as_pasted, tidied]):
        problems: list[str] = []
        without_quote_marks = "\n".join(unquoted(text.split("\n")))
        candidates = [*commands.read(without_quote_marks, problems), *python.read(text, problems)] or list(
            bodies.read(without_quote_marks)
        )
        if valid := sorted((each for each in candidates if _is_valid(each, problems)), key=lambda each: each.line):
            lines = text.split("\n")
            claims = {each.line: captions.claim_about(lines, each.line) for each in valid}
            # Prefer one in a branch that is taken, then one that is said to crash, then the first.
            best = min(valid, key=lambda each: (each.untaken, _PREFERENCE[claims[each.line]]))
            if claims[best.line] == "works":
                best.cautions.append(f"the paste seems to say that the request on line {best.line} works")
            others = (each for each in valid if (each.request, each.workload) != (best.request, best.workload))
            return best, problems + [_passed_over(each, best) for each in others]
    return None, problems


def _passed_over(other: FoundRequest, chosen: FoundRequest) -> str:
    """Return the note which says that another request of the paste was not imported."""
    if other.line == chosen.line:
        return f"the other requests that line {chosen.line} sends; the first was imported"
    return f"the request on line {other.line}; line {chosen.line} was imported"


def address_adapter(found: FoundRequest, lora_modules: Any) -> None:
    """Make a pasted request name its model, if that is one of the launch's LoRA adapters.

    `lora_modules` is the value of --lora-modules, in which each adapter is NAME=PATH or a mapping.
    """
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
    """Return at most one caution about the failure that a paste shows.

    That is the caution that `reported` comes with. Without one, warn if `text` names an error that has given the
    scenario no `look_for`, since any failure will then count.
    """
    if reported.caution:
        return [reported.caution]
    error = _ERROR.search(text)
    if reported.look_for or not error:
        return []
    line = text.count("\n", 0, error.start()) + 1
    return [f"the {error[1]} on line {line} does not say where vLLM failed, so any failure counts; set look_for"]


def blocks(
    pasted: FoundRequest | None, request_from_dump: dict[str, Any], reported: Reported, max_model_len: Any
) -> list[tuple[str, dict[str, Any]]]:
    """Return (YAML comment, block) for each part of an imported scenario after `server`. Empty parts are left out.

    They are the request with its workload, `look_for`, and the ladder. `pasted` is the paste's own request. If there is
    none, `request_from_dump` is used, which was made from the scheduler's dump of the `reported` failure.
    """
    request, workload = (pasted.request, pasted.workload) if pasted else ({}, {})
    request_comment = (
        f"From line {pasted.line} of the paste." if pasted else "As in the step that failed, by the scheduler's dump."
    )
    if not pasted and reported.lengths:
        request = request_from_dump
        workload = {"concurrency": len(reported.lengths)} if len(reported.lengths) > 1 else {}
    parts = [
        (request_comment, {name: block for name, block in (("request", request), ("workload", workload)) if block}),
        ("The failure that the paste shows. Any other is reported apart.", {"look_for": reported.look_for}),
        _ladder(pasted, reported, max_model_len if isinstance(max_model_len, int) else _LIKELY_LIMIT),
    ]
    return [(comment, part) for comment, part in parts if any(part.values())]


def _ladder(pasted: FoundRequest | None, reported: Reported, max_model_len: int) -> tuple[str, dict[str, Any]]:
    """Propose what an imported scenario should vary. Return a YAML comment and the `ladder` block, or both empty.

    Vary the concurrency if the `pasted` request has one. Vary nothing if it has a literal prompt or a range of lengths.
    Otherwise vary the prompt's length, up to the lengths that the paste shows or else over a guess.
    """
    concurrency = pasted.workload.get("concurrency", 1) if pasted else 1
    if concurrency > 1:
        return "From one request at a time to the reporter's load.", {"ladder": {"concurrency": [1, concurrency]}}
    if pasted and pasted.is_literal:
        return "", {}
    prompt_tokens = pasted.request.get("prompt_tokens") if pasted else None
    is_range = isinstance(prompt_tokens, dict)  # with `min` and `max`
    if is_range:
        return "", {}
    if lengths := sorted({prompt_tokens} if prompt_tokens else set(reported.lengths))[-_MOST_RUNGS:]:
        # Add a rung well below them: a quarter of the shortest, and no higher than the lowest default rung.
        shorter_rung = [min(lengths[0] // 4, _DEFAULT_RUNGS[0])] if lengths[0] >= 4 else []
        return "The lengths that the paste shows, and one below them.", {
            "ladder": {"prompt_tokens": shorter_rung + lengths}
        }
    # Keep the default rungs that are well below `max`. If none is, use a quarter of the limit.
    rungs = [rung for rung in _DEFAULT_RUNGS if rung <= max_model_len // 2] or [max(1, max_model_len // 4)]
    return _GUESS, {"ladder": {"prompt_tokens": [*rungs, "max"]}}
