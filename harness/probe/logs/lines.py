"""The parser of one log line, which strips colours, timestamps and prefixes, and notes which process wrote it."""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\u001b|\\033|\ufffd|\u241b)\[[0-9;?]*[A-Za-z]|\[[0-9;]{1,9}m|\ufeff")
_LEVEL = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
# Each takes at most one space after it, so that a traceback keeps its indentation.
_PREFIX = re.compile(
    rf"""
      \((?P<process>[A-Za-z][\w:.-]*)\ pid=\d+(?:,\ ip=[\d.]+)?\)\ ?    # vLLM and Ray
    | (?P<level>{_LEVEL})\ +(?:\d{{4}}-)?\d\d-\d\d\ [\d:.,]+\ \[?[\w./<>-]+:\d+\]\ ?
    | (?P<uvicorn>{_LEVEL}):\ {{1,5}}(?=\S)
    | (?P<origin>\[rank\d+\]:|\[pod/[^\]]+\]|[A-Za-z][\w.-]*\ +\||\ {{0,3}}\d{{1,4}}:(?=\ ))\ ?
    | \[?\d{{4}}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?(?:\ std(?:out|err)\ [FP])?\ ?
    | [A-Z][a-z]{{2}}\ +\d+\ \d\d:\d\d:\d\d\ \S+\ \S+\[\d+\]:\ ?        # journald
    | \ *[|+]\ (?=\ *\S)                                                # an exception group's margin
    | >\ ?                                                              # quoted in Markdown
    """,
    re.VERBOSE,
)
_RANK_PREFIXES = re.compile(r"(?:\((?:Worker|EngineCore)\w* pid=\d+\) )+")
_MAX_RANKS = 64
_JSON_TEXT = ("log", "message", "msg", "exc_info", "exception", "stack_info")
_JSON_PROCESS = ("vllm_process_name", "processName", "process_name")


class Line(NamedTuple):
    """The text of one log line without its prefixes, and what those prefixes said."""

    text: str
    writer: str  # differs between processes whose lines are interleaved
    process: str  # such as EngineCore or Worker_TP1; empty where the line does not say
    level: str


class Untangler:
    """A repair for logs in which ranks have written in the middle of one another's lines.

    With unbuffered output, vLLM writes a prefix and its text separately, so two ranks can produce `(A) (B) text of A`
    and then a bare `text of B`. The texts come in the order of their prefixes.
    """

    def __init__(self) -> None:
        self._waiting: deque[str] = deque(maxlen=_MAX_RANKS)

    def untangle(self, raw: str) -> str:
        """Return a raw line with the prefix of the rank that wrote it. Call this on each line, in order."""
        if not self._waiting and ") (" not in raw:
            return raw
        text = _COLOUR.sub("", raw)
        if match := _RANK_PREFIXES.search(text):
            prefixes = re.findall(r"\(.*?\) ", match[0])
            # A process can also carry its parent's prefix, or an older name of its own.
            pids = {prefix.rpartition("=")[2] for prefix in prefixes}
            roles = {prefix[:4] for prefix in prefixes}
            if len(pids) < len(prefixes) or len(roles) > 1:
                return raw
            self._waiting.extend(prefixes)
            return text[: match.start()] + self._waiting.popleft() + text[match.end() :]
        if self._waiting and " pid=" not in text:
            start = found.start() if (found := re.search(rf"(?:{_LEVEL}) \d\d-", text)) else 0
            return text[:start] + self._waiting.popleft() + text[start:]
        return raw


def parse_line(raw: str, writer: str = "", process: str = "", level: str = "") -> Iterator[Line]:
    """Yield the text of one raw log line, or each line in a JSON record. The other arguments are defaults."""
    text, position = _COLOUR.sub("", raw).rstrip(), 0
    while match := _PREFIX.match(text, position):
        position = match.end()
        process = match["process"] or process
        level = match["level"] or match["uvicorn"] or level
        if match["process"] or match["origin"]:
            writer += match[0].strip()
    text = text[position:]
    record = _json_record(text)
    if record is None:
        yield Line(text, writer, process, level)
        return
    process = _field(record, *_JSON_PROCESS) or process
    writer += process + _field(record, "process", "pid")
    level = (_field(record, "levelname", "level") or level).upper()
    for key in _JSON_TEXT:
        value = record.get(key)
        for inner in value if isinstance(value, list) else [value]:
            for part in _as_text(inner).splitlines():
                yield from parse_line(part, writer, process, level)


def _field(record: dict[str, Any], *keys: str) -> str:
    """Return the text of the first of these keys that a record has, or an empty string."""
    return next(filter(None, (_as_text(record.get(key)) for key in keys)), "")


def _as_text(value: Any) -> str:
    """Return a JSON string or number as text, and anything else as none. JSON can hold half of a surrogate pair."""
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
