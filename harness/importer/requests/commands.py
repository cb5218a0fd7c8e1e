"""Reads requests from shell commands: `curl`, and `vllm bench serve`."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from harness.importer.requests.found import (
    MANY_TIMES,
    UNKNOWN,
    FoundRequest,
    api_of,
    from_body,
    refuse_other_route,
)

# A command starts near the start of a line, or in the backticks of a sentence.
_CURL = re.compile(r"(?m)(?:^[^\n`#]{0,120}?(?<![\w/.-])|`(?:\$ )?)(curl)(?:\.exe)? ")
_BENCH = re.compile(r"(?m)(?:^[^\n`#]{0,200}?|`(?:\$ )?)(vllm +bench +serve|benchmark_serving\.py)\s")
_LOOP = re.compile(r"(?m)(?:^|;)[ \t]*+(do|done)\b|(```)")
_FANS_OUT = re.compile(r"\b(?:xargs|parallel|watch) ")
_NEAR = 2000  # characters
# A command goes on inside quotes, after a backslash, and where the next line starts with a flag.
_COMMAND = re.compile(
    r"""(?:'[^']*+'|"(?:[^"\\]|\\.)*+"|\\[ \t]*+\n|\n(?=[ \t]*+--?[A-Za-z])|\\.|[^\n'"`|;&<>]|&(?=\w))*+""", re.S
)
_HEREDOC = re.compile(r"""<<-? ?(['"]?)(\w+)\1[^\n]*\n(.*?)\n\s*\2\b""", re.S)
_DATA_FLAGS = {"-d", "--data", "--data-raw", "--data-binary", "--json"}
_EXPANSION = re.compile(r"\$[({A-Za-z_]")
_OTHER_LOAD = re.compile(
    r"(?m)^[ \t$]*+(?:\w++=\S*+ ++|uvx |uv run |python3? -m )*+"
    r"(lm[-_]eval|guidellm|llama-benchy|aiperf|genai-perf|evalscope|sglang\.bench_serving) +(?:[a-z]+ +)?[-\\]"
)
_MOST_COMMANDS = 50
_LONGEST_COMMAND = 400_000

_BENCH_SAMPLING = {"top-p", "top-k", "min-p", "logprobs", "frequency-penalty", "presence-penalty", "repetition-penalty"}
# These choose the server, or how results are shown.
_BENCH_IGNORED = re.compile(
    r"model|served-model-name|tokenizer.*|host|port|base-url|seed|trust-remote-code|disable-tqdm|label|header|metadata"
    r"|save-.*|result-.*|append-result|.*percentile.*|goodput|ready-check-timeout-sec|num-warmups|ignore-eos"
)


def read(text: str, problems: list[str]) -> Iterator[FoundRequest]:
    """Yield the request of each command. Add to `problems` each one that sends a request and cannot be read."""
    for pattern, reader in ((_CURL, _curl), (_BENCH, _bench)):
        for start in list(pattern.finditer(text))[:_MOST_COMMANDS]:
            line, rest = text.count("\n", 0, start.start()) + 1, text[start.end(1) :][:_LONGEST_COMMAND]
            try:
                if found := reader(line, rest):
                    if _is_repeated(text[max(0, start.start(1) - _NEAR) : start.start(1)]):
                        found.cautions.append(MANY_TIMES)
                    yield found
            except (ValueError, RecursionError) as error:
                problems.append(f"the request on line {line}, since {error}")
    for start in list(_OTHER_LOAD.finditer(text))[:_MOST_COMMANDS]:
        line = text.count("\n", 0, start.start()) + 1
        problems.append(f"the requests that {start[1]} sends (line {line}); describe them in workload")


def _is_repeated(before: str) -> bool:
    """Return True if the text before a command leaves it inside a loop, or passes it to a program such as xargs."""
    depth = 0
    for keyword, fence in _LOOP.findall(before):
        depth = 0 if fence else max(0, depth + (1 if keyword == "do" else -1))
    return depth > 0 or bool(_FANS_OUT.search(before.rpartition("\n")[2]))


def _split(rest: str) -> tuple[list[str], str]:
    """Return the words of the command that a text starts with, and the text of that command."""
    command = _COMMAND.match(rest)
    written = command[0] if command else ""
    return shlex.split(re.sub(r"\\[ \t]*\n", " ", written)), written


def _curl(line: int, rest: str) -> FoundRequest | None:
    """Return the request of a curl command, or None if it runs no model. Raise ValueError if it cannot be read."""
    words, written = _split(rest)
    words = [part for word in words for part in re.sub(r"^(--[a-z-]+)=|^(-d)(?=[{@])", "\\1\\2\0", word).split("\0", 1)]
    urls = [word for word in words if re.fullmatch(r"\S*/[\w/?=&.-]+", word)]
    api = next(filter(None, map(api_of, urls)), None)
    if api is None:
        for url in urls:
            refuse_other_route(url)
    data = next((word for flag, word in pairwise(words) if flag in _DATA_FLAGS), None)
    if api is None and not (data and re.search(r'"(?:messages|prompt)"', data)):
        return None
    expands = bool(_EXPANSION.search(re.sub(r"'[^']*'", "", written)))
    if (data is None or data == "@-" or data.startswith("$(cat")) and (
        heredoc := _HEREDOC.search(rest[: len(written) + 100_000])
    ):
        data, expands = heredoc[3], not heredoc[1]
    if data is None or data.startswith(("@", "$")):
        raise ValueError("its body is not in the command")
    body = _parse_body(data, expands=expands)
    return from_body(line, api or ("chat" if "messages" in body else "completions"), body)


