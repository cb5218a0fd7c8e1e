"""A request that was found in a paste, and the conversion of a request's body into one."""

import re
from dataclasses import dataclass, field
from typing import Any

from harness.importer.launch import UNRESOLVED, unresolved
from harness.importer.python.scope import MORE, is_all_known

UNKNOWN = unresolved()
MANY_TIMES = "the code may send its request many times; set workload to match"

_COMPLETION_TOKENS = 16  # vLLM's default; a chat request has none
_UNLIMITED_TOKENS = 256  # in place of "as many as fit"
_MOST_PARTS = 16
_LONGEST_LITERAL = 200_000  # characters
_OTHER_ROUTE = re.compile(r"/(?:v\d/)?(?:responses|messages|rerank|score|pooling|classify|audio/\w+)/?$")
_CONTROL_ROUTE = re.compile(r"/(?:sleep|wake_up|pause|resume|reset_\w+_cache|(?:un)?load_lora_adapter|collective_rpc)$")
# crashladder sets these itself, or they only configure a client.
_DROPPED = {"model", "stream_options", "timeout", "extra_headers", "extra_query"}


@dataclass
class FoundRequest:
    """The `request` and `workload` blocks for one piece of a paste, with notes for the user."""

    line: int
    request: dict[str, Any] = field(default_factory=dict)
    workload: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    model: Any = None  # that it names, which may be a LoRA adapter
    untaken: bool = False  # it is in a branch that the script's defaults do not take

    @property
    def is_literal(self) -> bool:
        """Return True if the paste gives the prompt itself."""
        return bool({"prompt", "messages"} & self.request.keys() or self.workload.get("mix"))


def from_body(line: int, api: str, body: dict[str, Any]) -> FoundRequest:
    """Convert the JSON body of a request on `line` of a paste into a scenario's `request` and `workload` blocks.

    `api` is completions, chat or embeddings. A field that the body lacks gets the API's default, and not crashladder's,
    since that is what the reporter sent. Fields with no key of their own go under `extra_body`.
    """
    found = FoundRequest(line, model=body.get("model"))
    fields = {name: value for name, value in body.items() if name not in _DROPPED and value is not None}
    prompt_key = {"chat": "messages", "embeddings": "input"}.get(api, "prompt")
    _take_prompt(found, api, fields.pop(prompt_key, UNKNOWN))
    _remove_unknown(fields, found)
    if api != "embeddings":
        max_tokens = fields.pop("max_completion_tokens", fields.pop("max_tokens", None))
        is_null = "max_tokens" in body and body["max_tokens"] is None
        _set_max_tokens(found, max_tokens, unlimited_if_unset=api == "chat" or is_null)
        defaults = {"temperature": None, "ignore_eos": False, "stream": False}
        found.request |= {name: fields.pop(name, default) for name, default in defaults.items()}
    if fields:
        found.request["extra_body"] = fields
    return found


def _remove_unknown(fields: dict[str, Any], found: FoundRequest) -> None:
    """Remove the fields of a body whose values the paste does not give, and note them in `found`."""
    unknown = [name for name, value in fields.items() if not is_all_known(value)]
    for name in unknown:
        del fields[name]
    if unknown:
        names = ", ".join("its further arguments" if name == MORE else name for name in unknown)
        found.left_out.append(f"of the request on line {found.line}, {names}: the paste does not give the value")


def _set_max_tokens(found: FoundRequest, asked: Any, unlimited_if_unset: bool) -> None:
    """Set the max_tokens of the scenario's request to `asked`, the pasted value, which is None if there is none.

    `unlimited_if_unset` says that the server would then generate without a limit. A scenario can send neither that nor
    0, so these are replaced, with a caution.
    """
    if asked is None and unlimited_if_unset:
        tokens = _UNLIMITED_TOKENS
        found.cautions.append(f"the request sets no max_tokens, and gets {tokens}; raise it for a long reply")
    elif asked is None:
        tokens = _COMPLETION_TOKENS
    elif asked == 0:
        tokens = 1
        found.cautions.append("the request's max_tokens 0 became 1; only a replay can send 0")
    else:
        tokens = asked
    found.request["max_tokens"] = tokens


def _take_prompt(found: FoundRequest, api: str, prompt: Any) -> None:
    """Put a pasted body's prompt, or its chat messages, into the scenario's blocks in `found`.

    A batch of prompts becomes that many concurrent requests, in a `mix` if they differ. A prompt that is unknown or too
    long is left out with a note, and the scenario generates one.
    """
    key = "messages" if api == "chat" else "prompt"
    prompts = prompt if _is_batch(prompt, api) else [prompt]
    distinct = list({repr(each): each for each in prompts}.values())
    why_unusable = _why_unusable(distinct)
    if api == "embeddings" or (api == "chat" and why_unusable):  # otherwise `prompt` or `messages` implies the API
        found.request["api"] = api
    if why_unusable:
        found.left_out.append(f"the prompt of the request on line {found.line}, since {why_unusable}; one is generated")
    elif len(distinct) == 1:
        found.request[key] = distinct[0]
    else:
        found.workload["mix"] = [{key: each, "concurrency": prompts.count(each)} for each in distinct]
        return
    if len(prompts) > 1:
        found.workload["concurrency"] = len(prompts)


def _is_batch(prompt: Any, api: str) -> bool:
    """Return True if a body's prompt is a list of prompts, and not one list of messages or of token ids."""
    if not (isinstance(prompt, list) and prompt):
        return False
    if UNRESOLVED.fullmatch(str(prompt[0])):  # this may be a token id
        return False
    return isinstance(prompt[0], list if api == "chat" else str | list)


def _why_unusable(prompts: list[Any]) -> str | None:
    """Return why these prompts cannot be written into a scenario, or None if they can."""
    if not (all(prompts) and is_all_known(prompts)):
        return "the paste does not give it"
    if len(prompts) > _MOST_PARTS or len(repr(prompts)) > _LONGEST_LITERAL:
        return "it is too long"
    return None


def api_among(urls: list[str]) -> str | None:
    """Return the first API that one of the URLs names: chat, completions or embeddings. Return None if none does.

    Raise ValueError instead of that if one names a route of vLLM that a scenario cannot send to, such as /rerank.
    """
    for url in urls:
        if api := api_of(url):
            return api
    for url in urls:
        refuse_other_route(url)
    return None


def refuse_other_route(url: str) -> None:
    """Raise ValueError if a URL names a route that runs or changes the model, and that `request` cannot use."""
    if route := _OTHER_ROUTE.search(url):
        raise ValueError(f"only a replay can send to {route[0]}")
    if route := _CONTROL_ROUTE.search(url.partition("?")[0]):
        raise ValueError(f"a scenario's request cannot call {route[0]}")


def api_of(url: str) -> str | None:
    """Return the API that a URL or a client's method names, or None for any other."""
    endings = {"chat/completions": "chat", "completions": "completions", "embeddings": "embeddings"}
    return next((api for ending, api in endings.items() if url.partition("?")[0].rstrip("/").endswith(ending)), None)
