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
    """Convert the body of a request to `api`, which is completions, chat or embeddings.

    A field that the body lacks gets the API's default, and not crashladder's, since that is what the reporter sent.
    """
    found = FoundRequest(line, model=body.get("model"))
    given = {name: value for name, value in body.items() if name not in _DROPPED and value is not None}
    _take_prompt(found, api, given.pop({"chat": "messages", "embeddings": "input"}.get(api, "prompt"), UNKNOWN))
    if unknown := [name for name, value in given.items() if not is_all_known(value)]:
        names = ", ".join("its further arguments" if name == MORE else name for name in unknown)
        found.left_out.append(f"of the request on line {line}, {names}: the paste does not give the value")
    given = {name: value for name, value in given.items() if name not in unknown}
    if api != "embeddings":
        tokens = given.pop("max_completion_tokens", given.pop("max_tokens", None))
        if tokens is None and (api == "chat" or body.get("max_tokens", UNKNOWN) is None):
            tokens = _UNLIMITED_TOKENS
            found.cautions.append(f"the request sets no max_tokens, and gets {tokens}; raise it for a long reply")
        elif tokens == 0:
            tokens = 1
            found.cautions.append("the request's max_tokens 0 became 1; only a replay can send 0")
        found.request["max_tokens"] = _COMPLETION_TOKENS if tokens is None else tokens
        defaults = {"temperature": None, "ignore_eos": False, "stream": False}
        found.request |= {name: given.pop(name, default) for name, default in defaults.items()}
    found.request |= {"extra_body": given} if given else {}
    return found


def _take_prompt(found: FoundRequest, api: str, prompt: Any) -> None:
    """Set the prompt or the messages. Several prompts become requests that are sent together."""
    key = "messages" if api == "chat" else "prompt"
    is_batch = (
        isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], list if api == "chat" else str | list)
    )
    if is_batch and UNRESOLVED.fullmatch(str(prompt[0])):  # these may be the token ids of one prompt
        is_batch = False
    prompts = prompt if is_batch else [prompt]
    distinct = list({repr(each): each for each in prompts}.values())
    usable = (
        is_all_known(prompt)
        and all(distinct)
        and len(distinct) <= _MOST_PARTS
        and len(repr(distinct)) <= _LONGEST_LITERAL
    )
    if api == "embeddings" or (api == "chat" and not usable):
        found.request["api"] = api
    if not usable:
        why = "it is too long" if is_all_known(prompt) and all(distinct) else "the paste does not give it"
        found.left_out.append(f"the prompt of the request on line {found.line}, since {why}; one is generated")
    if usable and len(distinct) > 1:
        counts = (prompts.count(each) for each in distinct)
        found.workload["mix"] = [
            {key: each, "concurrency": count} for each, count in zip(distinct, counts, strict=True)
        ]
        return
    found.request |= {key: distinct[0]} if usable else {}
    found.workload |= {"concurrency": len(prompts)} if len(prompts) > 1 else {}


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
