"""The prefixes of log lines: vLLM's own, which are known, and those of any other logger, which are learnt.

Some text always stands at the start of what a program wrote: vLLM's own tags, and the lines of a traceback. Whatever
comes before such an anchor was added by a logger. Its shape is then stripped from every line that shares it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.logs import kinds

LEVELS = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
# Each takes at most one space after it, so that a traceback keeps its indentation.
_TAG = (
    r"\((?P<process>[A-Za-z][\w:.-]*)?(?: ?[\w-]+=[\w.-]+,?){0,3}? ?pid=\d+(?:, ip=[\d.]+)?\) ?"
    rf"|(?P<level>{LEVELS}) +(?:\d{{4}}-)?\d\d-\d\d [\d:.,]+ \[?[\w./<>-]+:\d+\] ?"
    rf"|(?P<uvicorn>{LEVELS}): {{1,5}}(?=\S)"
)
_OWN = re.compile(rf"\s*(?:{_TAG})| +[|+] (?= *\S)")  # Python draws the margin in an exception group
_EXCEPTION = r"(?<![\w.])[\w.]*[a-z](?:Error|Exception)\b"
_USAGE = kinds.USAGE.pattern.replace("^", r"(?<!\S)")
_ANCHOR = re.compile(
    rf'{_TAG}|Traceback \(most recent call last\)|(?P<frame>File "[^"]*", line \d)'
    # These also occur in the middle of a message, so what comes before them must look like a logger's work.
    rf'|(?P<weak>{_EXCEPTION}(?::|$)|\{{"\w+": ?'
    rf"|{_USAGE}|Fatal Python|terminate called|double free|free\(\)|=========)"
)
_LONGEST = 300  # of a prefix
_MOST_SHAPES = 16
_MOST_LAYERS = 8  # of prefixes on one line, and of shapes that are learnt from one sample
_SHARED_BY = 3  # this many lines make any text before an anchor a prefix

_NUMBER = r"\d[\d.,]*"
_CLOCK = re.compile(r"\d\d:\d\d:\d\d")
_TIME = re.compile(r"\d+(?:[-/:.,T+]\d+)+")
_FIELD = r"[^\s\[\]()|:]"
_SENTENCE = re.compile(r"[A-Za-z]+ [a-z]+ [a-z]+\b|(?<!\S)[A-Z]?[a-z]+[:,.]?$|['\"`=]$")
_FOREIGN_LEVEL = re.compile(r"\b(?:DEBUG|WARNING|ERROR|CRITICAL)\b")  # at INFO, wrappers relay all that vLLM prints


class Stripped(NamedTuple):
    """A line without its prefixes, and what those said."""

    text: str
    tags: str  # vLLM's and Ray's tags with the process and its id
    origin: str  # the prefixes of other loggers, without their times
    process: str
    level: str


class Prefixes:
    """The prefixes of one log. It learns more of them from each sample that it strips."""

    def __init__(self) -> None:
        self._shapes: list[tuple[str, str]] = []  # each as it was seen, and with any words; the oldest first
        self._patterns: list[re.Pattern[str]] = []

    def strip(self, lines: Sequence[str]) -> list[Stripped]:
        """Return each line without its prefixes."""
        stripped = [self._strip_line(line) for line in lines]
        for _ in range(_MOST_LAYERS):
            shape = next((shape for shape in _shapes_in(stripped) if shape not in self._shapes), None)
            if shape is None:
                break
            self._shapes = [*self._shapes[1 - _MOST_SHAPES :], shape]
            exact, loose = (
                sorted(filter(None, each), key=len, reverse=True) for each in zip(*self._shapes, strict=True)
            )
            self._patterns = [re.compile(pattern) for pattern in (*exact, *loose)]
            stripped = [self._strip_line(line) for line in lines]
        return stripped

    def _strip_line(self, text: str) -> Stripped:
        """Take vLLM's tags and each learnt prefix off the start of a line, and return the rest with what they said."""
        tags = origin = process = level = ""
        for _ in range(_MOST_LAYERS):
            if match := _OWN.match(text):
                process = match["process"] or process
                level = match["level"] or match["uvicorn"] or level
                tags += match[0].strip() if "pid=" in match[0] else ""
            elif match := next(filter(None, (pattern.match(text) for pattern in self._patterns)), None):
                origin += " ".join(_TIME.sub("0", match[0]).split())
                if named := _FOREIGN_LEVEL.search(match[0]):
                    level = named[0]
            else:
                break
            text = text[match.end() :]
        return Stripped(text, tags, origin, process, level)


