"""Reads requests from Python code, which is parsed and never run: the OpenAI client, `requests`, and `LLM.generate`."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from harness.base.errors import UsageError
from harness.importer.launch import Paste
from harness.importer.python import statements
from harness.importer.python.scope import Scope, name_of
from harness.importer.python.walker import Walker, walk
from harness.importer.requests.found import (
    MANY_TIMES,
    UNKNOWN,
    FoundRequest,
    api_among,
    api_of,
    from_body,
    refuse_other_route,
)
from harness.importer.text import Block, blocks

_SENDS = re.compile(
    r"\.(?:(?:completions|embeddings|responses)\.(?:create|parse)|post|generate|chat|embed|score|classify|beam_search)\(|\burlopen\("
    r"|\.(?:request|stream)\(.POST|(?<![=\w])SamplingParams\("
)
_STARTS_A_CALL = re.compile(r"\s*+(?:\w++ ?= ?)?(?:await )?[\w.]*(?:\.(?:create|parse|post|generate)|SamplingParams)\(")
_MAKES_AN_ENGINE = re.compile(
    r"(?m)^[ \t>]*+([\w.]++)(?:: ?\w++)? ?= ?(?:\w+\.)?(?:Async)?LLM(?:Engine)?(?:\.from_\w+)?\("
)
_ONLY_READS = re.compile(r"\.(?:get_|is_|has_)|tokenizer|config\.")
_MOST_ENGINES = 8
_OVER_HTTP = {"post", "request", "stream", "Request"}
_OFFLINE = {"generate": ("completions", "prompt"), "chat": ("chat", "messages"), "embed": ("embeddings", "input")}
_PROMPT_KEYS = ("prompts", "prompt", "inputs", "messages", "prompt_token_ids")
# What SamplingParams has unless it is told otherwise. A server would take its defaults from the model.
_OFFLINE_DEFAULTS = {"temperature": 1.0, "max_tokens": 16}
_NOT_OF_THE_REQUEST = ("sampling_params", "use_tqdm", "request_id")
_LONGEST_VALUE = 400_000  # characters
_BUDGET = 1_500_000  # enough to pass the longest value around some dozens of times
_CONCURRENT = re.compile(r"\b(?:gather|ThreadPoolExecutor|Thread|create_task|Pool)\(")


def read(text: str, problems: list[str]) -> list[FoundRequest]:
    """Return the request of each call. Add to `problems` each call that sends one and cannot be read."""
    is_offline = "LLM" in text or "SamplingParams" in text
    engines = list(dict.fromkeys(_MAKES_AN_ENGINE.findall(text)))[:_MOST_ENGINES]
    # A function that is passed the engine usually calls it `llm`.
    names = "|".join(map(re.escape, [*engines, "llm"]))
    of_engine = re.compile(rf"(?<![\w./])(?:{names})\.[\w.]++\(") if engines else None
    code = _code_blocks(text, [_SENDS, *filter(None, [of_engine])])
    calls = _Calls(problems, is_offline, of_engine)
    paste = Paste(budget=_BUDGET)
    try:
        program = statements.parse(code, paste)
        walk(program.statements, Scope(paste, _LONGEST_VALUE), calls.visit)
    except (UsageError, RecursionError):
        problems.append("any request in the Python code, since there is too much of it to follow")
        return []
    problems += [
        f"the request on line {number}, since that is not valid Python"
        for number, line in program.damaged.items()
        if _STARTS_A_CALL.match(line)
    ]
    found = calls.sent or calls.unsent[-1:]
    if any(statements.mentions(block, _CONCURRENT) for block in code):
        for each in found:
            each.cautions.append(MANY_TIMES)
    return found


def _code_blocks(text: str, cues: list[re.Pattern[str]]) -> list[Block]:
    """Return the blocks that have one of the cues, and those that may set their variables."""
    every = list(blocks(text))
    wanted: dict[int, Block] = {}
    for at, block in enumerate(every):
        if any(statements.mentions(block, cue) for cue in cues):
            wanted |= {each.line: each for each in (*statements.setup_among(every[:at]), block)}
    return [wanted[line] for line in sorted(wanted)]


@dataclass
class _Calls:
    """Collects the requests among the calls of a script."""

    problems: list[str]
    is_offline: bool
    of_engine: re.Pattern[str] | None  # matches the start of a call of an offline engine's method
    sent: list[FoundRequest] = field(default_factory=list)
    unsent: list[FoundRequest] = field(default_factory=list)  # SamplingParams, for when no call that uses them is read

    def visit(self, call: ast.Call, walker: Walker) -> None:
        """Record the request of a call, if it sends one. Name any other call that may change the engine."""
        if name_of(call.func) == "SamplingParams":
            self.unsent.append(_offline_request(call.lineno, "generate", {"sampling_params": walker.scope.value(call)}))
            return
        try:
            found = self._request_of(call, walker.scope)
        except ValueError as error:
            self.problems.append(f"the request on line {call.lineno}, since {error}")
            return
        if found:
            found.untaken = walker.untaken
            if walker.repeated:
                found.cautions.append(MANY_TIMES)
            self.sent.append(found)
        elif self.of_engine and not walker.untaken:
            called = f"{ast.unparse(call.func)}("
            if self.of_engine.fullmatch(called) and not _ONLY_READS.search(called):
                self.problems.append(f"the call {called}) on line {call.lineno}; the scenario only sends requests")

    def _request_of(self, call: ast.Call, scope: Scope) -> FoundRequest | None:
        """Return the request that a call sends, or None if it sends none. Raise ValueError if it cannot be read."""
        method = name_of(call.func)
        if method in _OVER_HTTP:
            return _http_request(call, scope)
        if not isinstance(call.func, ast.Attribute):
            return None
        if method in {"create", "parse"}:
            return _client_request(call, "/" + ast.unparse(call.func.value).replace(".", "/"), scope)
        if self.is_offline and method in {"score", "classify", "beam_search"}:
            raise ValueError(f"a scenario's request cannot stand for LLM.{method}")
        if self.is_offline and method in _OFFLINE:
            given = dict(zip(("prompts", "sampling_params"), map(scope.value, call.args), strict=False))
            given |= scope.keywords(call)
            if given.keys() & _PROMPT_KEYS and "max_new_tokens" not in given:  # or else it is another library's
                return _offline_request(call.lineno, method, given)
        return None


def _client_request(call: ast.Call, route: str, scope: Scope) -> FoundRequest | None:
    """Return the request of a call of the OpenAI client. `route` has the names before its method, as a path."""
    if not (api := api_of(route)):
        refuse_other_route(route)
        return None
    body = scope.keywords(call)
    extra = body.pop("extra_body", None)
    return from_body(call.lineno, api, body | (extra if isinstance(extra, dict) else {"extra_body": extra}))


def _http_request(call: ast.Call, scope: Scope) -> FoundRequest | None:
    """Return the request of a call of an HTTP library, such as `requests.post`."""
    given = scope.keywords(call)
    placed = list(map(scope.value, call.args))
    urls = [each for each in (*placed, given.get("url")) if isinstance(each, str)]
    body = given.get("json", given.get("data", next((each for each in placed if isinstance(each, dict)), None)))
    api = api_among(urls)
    if not isinstance(body, dict):
        if api:
            raise ValueError("its body is not in the paste")
        return None
    if api:
        return from_body(call.lineno, api, body)
    if body.keys() & {"messages", "prompt"}:
        return from_body(call.lineno, "chat" if "messages" in body else "completions", body)
    return None


def _offline_request(line: int, method: str, given: dict[str, Any]) -> FoundRequest:
    """Return the request that a server would get in place of a call of a method of `LLM` with these arguments."""
    api, key = _OFFLINE[method]
    prompts = next((given[name] for name in _PROMPT_KEYS if given.get(name)), UNKNOWN)
    body = _sampling_fields(given.get("sampling_params") or {})
    others = {name: given[name] for name in given if name not in {*_PROMPT_KEYS, *_NOT_OF_THE_REQUEST}}
    body |= others if api == "chat" else dict.fromkeys(others, UNKNOWN)
    defaults = {} if api == "embeddings" else _OFFLINE_DEFAULTS
    return from_body(line, api, defaults | body | {key: prompts if api == "chat" else _plain(prompts)})


def _sampling_fields(sampling: Any) -> dict[str, Any]:
    """Return the fields of a body that stand for a call's SamplingParams, or for a list of equal ones."""
    if isinstance(sampling, list) and all(each == sampling[0] for each in sampling):
        sampling = sampling[0]
    if not isinstance(sampling, dict):
        return {"sampling_params": UNKNOWN}
    fields = dict(sampling)
    if "guided_decoding" in fields:  # the older name, which a server ignores
        fields["structured_outputs"] = fields.pop("guided_decoding")
    return fields


def _plain(prompts: Any) -> Any:
    """Return prompts as text or token ids, where they are given as vLLM's TextPrompt or TokensPrompt."""
    if isinstance(prompts, dict):
        return next(iter(prompts.values())) if prompts.keys() in ({"prompt"}, {"prompt_token_ids"}) else UNKNOWN
    return list(map(_plain, prompts)) if isinstance(prompts, list) else prompts