def _parse_body(data: str, *, expands: bool) -> dict[str, Any]:
    """Parse a JSON body. If the shell `expands` variables in it, a value that holds one is unknown."""

    def known(value: Any) -> Any:
        if isinstance(value, dict | list):
            return {k: known(v) for k, v in value.items()} if isinstance(value, dict) else list(map(known, value))
        return UNKNOWN if expands and isinstance(value, str) and _EXPANSION.search(value) else value

    # People leave a comma before a closing bracket, or put a variable in place of a number.
    mended = re.sub(r""""(?:[^"\\]|\\.)*+"|,\s*+(?=[}\]])|\$\{?\w+\}?""", _mend, data, flags=re.S)
    with suppress(json.JSONDecodeError):
        if isinstance(body := json.loads(mended, strict=False), dict):
            return dict(known(body))
    raise ValueError("its body is not valid JSON")


def _mend(match: re.Match[str]) -> str:
    return {'"': match[0], ",": "", "$": f'"{match[0]}"'}[match[0][0]]


def _bench(line: int, rest: str) -> FoundRequest | None:
    """Return the load of a benchmark command, with the benchmark's own defaults. Raise ValueError for a bad number."""
    words = [part for word in _split(rest)[0] for part in (word.split("=", 1) if word.startswith("--") else [word])]
    after = pairwise([*words, "--"])
    flags = {flag[2:].replace("_", "-"): value for flag, value in after if flag.startswith("--")}
    if not flags:
        return None
    found = FoundRequest(line)

    def number(default: float | None, *names: str) -> Any:
        given = [(name, flags.pop(name)) for name in names if name in flags]
        if given and not re.fullmatch(r"-?\d{1,9}(\.\d+)?|inf", given[0][1]):
            found.left_out.append(f"--{given[0][0]} of the benchmark: its value is not written as a number")
            return default
        return default if not given or given[0][1] == "inf" else json.loads(given[0][1])

    if (dataset := flags.pop("dataset-name", "random")) != "random":
        found.cautions.append(f"the benchmark's {dataset} prompts are replaced by generated ones; set their lengths")
    length, prefix = number(1024, "random-input-len", "input-len"), number(0, "random-prefix-len")
    ratio = number(0, "random-range-ratio")
    ends = [int(length * (1 + sign * ratio)) + prefix for sign in (-1, 1)]
    route = flags.pop("endpoint", ""), flags.pop("backend", flags.pop("endpoint-type", ""))
    api = api_of(route[0]) or {"openai-chat": "chat", "openai-embeddings": "embeddings"}.get(route[1], "completions")
    request = {
        "api": None if api == "completions" else api,
        "prompt_tokens": ends[0] if ends[0] == ends[1] else {"min": max(ends[0], 1), "max": ends[1]},
        "shared_prefix": prefix or None,
        "max_tokens": number(128, "random-output-len", "output-len", "sharegpt-output-len", "hf-output-len"),
    }
    extra = {name.replace("-", "_"): number(None, name) for name in sorted(_BENCH_SAMPLING & flags.keys())}
    extra |= _parse_body(flags.pop("extra-body", "{}"), expands=False)
    found.request = {
        name: value for name, value in request.items() if value and (name, api) != ("max_tokens", "embeddings")
    }
    found.request |= {} if api == "embeddings" else {"temperature": number(None, "temperature")}
    found.request |= {"extra_body": extra} if extra else {}
    found.cautions += _varied_output(found.request.get("max_tokens"), ratio)
    total, most, rate = number(1000, "num-prompts"), number(None, "max-concurrency"), number(None, "request-rate")
    found.workload = {"requests": total} | (
        {"rate": rate} if rate and not most else {"concurrency": min(most or total, total)}
    )
    unused = [f"--{name}" for name in flags if not _BENCH_IGNORED.fullmatch(name)]
    if rate and most:
        unused.append("--request-rate")
    found.left_out += [f"of the benchmark on line {line}: {', '.join(unused)}"] if unused else []
    return found


def _varied_output(tokens: int | None, ratio: float) -> list[str]:
    """Return a caution if the benchmark draws each reply's length from a range, which a scenario cannot do."""
    if not (tokens and ratio):
        return []
    low, high = max(round(tokens * (1 - ratio)), 1), round(tokens * (1 + ratio))
    return [f"--random-range-ratio also varies the output from about {low} to {high} tokens; here each gets {tokens}"]
