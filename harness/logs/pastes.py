"""What pasting does to a log: a terminal breaks its long lines, and an issue puts Markdown and prose around it."""

import re
from collections.abc import Sequence
from itertools import pairwise

from harness.logs import kinds
from harness.logs.prefixes import Stripped

# Markdown that ends a pasted log, or begins another.
BREAK = re.compile(r"\s*(?:```|~~~\w*$|#{2,4} [^#]+$|</?(?:details|summary|pre)\b)")

_NARROWEST = 70  # no terminal breaks lines before this column
_PYTHON = re.compile(r'  |Traceback \(|File "|During handling|The above exc|[a-z_.]*[A-Z]\w+(?::|$)')
_WHOLE_FRAME = re.compile(r'", line \d+, in [\w<>]+$')
_MARKUP = re.compile(r"\s*(?:[#|]|[-*] |\*\*\w|\d+\. |Title:|(?:\[?(?:Bug|Usage|Installation|Misc)\]?)?: )")
_WRITER_SPEAKS = re.compile(r"\b(?:I|[Ww]e|[Mm]y|[Oo]ur|happens|occurs|occurred when|seems|crashes)\b(?!/)")
_SENTENCE = re.compile(r"(?i)\b(?:an?|the|is|are|with|and|to|of|in|on|no|gets?|got|hits?|this|it|after)\s|[^\0-\x7f]")
_PROGRAM_SPEAKS = re.compile(r"[\[\]]|::|\(\)|\.\w+:\d")


def is_prose(text: str, start: int) -> bool:
    """Return True if a line is a person's sentence about a fault. `start` is where the fault's words begin in it."""
    before = text[:start]
    if _PROGRAM_SPEAKS.search(before) and not _MARKUP.match(text):
        return False
    return bool(_MARKUP.match(text) or "`" in before or _SENTENCE.search(before) or _WRITER_SPEAKS.search(text))


def unwrapped(raw: Sequence[str], stripped: Sequence[Stripped]) -> Sequence[str]:
    """Join the lines that a terminal broke at its width. Return `raw` itself if there are none.

    `stripped` has the same lines without their prefixes.
    """
    if max(map(len, raw), default=0) < _NARROWEST:
        return raw
    tagged = any(line.tags or line.level for line in stripped)
    loose = [_is_loose(line, tagged=tagged) for line in stripped]
    width = _width(raw, stripped, loose) if any(loose) else None
    if width is None:
        return raw
    joined = [[raw[0]]]
    for number, (above, line) in enumerate(pairwise(raw), 1):
        # A space in the last column may have been trimmed.
        if loose[number] and len(above) in (width, width - 1):
            rest = stripped[number]
            joined[-1] += [" " * (width - len(above)), line[len(line.rstrip()) - len(rest.text) :]]
        else:
            joined.append([line])
    return ["".join(parts) for parts in joined]


def _is_loose(line: Stripped, *, tagged: bool) -> bool:
    """Return True if a line may be the rest of the one above: nothing shows that a program began it.

    `tagged` says that other lines have vLLM's tags. Then another logger's prefix may have been added after the break.
    """
    if not line.text or line.tags or line.level or (line.origin and not tagged):
        return False
    text = line.text
    return not (_PYTHON.match(text) or BREAK.match(text) or kinds.NATIVE.search(text[:_NARROWEST]))


def _width(raw: Sequence[str], stripped: Sequence[Stripped], loose: Sequence[bool]) -> int | None:
    """Return the width at which lines were broken, or None.

    That is the length of the longest frame, if the loose line after it completes it. Or it is the length of the
    longest tagged line, if loose lines follow two different ones of that length.
    """
    tagged = [n for n, line in enumerate(stripped) if line.tags or line.level]
    frames = [n for n, line in enumerate(stripped) if line.text.startswith('  File "')]
    width, full = _longest(frames, raw, loose)
    if any(
        _WHOLE_FRAME.search(raw[n].ljust(width) + stripped[n + 1].text) or len(raw[n + 1]) >= width - 1 for n in full
    ):
        return width
    width, full = _longest(tagged, raw, loose)
    return width if len({re.sub(r"\d+", "", raw[n]) for n in full}) > 1 else None


def _longest(numbers: Sequence[int], raw: Sequence[str], loose: Sequence[bool]) -> tuple[int, list[int]]:
    """Return the length of the longest of these lines, and those of that length which a loose line follows."""
    width = max((_NARROWEST, *(len(raw[n]) for n in numbers)))
    return width, [n for n in numbers if len(raw[n]) >= width - 1 and n + 1 < len(raw) and loose[n + 1]]
