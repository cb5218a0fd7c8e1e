"""The conversion of a point's request, workload and checks into the plain data that `harness.probe.traffic` sends."""

from collections.abc import Mapping
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any

from harness.base.errors import ScenarioError
from harness.probe.traffic import Data
from harness.probe.traffic.captured import read_captured
from harness.probe.traffic.texts import source_text
from harness.scenario.input_files import all_leaves
from harness.scenario.lengths import Lengths
from harness.scenario.schema import Point, Scenario
from harness.scenario.speculative import always_drafts
from harness.scenario.workload import BUILT_IN_TEXTS, Checks, Request, Workload, leaves, only_waits, parts_of

_TOKENS_PER_CHARACTER = 0.5  # of literal messages; an overestimate
_ALTERNATIVES = 5  # how many of the likeliest tokens the control reports at each position


def probe_of(point: Point, seed: int, reference: Mapping[str, Any] | None = None) -> Data:
    """Describe one probe of a point as plain data.

    If the point compares its output with a control and no `reference` is given, the probe is that control.
    """
    checks, sending = point.checks, list(leaves(point.request, point.workload))
    shared = max(min(_shared_length(request), _shortest(request)) for request, _ in sending)
    wants = {
        "shared": 0 if point.server.prefix_caching is False else shared,
        "always_drafts": always_drafts(point.server.draft),
        "script": any(workload.script for _, workload in sending),
        "script_passes": checks.script,
        "degenerate": checks.degenerate,
        "min_acceptance": checks.min_acceptance if point.server.draft else None,
        "control": checks.control,
    }
    part = _part(point, point.request, point.workload, "", is_control=checks.control and reference is None)
    # The control's output is reused for every probe of a point, so they must all have the same seed.
    return {"part": part, "seed": 0 if checks.control else seed, "wants": wants, "reference": reference}


def is_plain(point: Point) -> bool:
    """Return True if the point sends one streamed request of token ids or literal messages, with no checks."""
    basics = {"prompt_tokens", "messages", "max_tokens", "temperature", "ignore_eos", "extra_body"}
    unusual = point.request.model_dump(exclude_defaults=True).keys() - basics
    return (
        not unusual
        and _drawn(point.request) is None
        and point.workload.is_one_request
        and not point.checks.model_dump(exclude_defaults=True)
    )


def shows_a_prefill(point: Point) -> bool:
    """Return True if the time to the point's first token measures one whole prefill of its prompt length."""
    request, workload = point.request, point.workload
    other = workload.steps or workload.mix or workload.replay or workload.script
    return not (other or _shared_length(request) or _drawn(request) or request.turns > 1)


def prefill_load(point: Point, limit: int | None) -> list[tuple[int, int]]:
    """Return each part's longest prompt, up to `limit` tokens, and how many such prompts can be waiting at once."""
    found = []
    for request, workload in leaves(point.request, point.workload):
        length = request.longest or ceil(len(str(request.messages or request.prompt)) * _TOKENS_PER_CHARACTER)
        length += (request.turns - 1) * (request.turn_tokens + request.max_tokens)
        if workload.replay:
            length = limit or length
            with suppress(OSError):
                length = Path(workload.replay).stat().st_size  # no token is shorter than a byte
        found.append((min(length, limit or length), workload.concurrency))
    return found


def _part(point: Point, request: Request, workload: Workload, name: str, *, is_control: bool) -> Data:
    """Describe a workload and the parts inside it. `name` starts the name of each of its requests."""
    if given := workload.steps or workload.mix:
        inner = [
            {"idle": blocks[1].idle, "steps": []}
            if only_waits(part)
            else _part(point, *blocks, f"{name}{index}:", is_control=is_control)
            for index, (part, blocks) in enumerate(zip(given, parts_of(request, workload), strict=True))
        ]
        return {"idle": workload.idle, "steps" if workload.steps else "mix": inner}
    return workload.model_dump(mode="json", exclude={"steps", "mix"}) | {
        "name": name,
        "requests": workload.total,
        "captured": None,
        "path": [f"{point.server.venv}/bin"] if point.server.venv and workload.script else [],
        "shape": _shape(point, request, is_control=is_control),
    }


