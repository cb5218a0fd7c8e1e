"""The lines of a log that may be posted: tracebacks, vLLM's own lines on its start and its failure, and native errors.

Any other line is left out and counted. That includes each logged request, and whatever a wrapper or a plugin prints.
"""

import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

from harness.base.text import count_of
from harness.base.vocabulary import is_common
from harness.logs import kinds
from harness.logs.prefixes import Prefixes, Stripped
from harness.public.captured import safe_start
from harness.report.markup import showable
from harness.report.view import WITHHELD, PublicLog

_REQUEST = re.compile(
    r"(?:Received|Added|Aborted|Finished) request|Request \S+ details|Generated response|(?:request|response)_body"
    r'|"(?:GET|POST|PUT|DELETE|HEAD|OPTIONS) \S+ HTTP/|\bprompt(?:_token_ids)?: [\'"\[]'
)
_SERVER_ERROR = re.compile(r'\S+ - "POST /[a-z1/_]+ HTTP/[\d.]+" 5\d\d[\w -]*')
_CUT = re.compile(r"\[(?:\.\.\. \d+ bytes left out \.\.\.|crashladder cut \d+ MiB of this log here)\]")
_TRACEBACK = re.compile(
    r"[\s|+]*(?:(?:Exception Group )?Traceback \(most recent call last\):|The above exception was the direct cause of"
    r" the following exception:|During handling of the above exception, another exception occurred:|\.\.\.)"
)
_FRAME = re.compile(r'(\s*File ")([^"]*)(", line \d+,? in [\w<>.]+)')
# The start of the path of a file whose code is public. A customer may paste a traceback through any other.
_PACKAGES = (
    r"vllm|torch|triton|transformers|tokenizers|huggingface_hub|flashinfer|deep_gemm|xgrammar|outlines|llguidance|numpy"
    r"|mistral_common|openai_harmony|jinja2|pydantic|msgspec|starlette|fastapi|uvicorn|uvloop|anyio|zmq|ray|PIL"
)
_PUBLIC_CODE = re.compile(
    rf".*?(?=/(?:site|dist)-packages/(?:{_PACKAGES})\w*/|/lib/python3[\d.]*/[a-z_]+[/.]"
    r"|/vllm/(?:v1|engine|entrypoints|model_executor|compilation|distributed|attention|multimodal|lora|utils)/)"
    r"|(?=<(?:frozen [\w.]+|unknown)>$)"
)
_PUBLIC_EXCEPTION = re.compile(rf"(?:{_PACKAGES})\w*\.")
_NATIVE_FRAME = re.compile(
    r"frame #\d+: |Exception raised from |\[[\d:.]+\] coredump: |========= |.{0,200} NCCL WARN "
    r'|\s*File "<unknown>", line 0, in |(?:\[rank\d+\]:)?\[[EWF]\d* (?:[\d:.]+ )?\w+\.\w+:\d+\] '
)
_SERVING = re.compile(rf"{kinds.READY}|Starting vLLM (?:API )?server")
_ARGUMENTS = "] non-default args: "  # a server that logs these also logs that it starts to serve
_EXCEPTION = re.compile(r"([A-Za-z_][\w.]*)(?:$|: (.*))")
_ERROR = re.compile(r"[\w.]+(?:Error|Exception): ")
_FAILURE_LEVELS = {"WARNING", "ERROR", "CRITICAL"}
_OF_THE_ENGINE = re.compile(
    r"\[shutdown\] |Shutting down|Waiting for application|Application shutdown|Finished server process|Parent process"
    r"|No available shared memory broadcast block|Engine \d+: Avg prompt throughput|SpecDecoding metrics|Dumping "
)
# vLLM's statistics and the steps of its shutdown, which have no room for a request's text.
_ROUTINE = re.compile(r"(?:Engine \d+: Avg prompt throughput:|SpecDecoding metrics:|\[shutdown\]) [\w\s.,:%/=-]*")
_MOST_MESSAGE_LINES = 12  # after an exception's first


@dataclass
class _Writer:
    """Where one process is in its output."""

    in_frame: bool = False  # the next indented lines are code, and the next other one is the exception
    message_lines: int = 0  # how many more lines may belong to the exception's message
    names: set[str] = field(default_factory=set)  # in the code of the present traceback


def public_log(log: str, *, captured: bool, from_its_start: bool) -> PublicLog:
    """Return the listed lines of a log, with a count in place of each stretch of others.

    `captured` says that the server got captured requests, and `from_its_start` that the log begins with its boot.
    """
    raw = [line for line in showable(log).split("\n") if line.strip()]
    kept = []
    left_out = 0
    # With its logging turned down, a server does not say where its start ends and the requests begin.
    starting = from_its_start and (not captured or bool(_SERVING.search(log)) or _ARGUMENTS in log)
    lines = _Lister(captured=captured, starting=starting).listed(raw)
    for is_left_out, stretch in groupby(lines, lambda line: line is None):
        if is_left_out:
            number = len(list(stretch))
            left_out += number
            kept.append(f"[{count_of(number, 'line')} left out]")
        else:
            kept += filter(None, stretch)
    return PublicLog(text="\n".join(kept), left_out=left_out)


