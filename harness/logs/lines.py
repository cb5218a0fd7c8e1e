"""The parser of log lines, which strips colours and prefixes, and notes which process wrote each line."""

import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from harness.logs.pastes import is_prose, unwrapped
from harness.logs.prefixes import LEVELS, Prefixes, Stripped

_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\u001b|\\033|\ufffd|\u241b)\[[0-9;?]*[A-Za-z]|\[[0-9;]{1,9}m|\ufeff")
# A terminal's carriage return, the right edge of a pager's box, and Ray's count of equal lines.
_SUFFIX = re.compile(r"(?:\^M|│| \[repeated \d+x across cluster\])$")
_RANK_PREFIXES = re.compile(r"(?:\((?:Worker|EngineCore)\w* pid=\d+\) )+")
_MAX_RANKS = 64
_MAX_ORIGINS = 1000
_JSON_TEXT = ("log", "message", "msg", "exc_info", "exception", "stack_info")
_LOGFMT_START = re.compile(r"(?<!\S)(?:time|ts|level)=")
_LOGFMT_FIELD = re.compile(r'([\w.-]++)=("(?:[^"\\]|\\.)*+"|[^\s"]*+)\s*+')
_LOGFMT = re.compile(rf"(?:{_LOGFMT_FIELD.pattern})+")
_JSON_PROCESS = ("vllm_process_name", "processName", "process_name")


class Line(NamedTuple):
    """The text of one log line without its prefixes, and what those prefixes said."""

    text: str
    writer: str  # differs between processes whose lines are interleaved
    process: str  # such as EngineCore or Worker_TP1; empty where the line does not say
    level: str

    def is_prose(self, start: int) -> bool:
        """Return True if a person wrote this line about the error whose words begin at `start`."""
        return not (self.level or self.process) and is_prose(self.text, start)


class Untangler:
    """A repair for logs in which ranks have written in the middle of one another's lines.

    With unbuffered output, vLLM writes a prefix and its text separately, so two ranks can produce `(A) (B) text of A`
    and then a bare `text of B`. The texts come in the order of their prefixes.
    """

    def __init__(self) -> None:
        self._unused_prefixes: deque[str] = deque(maxlen=_MAX_RANKS)

    def untangle(self, raw: str) -> str:
        """Return a raw line with the prefix of the rank that wrote it. Call this on each line, in order.

        Two ranks that write at once can give `(A) (B) text of A`, and then a bare `text of B`. So a line keeps only the
        oldest unused prefix, and the others are queued for the bare lines that follow.
        """
        if not self._unused_prefixes and ") (" not in raw:
            return raw
        if match := _RANK_PREFIXES.search(raw):
            prefixes = re.findall(r"\(.*?\) ", match[0])
            # One process can also have two prefixes: an older name of its own (the same pid), or its parent's
            # (another role). Such a line is not tangled.
            pids = {prefix.rpartition("=")[2] for prefix in prefixes}
            roles = {prefix[:4] for prefix in prefixes}  # enough to tell "(Worker" from "(EngineCore"
            if len(pids) < len(prefixes) or len(roles) > 1:
                return raw
            self._unused_prefixes.extend(prefixes)
            return raw[: match.start()] + self._unused_prefixes.popleft() + raw[match.end() :]
        if self._unused_prefixes and " pid=" not in raw:
            # A bare line gets the oldest queued prefix. That goes before its `ERROR 01-31`, or else at its start.
            level = re.search(rf"(?:{LEVELS}) \d\d-", raw)
            start = level.start() if level else 0
            return raw[:start] + self._unused_prefixes.popleft() + raw[start:]
        return raw


class LineParser:
    """The parser of one log's lines."""

    def __init__(self) -> None:
        self._untangler = Untangler()
        self._prefixes = Prefixes()
        # The prefixes of other loggers that several lines share. Any other, such as a line number, names no writer.
        self._shared_origins: set[str] = set()

    def parse(self, text: str, margin: int = 0) -> Iterator[Line]:
        """Yield the lines of the next part of the log. `margin` is the indentation that all its lines have."""
        lines = (
            _logfmt_as_json(_without_decoration(raw)).removeprefix(" " * margin) for raw in text.split("\n") if raw
        )
        return self._parse(
            [self._untangler.untangle(line) for line in lines], outer=Line(text="", writer="", process="", level="")
        )

    def _parse(self, raw: Sequence[str], outer: Line) -> Iterator[Line]:
        """Yield these lines without their prefixes, and with each JSON log record replaced by the lines of its message.

        Those are parsed in turn, together for neighbouring records of one writer. `outer` has the writer, process and
        level of the record that `raw` came from, and is empty at the top.
        """
        lines = (self._attributed(stripped, outer) for stripped in self._stripped(raw))
        for record_header, group in groupby(map(_unpacked, lines), key=itemgetter(0)):
            inner = [line for _, its_lines in group for line in its_lines]
            if record_header:
                yield from self._parse([_without_decoration(line.text) for line in inner], record_header)
            else:
                yield from inner

    def _stripped(self, raw: Sequence[str]) -> list[Stripped]:
        """Return the lines without their prefixes, and joined again where a terminal broke them.

        Also remember each prefix of another logger (an origin) that several lines share, since it can name a process.
        """
        stripped = self._prefixes.strip([line.rstrip() for line in raw])
        rejoined = unwrapped(raw, stripped)
        if rejoined is not raw:
            stripped = self._prefixes.strip([line.rstrip() for line in rejoined])
        if len(self._shared_origins) < _MAX_ORIGINS:
            counts = Counter(line.origin for line in stripped)
            self._shared_origins.update(origin for origin, count in counts.items() if count > 1)
        return stripped

    def _attributed(self, line: Stripped, outer: Line) -> Line:
        """Return a line with its writer, which is an id of the process that wrote it, made from its prefixes.

        `outer` stands for the JSON record that held the line. It gives the process and level if the prefixes do not.
        """
        origin = line.origin if line.origin in self._shared_origins else ""
        writer = outer.writer + origin + line.tags
        return Line(
            text=line.text, writer=writer, process=line.process or outer.process, level=line.level or outer.level
        )


def _unpacked(line: Line) -> tuple[Line | None, list[Line]]:
    """Open a line that is a JSON log record, and return its header and the lines of its message and traceback.

    The header is a `Line` without text, which has the record's writer, process and level. For a line that is no such
    record, the header is None and the list has the line itself.
    """
    record = _json_record(line.text)
    if record is None:
        return None, [line]
    process = _field(record, *_JSON_PROCESS) or line.process
    writer = line.writer + process + _field(record, "process", "pid")
    level = (_field(record, "levelname", "level") or line.level).upper()
    header = Line(text="", writer=writer, process=process, level=level)
    # Each key for text, such as `message` or `exc_info`, may hold one text or a list of them.
    text_lists = (value if isinstance(value, list) else [value] for value in map(record.get, _JSON_TEXT))
    text_lines = (text_line for texts in text_lists for text in texts for text_line in _as_text(text).splitlines())
    return header, [header._replace(text=text_line) for text_line in text_lines]


def _logfmt_as_json(line: str) -> str:
    """Rewrite a record such as `level=error msg="..." model=m` as a JSON record. Return any other line unchanged."""
    start = _LOGFMT_START.search(line) if "msg=" in line or "message=" in line else None
    if not (start and _LOGFMT.fullmatch(line, start.start())):
        return line
    try:
        fields = _LOGFMT_FIELD.findall(line, start.start())
        record = {name: json.loads(text, strict=False) if text[:1] == '"' else text for name, text in fields}
    except ValueError:
        return line
    if record.get("level", "").lower() == "info":  # a wrapper logs all of vLLM's output as info, even its errors
        del record["level"]
    return line[: start.start()] + json.dumps(record)


def _without_decoration(raw: str) -> str:
    """Return a line without its colours, and without the mark that a terminal, a pager or Ray added at its end."""
    text = _COLOUR.sub("", raw)
    added = _SUFFIX.search(text)
    return text[: added.start()].rstrip() if added else text


def _field(record: dict[str, Any], *keys: str) -> str:
    """Return the text of the first of these keys that a record has, or an empty string."""
    return next(filter(None, (_as_text(record.get(key)) for key in keys)), "")


def _as_text(value: Any) -> str:
    """Return a JSON string or integer as text, and "" for anything else. Half a surrogate pair becomes `?`."""
    return str(value).encode(errors="replace").decode() if isinstance(value, str | int) else ""


def _json_record(text: str) -> dict[str, Any] | None:
    """Return the line as a JSON log record, or None if it is not one."""
    if not (text.startswith('{"') and text.endswith("}")):
        return None
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if any(key in record for key in _JSON_TEXT) else None
