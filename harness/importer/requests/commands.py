"""Reads requests from shell commands: `curl`, and `vllm bench serve`."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from harness.importer.requests.found import (
    MANY_TIMES,
    UNKNOWN,
    FoundRequest,
    api_among,
    api_of,
    from_body,
)

# A command starts near the start of a line, or in the backticks of a sentence.
_CURL = re.compile(r"(?m)(?:^[^\n`#]{0,120}?(?<![\w/.-])|`(?:\$ )?)(?P<program>curl)(?:\.exe)? ")
_BENCH = re.compile(r"(?m)(?:^[^\n`#]{0,200}?|`(?:\$ )?)(?P<program>vllm +bench +serve|benchmark_serving\.py)\s")
_LOOP = re.compile(r"(?m)(?:^|;)[ \t]*+(do|done)\b|(```)")
_FANS_OUT = re.compile(r"\b(?:xargs|parallel|watch) ")
_NEAR_CHARACTERS = 2000
_SINGLE_QUOTED = r"'[^']*+'"
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_CONTINUATION = r"\\[ \t]*+\n"  # pastes often have spaces after the backslash
# A command goes on inside quotes, after a backslash, and where the next line starts with a flag.
_COMMAND = re.compile(
    rf"""(?:{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|{_CONTINUATION}|\n(?=[ \t]*+--?[A-Za-z])|\\.|[^\n'"`|;&<>]|&(?=\w))*+""",
    re.S,
)
_HEREDOC = re.compile(r"""<<-? ?(['"]?)(\w+)\1[^\n]*\n(.*?)\n\s*\2\b""", re.S)
_END_OF_COMMAND = re.compile(r"[\n;|]|&&")
# An apostrophe starts no quote after a backslash, or inside double quotes.
_QUOTED = re.compile(rf"(?P<not_single>\\.|{_DOUBLE_QUOTED})|{_SINGLE_QUOTED}", re.S)
_DATA_FLAGS = {"-d", "--data", "--data-raw", "--data-binary", "--json"}
_EXPANSION = re.compile(r"\$[({A-Za-z_]")
_OTHER_LOAD = re.compile(
    r"(?m)^[ \t$]*+(?:\w++=\S*+ ++|uvx |uv run |python3? -m )*+"
    r"(?P<program>lm[-_]eval|guidellm|llama-benchy|aiperf|genai-perf|evalscope|sglang\.bench_serving)"
    r" +(?:[a-z]+ +)?[-\\]"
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
    """Yield the request that each `curl` or `vllm bench serve` command in a paste sends.

    Add to `problems` each such command that cannot be read, and each run of another load generator.
    """
    for pattern, reader in ((_CURL, _curl), (_BENCH, _bench)):
        for match in list(pattern.finditer(text))[:_MOST_COMMANDS]:
            line = text.count("\n", 0, match.start()) + 1
            text_after_program = text[match.end("program") :][:_LONGEST_COMMAND]
            try:
                if found := reader(line, text_after_program):
                    program_at = match.start("program")
                    if _is_repeated(text[max(0, program_at - _NEAR_CHARACTERS) : program_at]):
                        found.cautions.append(MANY_TIMES)
                    yield found
            except (ValueError, RecursionError) as error:
                problems.append(f"the request on line {line}, since {error}")
    for match in list(_OTHER_LOAD.finditer(text))[:_MOST_COMMANDS]:
        line = text.count("\n", 0, match.start()) + 1
        problems.append(f"the requests that {match['program']} sends (line {line}); describe them in workload")


def _is_repeated(before: str) -> bool:
    """Return True if the text before a command leaves it inside a loop, or passes it to a program such as xargs."""
    open_loops = 0
    for keyword, fence in _LOOP.findall(before):
        if fence:  # a loop does not go on past its code block
            open_loops = 0
        elif keyword == "do":
            open_loops += 1
        else:
            open_loops = max(0, open_loops - 1)
    return open_loops > 0 or bool(_FANS_OUT.search(before.rpartition("\n")[2]))


def _leading_command(rest: str) -> tuple[list[str], str]:
    """Return the words of the command that a text starts with, and the text of that command."""
    command = _COMMAND.match(rest)
    written = command[0] if command else ""
    return shlex.split(re.sub(_CONTINUATION, " ", written)), written


def _curl(line: int, rest: str) -> FoundRequest | None:
    """Return the request of a curl command, or None if it is not for a model. Raise ValueError if it cannot be read.

    `rest` is all of the paste after the word `curl`, which is on `line`.
    """
    words, command_text = _leading_command(rest)
    words = [part for word in words for part in _flag_and_value(word)]
    urls = [word for word in words if re.fullmatch(r"\S*/[\w/?=&.-]+", word)]
    api = api_among(urls)
    data = next((word for flag, word in pairwise(words) if flag in _DATA_FLAGS), None)
    if api is None and not re.search(r'"(?:messages|prompt)"', data or ""):
        return None
    body = _curl_body(data, command_text, rest)
    if api is None:
        api = "chat" if "messages" in body else "completions"
    return from_body(line, api, body)


def _flag_and_value(word: str) -> list[str]:
    """Split a word such as `--data=x` or `-d{...}` into curl's flag and its value. Return any other word alone."""
    return re.sub(r"^(--[a-z-]+)=|^(-d)(?=[{@])", "\\1\\2\0", word).split("\0", 1)


def _curl_body(data: str | None, command: str, rest: str) -> dict[str, Any]:
    """Parse the JSON body of a curl command. Raise ValueError if it is in a file or a variable, or is not JSON.

    `data` is the value of its -d, if any, and `command` is its text. If it reads its input, the body is a here-document
    in `rest`, which is the paste from that command on.
    """
    outside_single_quotes = _QUOTED.sub(r"\g<not_single>", command)
    expands = bool(_EXPANSION.search(outside_single_quotes))
    reads_input = data is None or data == "@-" or data.startswith("$(cat")
    if reads_input and (heredoc := _own_heredoc(command, rest)):
        quote, _, data = heredoc.groups()
        expands = not quote  # the shell fills in no variables after <<'EOF'
    if data is None or data.startswith(("@", "$")):
        raise ValueError("its body is not in the command")
    return _parse_body(data, expands=expands)


def _own_heredoc(command: str, rest: str) -> re.Match[str] | None:
    """Find the here-document of a `command` in `rest`, the paste from that command on. A later command's is not it."""
    heredoc = _HEREDOC.search(rest[: len(command) + 100_000])  # the cut limits the search
    if heredoc is None:
        return None
    between = re.sub(_CONTINUATION, " ", rest[len(command) : heredoc.start()])
    return None if _END_OF_COMMAND.search(between) else heredoc


def _parse_body(data: str, *, expands: bool) -> dict[str, Any]:
    """Parse a pasted JSON object, and repair common damage. Raise ValueError if it is still not one.

    `expands` says that the shell fills in variables in it. A value that holds one is then marked as unknown.
    """

    def with_unknowns_marked(value: Any) -> Any:
        """Return the value with a marker in place of each text in which the shell would fill in a variable."""
        if isinstance(value, dict):
            return {key: with_unknowns_marked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [with_unknowns_marked(item) for item in value]
        return UNKNOWN if expands and isinstance(value, str) and _EXPANSION.search(value) else value

    # People leave a comma before a closing bracket, or put a variable in place of a number.
    # Whole strings are matched too, so that `_mend` can leave what is inside them alone.
    mended = re.sub(r""""(?:[^"\\]|\\.)*+"|,\s*+(?=[}\]])|\$\{?\w+\}?""", _mend, data, flags=re.S)
    with suppress(json.JSONDecodeError):
        body = json.loads(mended, strict=False)
        if isinstance(body, dict):
            return dict(with_unknowns_marked(body))
    raise ValueError("its body is not valid JSON")


def _mend(match: re.Match[str]) -> str:
    """Return what replaces a piece of JSON: a string stays, a last comma goes, and a variable gets quotes."""
    return {'"': match[0], ",": "", "$": f'"{match[0]}"'}[match[0][0]]


def _bench(line: int, rest: str) -> FoundRequest | None:
    """Return the load that a `vllm bench serve` command sends, or None if it has no flags.

    `rest` is all of the paste after the program's name, which is on `line`. Raise ValueError if it cannot be read.
    """
    words: list[str] = []
    for word in _leading_command(rest)[0]:
        words += word.split("=", 1) if word.startswith("--") else [word]
    # Each flag is paired with the next word. The added word gives the last flag one too.
    flags = {flag[2:].replace("_", "-"): value for flag, value in pairwise([*words, "--"]) if flag.startswith("--")}
    return _Benchmark(flags, FoundRequest(line)).read() if flags else None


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
        return sampling | _parse_body(self.flags.pop("extra-body", "{}"), expands=False)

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