def _shapes_in(lines: Sequence[Stripped]) -> Iterator[tuple[str, str]]:
    """Yield the shape of each prefix that these lines still have before an anchor, the shortest first."""
    gaps: dict[str, int] = {}  # by prefix: the spaces between it and the program's own text
    sure = set()
    for line in lines:
        # After vLLM's own level comes its message.
        anchor = None if line.level else _ANCHOR.search(line.text, 0, 2 * _LONGEST)
        before = line.text[: anchor.start()] if anchor else ""
        if anchor and 0 < len(before.strip()) <= _LONGEST and not _is_message(before):
            prefix = re.sub(r"\d", "0", before.strip())
            gap = len(before) - len(before.rstrip()) - (2 if anchor["frame"] else 0)
            gaps[prefix] = min(gap, gaps.get(prefix, gap))
            if not anchor["weak"]:
                sure.add(prefix)
    for prefix in sorted(gaps, key=len)[: 4 * _MOST_LAYERS]:
        exact, loose = _shape(prefix, gaps[prefix])
        if _is_stamp(prefix) or (prefix in sure and _is_shared(exact, lines)):
            yield exact, loose


def _is_message(text: str) -> bool:
    """Return True if the text before an anchor is JSON or reports an error itself, and so must not be stripped."""
    return bool(re.search(rf'{_EXCEPTION}|^{{"', text) or kinds.FATAL.search(text) or kinds.NATIVE.search(text))


def _is_stamp(prefix: str) -> bool:
    """Return True if one line is enough to show a prefix: it has a number or a mark, and is no sentence."""
    return bool(re.search(r"[\d\[|>│]", prefix)) and not _SENTENCE.search(prefix)


def _is_shared(pattern: str, lines: Sequence[Stripped]) -> bool:
    """Return True if several lines start with this pattern, or both of two."""
    return sum(bool(re.match(pattern, line.text)) for line in lines) >= max(2, min(_SHARED_BY, len(lines)))


def _shape(prefix: str, gap: int) -> tuple[str, str]:
    """Return a pattern for a prefix with any numbers, and one with any words too, such as another level or thread.

    The second is empty unless the prefix has the time of day. Without that it would match ordinary text.
    """
    spaces = max(gap, 1)
    end = rf"(?:\s{{1,{spaces}}}|$)" if prefix[-1].isalnum() and gap > 0 else rf"\s{{0,{spaces}}}"
    exact = "".join(map(_exact_part, re.findall(rf"{_NUMBER}|\s+|.", prefix)))
    loose = "".join(map(_loose_part, re.findall(rf"{_FIELD}+|\s+|.", prefix)))
    return rf"\s*+{exact}{end}", rf"\s*+{loose}{end}" if _CLOCK.search(prefix) else ""


def _exact_part(part: str) -> str:
    """Return the pattern for a number, a run of spaces or one other character."""
    if part[0].isdecimal():
        return rf"{_NUMBER}+"
    return r"\s++" if part.isspace() else re.escape(part)


def _loose_part(part: str) -> str:
    """Return the pattern for a word, a run of spaces or a mark. No word is ever taken from an exception's name."""
    if part[0].isdecimal():
        return rf"\d{_FIELD}*+"
    return rf"(?!{_EXCEPTION}){_FIELD}++" if re.search(r"\w", part) else _exact_part(part)
