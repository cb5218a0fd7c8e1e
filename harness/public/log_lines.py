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
_ACCESS_LINE_OF_5XX = re.compile(r'\S+ - "POST /[a-z1/_]+ HTTP/[\d.]+" 5\d\d[\w -]*')
_CUT_MARK = re.compile(r"\[(?:\.\.\. \d+ bytes left out \.\.\.|crashladder cut \d+ MiB of this log here)\]")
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
_ARGUMENTS_LINE = "] non-default args: "  # a server that logs these also logs that it starts to serve
_EXCEPTION = re.compile(r"([A-Za-z_][\w.]*)(?:$|: (.*))")
_ERROR = re.compile(r"[\w.]+(?:Error|Exception): ")
_FAILURE_LEVELS = {"WARNING", "ERROR", "CRITICAL"}
_ENGINE_NOTICE = re.compile(
    r"\[shutdown\] |Shutting down|Waiting for application|Application shutdown|Finished server process|Parent process"
    r"|No available shared memory broadcast block|Engine \d+: Avg prompt throughput|SpecDecoding metrics|Dumping "
)
# vLLM's statistics and the steps of its shutdown, which have no room for a request's text.
_ROUTINE = re.compile(r"(?:Engine \d+: Avg prompt throughput:|SpecDecoding metrics:|\[shutdown\]) [\w\s.,:%/=-]*")
_MOST_MESSAGE_LINES = 12  # after an exception's first


@dataclass
class _ProcessState:
    """Where one process is in its output."""

    in_frame: bool = False  # the next indented lines are code, and the next other one is the exception
    message_lines: int = 0  # how many more lines may belong to the exception's message
    names: set[str] = field(default_factory=set)  # in the code of the present traceback


def public_log(log: str, *, captured: bool, from_its_start: bool) -> PublicLog:
    """Return the lines of a log that may be posted, with a count in place of each stretch of other lines.

    `captured` says that the server got captured requests, and `from_its_start` that the log begins with its boot. More
    is posted of what a server logs while it boots, since that cannot quote a request.
    """
    raw = [line for line in showable(log).split("\n") if line.strip()]
    kept = []
    left_out = 0
    # With its logging turned down, a server does not say where its start ends and the requests begin.
    shows_end_of_boot = bool(_SERVING.search(log)) or _ARGUMENTS_LINE in log
    is_booting = from_its_start and (not captured or shows_end_of_boot)
    lines = _LineFilter(captured=captured, is_booting=is_booting).public_lines(raw)
    for is_left_out, stretch in groupby(lines, lambda line: line is None):
        if is_left_out:
            count = len(list(stretch))
            left_out += count
            kept.append(f"[{count_of(count, 'line')} left out]")
        else:
            kept += filter(None, stretch)
    return PublicLog(text="\n".join(kept), left_out=left_out)


@lru_cache(maxsize=64)  # many probes and many nights have the same one
def safe_excerpt(excerpt: str) -> str:
    """Return the traceback of a server that got captured requests, without what may quote them.

    Each stretch of lines that may not be posted becomes one WITHHELD. Empty lines stay, and equal lines in a row are
    merged.
    """
    line_filter = _LineFilter(captured=True, is_booting=False)
    kept = []
    for line in excerpt.split("\n"):
        if line.strip():
            kept.append(line_filter.public_text(_error_line(line)) or WITHHELD)
        else:
            kept.append("")
    return "\n".join(line for line, _ in groupby(kept))


@lru_cache(maxsize=64)
def names_in_code(excerpt: str) -> frozenset[str]:
    """Return the names in the lines of code that a traceback shows."""
    line_filter = _LineFilter(captured=True, is_booting=False)
    for line in excerpt.split("\n"):
        line_filter.public_text(_error_line(line))  # it collects the names as it goes
    return frozenset(line_filter.processes[""].names)  # lines without tags count as those of the process ""


def _error_line(text: str) -> Stripped:
    """Return a line of an excerpt as if it had been logged as an error, with no prefix."""
    return Stripped(text=text, tags="", origin="", process="", level="ERROR")


def is_public_exception(name: str) -> bool:
    """Return True for an exception of Python or of a public package."""
    return hasattr(builtins, name) or is_common(name) or bool(_PUBLIC_EXCEPTION.match(name))


def _public_frame(frame: re.Match[str]) -> str | None:
    """Return a traceback's `File` line without the folder that its package is in, or None if its code is not public."""
    start, path, end = frame.groups()
    folder = _PUBLIC_CODE.match(path)
    return start + path[folder.end() :] + end if folder else None


