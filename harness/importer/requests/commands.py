"""Reads requests from shell commands: `curl`, and `vllm bench`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from harness.importer.flags import is_known
from harness.importer.launch import UNRESOLVED, Command, Load
from harness.importer.requests.found import FoundRequest, api_among, api_of, from_body

_DATA_FLAGS = {"-d", "--data", "--data-raw", "--data-binary", "--json"}
_CURL = {"curl", "curl.exe"}
_CUTS_SHORT = {"timeout", "gtimeout", "watch"}
_USUAL_HEADER = re.compile(r"(?i)content-type|accept|authorization|(?:x-)?api-key")
_USUAL_OPTION = re.compile(
    r"-[sSvNLkfiXowFH]+(?:POST)?|--(?:request|url|location|silent|show-error|verbose|no-buffer|insecure|output|form)"
)
_BENCH_SAMPLING = {"top-p", "top-k", "min-p", "logprobs", "frequency-penalty", "presence-penalty", "repetition-penalty"}
_BENCH_LOAD = (
    "random-input-len",
    "random-output-len",
    "random-prefix-len",
    "num-prompts",
    "max-concurrency",
    "request-rate",
)
# These choose the server, or how results are shown.
_BENCH_IGNORED = re.compile(
    r"model|served-model-name|tokenizer.*|host|port|base-url|trust-remote-code|disable-tqdm|label|metadata"
    r"|save-.*|result-.*|append-result|.*percentile.*|goodput|ready-check-timeout-sec|ignore-eos"
)


def read(commands: list[Command], problems: list[str]) -> Iterator[FoundRequest]:
    """Yield the request that each `curl` or `vllm bench serve` sends. Add to `problems` each that cannot be read."""
    for command in commands:
        words = [part for word in command.words for part in _flag_and_value(word)]
        text = " ".join(words)
        try:
            if re.search(r"vllm bench serve -|benchmark_serving\.py -", text):
                yield replace(_bench(command.line, words), untaken=command.untaken)
            elif "vllm bench throughput -" in text:
                yield replace(_bench(command.line, _as_served(words)), untaken=command.untaken)
            elif _CURL & set(words) and (found := _curl(command, words)):
                found.repeat(_load_of(command))
                if rest := _rest_of(command, words):
                    found.left_out.append(f"of the request on line {command.line}: {', '.join(rest)}")
                yield replace(found, untaken=command.untaken)
        except (ValueError, RecursionError) as error:
            problems.append(f"the request on line {command.line}, since {error}")


def _load_of(command: Command) -> Load:
    """Return how often a curl is sent, by the loops around it and by a program such as xargs that runs it."""
    if command.words[0] not in {"xargs", "parallel", "watch"}:
        return command.load
    jobs = re.search(r" (?:-[Pj]|--max-procs|--jobs)[ =]?([0-9]{1,5})\b", " ".join(command.words).partition(" curl")[0])
    load = command.load if command.load.times != 1 else command.load.repeated(None)
    if jobs:
        return replace(load, at_once=int(jobs[1]) or None)
    return replace(load, at_once=None) if command.words[0] == "parallel" else load


def _rest_of(command: Command, words: list[str]) -> list[str]:
    """Name what a curl command has beside its address and its body: a program around it, options and headers."""
    start = next(at for at, word in enumerate(words) if word in _CURL)
    rest = [f"`{word}`" for word in words[:start] if word in _CUTS_SHORT]
    for flag, value in pairwise([*words[start:], ""]):
        if flag in {"-H", "--header"}:
            name = value.partition(":")[0].strip()
            rest += [] if _USUAL_HEADER.fullmatch(name) else [f"the header {name[:40]}"]
        elif re.fullmatch(r"--?[A-Za-z][\w.-]*", flag) and not (flag in _DATA_FLAGS or _USUAL_OPTION.fullmatch(flag)):
            rest.append(flag if flag.startswith("--") else flag[:2])  # a short option may have its value attached
    return rest + (["`head`, which hangs up"] if re.search(r"\| *head\b", command.source) else [])


def _flag_and_value(word: str) -> list[str]:
    """Split a word such as `--data=x` or `-d{...}` into its flag and its value. Return any other word alone."""
    return re.sub(r"^(--[a-z_-]+)=|^(-d)(?=[{@])", "\\1\\2\0", word).split("\0", 1)


def _curl(command: Command, words: list[str]) -> FoundRequest | None:
    """Return the request of a curl command, or None if it is not for a model. Raise ValueError if it cannot be read."""
    api = api_among([word for word in words if re.fullmatch(r"\S*/[\w/?=&.-]+", word)])
    if api == "transcriptions":
        fields: dict[str, Any] = {}
        for name, _, text in (word.partition("=") for flag, word in pairwise(words) if flag in {"-F", "--form"}):
            fields[name] = [*fields.get(name, ()), text] if name.endswith("[]") else _form_value(text)
        return from_body(command.line, api, fields)
    data = next((word for flag, word in pairwise(words) if flag in _DATA_FLAGS), None)
    data = command.stdin if data in {None, "@-"} else data
    if api is None and not re.search(r'"(?:messages|prompt)"', data or ""):
        return None
    if data is None or data.startswith("@") or UNRESOLVED.match(data):
        raise ValueError("its body is not in the command")
    body = _parse_body(data)
    return from_body(command.line, api or ("chat" if "messages" in body else "completions"), body)


def _form_value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _parse_body(data: str) -> dict[str, Any]:
    """Parse a pasted JSON object, and repair common damage. Raise ValueError if it is still not one."""

    def mended(match: re.Match[str]) -> str:
        """Keep a string, drop a comma before a closing bracket, and quote a variable that stands for a number."""
        return {'"': match[0], ",": ""}.get(match[0][0], f'"{match[0]}"')

    with suppress(json.JSONDecodeError):
        body = json.loads(
            re.sub(rf'(?s)"(?:[^"\\]|\\.)*+"|,\s*+(?=[}}\]])|{UNRESOLVED.pattern}', mended, data), strict=False
        )
        if isinstance(body, dict):
            return body
    raise ValueError("its body is not valid JSON")


def _as_served(words: list[str]) -> list[str]:
    """Return the words of the offline `vllm bench throughput` as those of `vllm bench serve`, without the engine's."""
    return ["--temperature", "1.0", *(word for word in words if not (word[:2] == "--" and is_known(word[2:])))]