def _shape(point: Point, request: Request, *, is_control: bool) -> Data:
    """Describe how to build a request: the settings of its prompt, and the other fields of its `body`."""
    checks = point.checks
    default_text = "natural" if checks.needle or checks.degenerate or checks.min_acceptance else "synthetic"
    copied = {"messages", "prompt", "prefixes", "turns", "turn_tokens", "hang_up_after"}
    return request.model_dump(mode="json", include=copied) | {
        "api": _api(request),
        "length": request.longest,
        "lengths": _drawn(request),
        "text": request.text or default_text,
        "ask": request.ask and f"\n\n{request.ask}",
        "shared": _shared_length(request),
        "needle": checks.needle_depth if checks.needle and request.longest == _longest_prompt(point) else None,
        "body": _body(request, checks, is_control=is_control),
    }


def _drawn(request: Request) -> list[int | str] | None:
    """Return the least and the most tokens of a prompt whose length is drawn, and None for any other."""
    given = request.prompt_tokens
    return [given.min, given.max] if isinstance(given, Lengths) else None


def _shortest(request: Request) -> int:
    """Return the fewest tokens that a prompt has, or 1 if that is not known."""
    least = drawn[0] if (drawn := _drawn(request)) else request.length
    return least if isinstance(least, int) else 1


def _api(request: Request) -> str:
    """Return the API that a request goes to. Unless it names one, that is chat for messages and turns."""
    return request.api or ("chat" if request.messages or request.turns > 1 else "completions")


def _body(request: Request, checks: Checks, *, is_control: bool) -> Data:
    """Return the fields of a request's body, except for its model and its prompt."""
    if request.api == "embeddings":
        return dict(request.extra_body)
    # Any model generates nonsense past its end of text, and the check for degenerate output would blame vLLM.
    body: Data = {"max_tokens": request.max_tokens, "ignore_eos": not (request.ends_by_itself or checks.degenerate)}
    if request.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    if request.temperature is not None:
        body["temperature"] = request.temperature
    body |= request.extra_body
    if checks.control:
        body["return_token_ids"] = True
    if is_control:
        chat = _api(request) == "chat"
        wanted = {"logprobs": True, "top_logprobs": _ALTERNATIVES} if chat else {"logprobs": _ALTERNATIVES}
        body |= wanted | {"return_tokens_as_token_ids": True}
    return body


def _shared_length(request: Request) -> int:
    """Return how many tokens at the start of the prompt are shared with other requests."""
    return (request.length or 1) if request.repeat_prompt else request.shared_prefix


def _longest_prompt(point: Point) -> int:
    """Return the length of the point's longest generated prompt whose reply is read to its end."""
    sending = leaves(point.request, point.workload)
    read = (r for r, workload in sending if r.hang_up_after is None and not (workload.replay or workload.script))
    return max(request.longest or 0 for request in read)


def require_readable(scenario: Scenario) -> None:
    """Raise ScenarioError for a bad text or replay file, or a check with nothing to read, before a boot is spent."""
    sending = list(all_leaves(scenario))
    checks = scenario.checks
    if (checks.needle or checks.degenerate or checks.control) and any(not r.generated for r, _ in sending):
        raise ScenarioError("checks: needle, degenerate and control read generated text, and an embedding has none")
    texts = {request.text for request, _ in sending} - {None, *BUILT_IN_TEXTS}
    try:
        for file in texts:
            if not source_text(str(file), 0).strip():
                raise ValueError(f"{file} has no text")
        for file, only in {(workload.replay, workload.only) for _, workload in sending if workload.replay}:
            if missing := set(only) - set(read_captured(file)):
                raise ValueError(f"{file} has no request on line {min(missing)}")
    except OSError as error:
        advice = "; text is synthetic, natural or a file" if error.filename in texts else ""
        raise ScenarioError(f"{error.filename}: {error.strerror}{advice}") from None
    except ValueError as error:
        raise ScenarioError(str(error)) from None
