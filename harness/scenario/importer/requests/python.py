"""Reads requests from Python code, which is parsed and never run: the OpenAI client, `requests`, and `LLM.generate`."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from harness.scenario.importer.requests.found import FoundRequest, api_of, from_body
from harness.scenario.importer.values import UNKNOWN, Values, scripts

_SENDS = re.compile(r"\.(?:completions|embeddings)\.(?:create|parse)\(|\.post\(|\.(?:generate|chat|embed)\(")
_OFFLINE = {"generate": ("completions", "prompt"), "chat": ("chat", "messages"), "embed": ("embeddings", "input")}
# What SamplingParams has unless it is told otherwise. A server would take its defaults from the model.
_OFFLINE_DEFAULTS = {"temperature": 1.0, "max_tokens": 16}
_CONCURRENT = re.compile(r"\b(?:gather|ThreadPoolExecutor|Thread|create_task|Pool)\(")


def read(text: str, problems: list[str]) -> Iterator[FoundRequest]:
    """Yield the request of each call. Add to `problems` each piece of code that sends one and cannot be parsed."""
    for first_line, source, tree in scripts(text, _SENDS):
        if tree is None:
            if re.search(r"completions|SamplingParams", source):
                problems.append(f"the request in the code on line {first_line}, since that is not valid Python")
            continue
        values = Values(tree)
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if found := _request_of(call, values, first_line + call.lineno - 1, is_offline="LLM" in source):
                if _CONCURRENT.search(source) or _is_in_loop(call, tree):
                    found.cautions.append("the code may send its request many times; set workload to match")
                yield found


def _request_of(call: ast.Call, values: Values, line: int, *, is_offline: bool) -> FoundRequest | None:
    """Return the request that a call sends, or None if it sends none."""
    if not isinstance(call.func, ast.Attribute):
        return None
    method, owner = call.func.attr, ast.unparse(call.func.value)
    if method in {"create", "parse"} and (api := api_of(owner.replace(".", "/"))):
        body = values.keywords(call)
        extra = body.pop("extra_body", None)
        return from_body(line, api, body | (extra if isinstance(extra, dict) else {"extra_body": extra}))
    if method == "post":
        given = values.keywords(call)
        if not isinstance(posted := given.get("json", given.get("data")), dict):
            return None
        url = values.of(call.args[0]) if call.args else given.get("url")
        guess = "chat" if "messages" in posted else "completions" if "prompt" in posted else None
        api = (api_of(url) if isinstance(url, str) else None) or guess
        return from_body(line, api, posted) if api else None
    return _offline_request(call, values, line, *_OFFLINE[method]) if is_offline and method in _OFFLINE else None


def _offline_request(call: ast.Call, values: Values, line: int, api: str, field: str) -> FoundRequest | None:
    """Return the request that a server would get in place of a call of `LLM`."""
    given = dict(zip(("prompts", "sampling_params"), map(values.of, call.args), strict=False)) | values.keywords(call)
    if given.keys().isdisjoint({"prompts", "messages", "prompt_token_ids"}):
        return None  # another library's `generate`
    prompts = given.pop("prompts", None) or given.pop("messages", None) or given.pop("prompt_token_ids", UNKNOWN)
    sampling = given.pop("sampling_params", None) or {}
    body = {} if api == "embeddings" else _OFFLINE_DEFAULTS | (sampling if isinstance(sampling, dict) else {})
    given.pop("use_tqdm", None)
    others = given if api == "chat" else dict.fromkeys(given, UNKNOWN)
    unread = {} if isinstance(sampling, dict) else {"sampling_params": UNKNOWN}
    return from_body(line, api, body | others | unread | {field: prompts if api == "chat" else _plain(prompts)})


def _plain(prompts: Any) -> Any:
    """Return prompts as text or token ids, where they are given as vLLM's TextPrompt or TokensPrompt."""
    if isinstance(prompts, dict):
        return next(iter(prompts.values())) if prompts.keys() in ({"prompt"}, {"prompt_token_ids"}) else UNKNOWN
    return list(map(_plain, prompts)) if isinstance(prompts, list) else prompts


def _is_in_loop(call: ast.Call, tree: ast.Module) -> bool:
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While | ast.ListComp))
    bodies = (part for loop in loops for part in ([loop.elt] if isinstance(loop, ast.ListComp) else loop.body))
    return any(node is call for part in bodies for node in ast.walk(part))