def _bench(line: int, words: list[str]) -> FoundRequest:
    """Return the load that a `vllm bench serve` command sends. Like vLLM, take the start of a flag for the flag."""
    flags = {}
    for flag, value in pairwise([*words, "--"]):  # the added word gives the last flag a next word too
        if flag.startswith("--"):
            name = flag[2:].replace("_", "-")
            whole = [each for each in _BENCH_LOAD if each.startswith(name)]
            flags[whole[0] if len(whole) == 1 else name] = value
    return _Benchmark(flags, FoundRequest(line, is_benchmark=True)).read()


@dataclass
class _Benchmark:
    """Fills in `found` from the flags of `vllm bench serve`. A flag is taken out of `flags` when it is read."""

    flags: dict[str, str]
    found: FoundRequest

    def read(self) -> FoundRequest:
        """Convert the flags of `vllm bench serve`, or their defaults, into a scenario's request and workload.

        Each flag is removed from `self.flags` as it is read, and those that remain are noted as left out. If both a
        rate and a concurrency are given, only the concurrency is kept.
        """
        found = self.found
        dataset = self.flags.pop("dataset-name", "random")
        if dataset != "random":
            found.cautions.append(
                f"the benchmark's {dataset} prompts are replaced by generated ones; set their lengths"
            )
        found.request = self._request()
        total = self._take_number("num-prompts", default=1000)
        max_concurrency = self._take_number("max-concurrency")
        rate = self._take_number("request-rate")
        if rate and not max_concurrency:
            found.workload = {"requests": total, "rate": rate}
        else:
            found.workload = {"requests": total, "concurrency": min(max_concurrency or total, total)}
        unused = [f"--{name}" for name in self.flags if not _BENCH_IGNORED.fullmatch(name)]
        if rate and max_concurrency:
            unused.append("--request-rate")
        if unused:
            found.left_out.append(f"of the benchmark on line {found.line}: {', '.join(unused)}")
        return found

    def _request(self) -> dict[str, Any]:
        """Return a scenario's `request` block with the API, the lengths and the sampling of `vllm bench serve`.

        The benchmark draws each prompt's length from within --random-range-ratio of the input length, and adds its
        prefix. Keys whose value is zero or the default API are left out.
        """
        length = self._take_number("random-input-len", "input-len", default=1024)
        prefix = self._take_number("random-prefix-len", default=0)
        ratio = self._take_number("random-range-ratio", default=0)
        shortest = int(length * (1 - ratio)) + prefix
        longest = int(length * (1 + ratio)) + prefix
        output = self._take_number(
            "random-output-len", "output-len", "sharegpt-output-len", "hf-output-len", default=128
        )
        api = self._api()
        keys = {
            "api": None if api == "completions" else api,
            "prompt_tokens": shortest if shortest == longest else {"min": max(shortest, 1), "max": longest},
            "shared_prefix": prefix,
            "max_tokens": None if api == "embeddings" else output,
        }
        request = {name: value for name, value in keys.items() if value}
        extra = self._extra_body()
        if api != "embeddings":
            request["temperature"] = self._take_number("temperature")  # None stays, and means the server's default
        if extra:
            request["extra_body"] = extra
        self.found.cautions += _varied_output(request.get("max_tokens"), ratio)
        return request

    def _api(self) -> str:
        """Return the API that the benchmark's endpoint names, or else the one that its backend uses."""
        endpoint = self.flags.pop("endpoint", "")
        backend = self.flags.pop("backend", self.flags.pop("endpoint-type", ""))
        by_backend = {"openai-chat": "chat", "openai-embeddings": "embeddings"}
        return api_of(endpoint) or by_backend.get(backend, "completions")

    def _extra_body(self) -> dict[str, Any]:
        """Return the fields that the benchmark adds to each request: its sampling flags, and its --extra-body."""
        given = sorted(_BENCH_SAMPLING & self.flags.keys())
        sampling = {name.replace("-", "_"): self._take_number(name) for name in given}
        return sampling | _parse_body(self.flags.pop("extra-body", "{}"))

    def _take_number(self, *names: str, default: float | None = None) -> Any:
        """Remove the benchmark's flags with these names, and return the number of the first that is given.

        Return `default` if none is given, or if its value is `inf`. Do so too, with a note, if it is not a number.
        """
        given = [(name, self.flags.pop(name)) for name in names if name in self.flags]
        if not given:
            return default
        name, text = given[0]
        if re.fullmatch(r"-?\d{1,9}(\.\d+)?", text):
            return json.loads(text)
        if text != "inf":
            self.found.left_out.append(f"--{name} of the benchmark: its value is not written as a number")
        return default


def _varied_output(tokens: int | None, ratio: float) -> list[str]:
    """Return a caution if the benchmark draws each reply's length from a range, which a scenario cannot do."""
    if not (tokens and ratio):
        return []
    low = max(round(tokens * (1 - ratio)), 1)
    high = round(tokens * (1 + ratio))
    return [f"--random-range-ratio also varies the output from about {low} to {high} tokens; here each gets {tokens}"]