class _LineFilter:
    """Goes through one log in order, and says of each line what may be posted."""

    def __init__(self, *, captured: bool, is_booting: bool) -> None:
        self._captured = captured
        self._is_booting = is_booting
        self.processes: dict[str, _ProcessState] = defaultdict(_ProcessState)

    def public_lines(self, raw: list[str]) -> Iterable[str | None]:
        """Yield each line of a log as it may be posted, or None for one that is left out.

        A line keeps vLLM's own prefix. If another logger has added a prefix, which may name a host, then only vLLM's
        tags and the level are kept.
        """
        for whole, line in zip(raw, self._stripped(raw), strict=True):
            has_other_prefix = bool(line.origin)
            prefix = f"{line.tags} {line.level} ".lstrip() if has_other_prefix else whole.removesuffix(line.text)
            text = self.public_text(line)
            yield None if text in {None, WITHHELD} else f"{prefix}{text}"  # WITHHELD alone: all of it was cut

    def _stripped(self, raw: list[str]) -> Iterator[Stripped]:
        """Yield each line without its prefixes. The mark where a log was cut short stays whole."""
        for whole, line in zip(raw, Prefixes().strip(raw), strict=True):
            yield Stripped(text=whole, tags="", origin="", process="", level="") if _CUT_MARK.fullmatch(whole) else line

    def public_text(self, line: Stripped) -> str | None:
        """Return the text of a line as it may be posted, or None if the line is left out.

        Lines must come in order. The server's boot is taken to be over at the first line which says that it serves,
        which logs a request, or which marks where the log was cut. A logged request is left out, unless it is the
        access line of an HTTP 5xx.
        """
        text = line.text
        process = self.processes[line.tags]
        if _CUT_MARK.fullmatch(text):
            self._is_booting = False
            return text
        if _SERVING.search(text):
            public = self._cut_before_quote(text, process)
            self._is_booting = False
            return public
        if (traceback_line := self._public_traceback_line(text, process)) is not None:
            return traceback_line
        if _REQUEST.search(text):
            self._is_booting = False
            return text if _ACCESS_LINE_OF_5XX.fullmatch(text) else None
        return self._public_other_line(line, process)

    def _public_other_line(self, line: Stripped, process: _ProcessState) -> str | None:
        """Return the public form of a line that belongs to no traceback and logs no request, or None to leave it out.

        Lines of the boot and routine statistics are posted whole. Native errors and the engine's notices are posted up
        to where they may quote a captured request. Warnings, errors and the further lines of an exception's message are
        posted only if all of the line is safe. `process` is the state of the process that wrote the line.
        """
        text = line.text
        # A complaint about the command line (USAGE) is not logged, and so has no level.
        is_boot_line = self._is_booting and (line.level not in {"", "DEBUG"} or kinds.USAGE.search(text))
        if is_boot_line or (line.level and _ROUTINE.fullmatch(text)):
            return text
        reports_a_fault = kinds.NATIVE.search(text) or kinds.FATAL.search(text) or _NATIVE_FRAME.match(text)
        if reports_a_fault or (line.level and _ENGINE_NOTICE.match(text)):
            return self._cut_before_quote(text, process)
        process.message_lines -= 1  # an exception sets this to the most lines that its message may go on for
        continues_message = process.message_lines >= 0 and not line.level
        is_wanted = continues_message or line.level in _FAILURE_LEVELS
        # Such a line may be the middle of a quoted prompt, so no part of it is posted unless all of it is safe.
        return text if is_wanted and self._cut_before_quote(text, process) == text else None

    def _public_traceback_line(self, text: str, process: _ProcessState) -> str | None:
        """Return the public form of a traceback's heading, `File` line, line of code or exception.

        Return None for any other line, and for a frame or an exception that may not be posted. Update `process`, which
        remembers how far the process that wrote the line is in its traceback.
        """
        was_in_frame = process.in_frame
        process.in_frame = False
        if _TRACEBACK.fullmatch(text):
            return text
        if frame := _FRAME.fullmatch(text):
            # A prompt may hold a traceback of its own, so then only the frames of public packages are posted.
            public = _public_frame(frame) if self._may_quote else text
            process.in_frame = public is not None
            return public
        if was_in_frame and text.startswith("    "):
            process.in_frame = True
            process.names.update(re.findall(r"\w+", text))  # names from the code are safe to post in the message
            return text
        # An exception that was only the cause of another has no frames.
        is_a_cause = not self._may_quote and _ERROR.match(text)
        if (was_in_frame or is_a_cause) and (raised := _EXCEPTION.fullmatch(text)):
            exception, message = raised.groups()
            if self._may_quote and not is_public_exception(exception):
                return None
            process.message_lines = _MOST_MESSAGE_LINES  # the message may go on in the next lines
            return f"{exception}: {self._cut_before_quote(message, process)}" if message else text
        return None

    @property
    def _may_quote(self) -> bool:
        """True if the server may have got a captured request by now."""
        return self._captured and not self._is_booting

    def _cut_before_quote(self, text: str, process: _ProcessState) -> str:
        """Return a text up to where it may quote a captured request. Before any was sent, return all of it."""
        return safe_start(text, process.names) if self._may_quote else text