@lru_cache(maxsize=64)  # many probes and many nights have the same one
def safe_excerpt(excerpt: str) -> str:
    """Return the traceback of a server that got captured requests, without what may quote them."""
    lister = _Lister(captured=True, starting=False)
    kept = []
    for line in excerpt.split("\n"):
        kept.append(line.strip() and (lister.listed_text(Stripped(line, "", "", "", "ERROR")) or WITHHELD))
    return "\n".join(line for line, _ in groupby(kept))


@lru_cache(maxsize=64)
def names_in_code(excerpt: str) -> frozenset[str]:
    """Return the names in the lines of code that a traceback shows."""
    lister = _Lister(captured=True, starting=False)
    for line in excerpt.split("\n"):
        lister.listed_text(Stripped(line, "", "", "", "ERROR"))
    return frozenset(lister.writers[""].names)


def is_public_exception(name: str) -> bool:
    """Return True for an exception of Python or of a public package."""
    return hasattr(builtins, name) or is_common(name) or bool(_PUBLIC_EXCEPTION.match(name))


def _public_frame(frame: re.Match[str]) -> str | None:
    """Return a traceback's `File` line without the folder that its package is in, or None if its code is not public."""
    start, path, end = frame.groups()
    folder = _PUBLIC_CODE.match(path)
    return start + path[folder.end() :] + end if folder else None


class _Lister:
    """Goes through one log in order, and says of each line what may be posted."""

    def __init__(self, *, captured: bool, starting: bool) -> None:
        self._captured = captured
        self._starting = starting
        self.writers: dict[str, _Writer] = defaultdict(_Writer)

    def listed(self, raw: list[str]) -> Iterable[str | None]:
        """Yield each line as it may be posted, or None. Another logger's prefix is dropped, as it may name a host."""
        for whole, line in zip(raw, self._stripped(raw), strict=True):
            prefix = f"{line.tags} {line.level} ".lstrip() if line.origin else whole.removesuffix(line.text)
            text = self.listed_text(line)
            yield None if text in {None, WITHHELD} else f"{prefix}{text}"

    def _stripped(self, raw: list[str]) -> Iterator[Stripped]:
        """Yield each line without its prefixes. The mark where a log was cut short stays whole."""
        for whole, line in zip(raw, Prefixes().strip(raw), strict=True):
            yield Stripped(whole, "", "", "", "") if _CUT.fullmatch(whole) else line

    def listed_text(self, line: Stripped) -> str | None:
        """Return the text of a line as it may be posted, or None if the line is left out."""
        text = line.text
        writer = self.writers[line.tags]
        if _CUT.fullmatch(text):
            self._starting = False
            return text
        if _SERVING.search(text):
            said = self._safe(text, writer)
            self._starting = False
            return said
        if (traced := self._of_a_traceback(text, writer)) is not None:
            return traced
        if _REQUEST.search(text):
            self._starting = False
            return text if _SERVER_ERROR.fullmatch(text) else None
        return self._of_another_line(line, writer)

    def _of_another_line(self, line: Stripped, writer: _Writer) -> str | None:
        """Return the public form of a line that is of no traceback and no request, or None if it is left out."""
        text = line.text
        is_of_the_start = self._starting and (line.level not in {"", "DEBUG"} or kinds.USAGE.search(text))
        if is_of_the_start or (line.level and _ROUTINE.fullmatch(text)):
            return text
        is_of_a_fault = kinds.NATIVE.search(text) or kinds.FATAL.search(text) or _NATIVE_FRAME.match(text)
        if is_of_a_fault or (line.level and _OF_THE_ENGINE.match(text)):
            return self._safe(text, writer)
        writer.message_lines -= 1
        is_message = writer.message_lines >= 0 and not line.level
        # Such a line may be the middle of a quoted prompt, so no part of it is posted unless all of it is safe.
        return text if (is_message or line.level in _FAILURE_LEVELS) and self._safe(text, writer) == text else None

    def _of_a_traceback(self, text: str, writer: _Writer) -> str | None:
        """Return the public form of a line that belongs to a traceback, or None for any other line."""
        was_in_frame = writer.in_frame
        writer.in_frame = False
        if _TRACEBACK.fullmatch(text):
            return text
        if frame := _FRAME.fullmatch(text):
            # A prompt may hold a traceback of its own, so then only the frames of public packages are posted.
            public = _public_frame(frame) if self._may_quote else text
            writer.in_frame = public is not None
            return public
        if was_in_frame and text.startswith("    "):
            writer.in_frame = True
            writer.names.update(re.findall(r"\w+", text))
            return text
        # An exception that was only the cause of another has no frames.
        is_a_cause = not self._may_quote and _ERROR.match(text)
        if (was_in_frame or is_a_cause) and (raised := _EXCEPTION.fullmatch(text)):
            if self._may_quote and not is_public_exception(raised[1]):
                return None
            writer.message_lines = _MOST_MESSAGE_LINES
            return f"{raised[1]}: {self._safe(raised[2], writer)}" if raised[2] else text
        return None

    @property
    def _may_quote(self) -> bool:
        """True if the server may have got a captured request by now."""
        return self._captured and not self._starting

    def _safe(self, text: str, writer: _Writer) -> str:
        """Return a text up to where it may quote a captured request. Before any was sent, return all of it."""
        return safe_start(text, writer.names) if self._may_quote else text
