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
    """Return True if a line is a person's sentence about a fault, as in the text of an issue, and not a log line.

    `start` is the index at which the fault's own words begin. Markdown at the start of the line always means prose.
    Otherwise, code-like text before the fault, such as brackets or `file.py:12`, means that a program wrote it.
    Failing that, prose shows in a backtick or a word such as "the" before the fault, or in "I" or "seems" anywhere.
    """
    before_fault = text[:start]
    if _PROGRAM_SPEAKS.search(before_fault) and not _MARKUP.match(text):
        return False
    return bool(
        _MARKUP.match(text) or "`" in before_fault or _SENTENCE.search(before_fault) or _WRITER_SPEAKS.search(text)
    )


def unwrapped(raw: Sequence[str], stripped: Sequence[Stripped]) -> Sequence[str]:
    """Join the lines that a terminal broke at its width. Return `raw` itself if there are none.

    `stripped` has the same lines as `raw`, without their prefixes. A line is joined to the one above if that one fills
    the terminal's width, and nothing shows that a program began a new line.
    """
    if max(map(len, raw), default=0) < _NARROWEST:
        return raw
    log_has_tags = any(line.tags or line.level for line in stripped)
    may_continue = [_may_be_continuation(line, log_has_tags=log_has_tags) for line in stripped]
    width = _terminal_width(raw, stripped, may_continue) if any(may_continue) else None
    if width is None:
        return raw
    joined = [[raw[0]]]
    for number, (above, line) in enumerate(pairwise(raw), 1):
        # A space in the last column may have been trimmed.
        if may_continue[number] and len(above) in (width, width - 1):
            trimmed_space = " " * (width - len(above))
            # Another logger may have put its prefix on the second half too. That is left out.
            prefix_length = len(line.rstrip()) - len(stripped[number].text)
            joined[-1] += [trimmed_space, line[prefix_length:]]
        else:
            joined.append([line])
    return ["".join(parts) for parts in joined]


def _may_be_continuation(line: Stripped, *, log_has_tags: bool) -> bool:
    """Return True if a line may be the rest of the one above, because nothing shows that a program began it.

    A line was begun by a program if it has vLLM's tags or level, or starts like Python's output, Markdown or a native
    fault. Another logger's prefix (`origin`) shows that too, but not if `log_has_tags`, which says that other lines
    have vLLM's tags. Then that prefix may have been added after the terminal broke the line.
    """
    if not line.text or line.tags or line.level or (line.origin and not log_has_tags):
        return False
    text = line.text
    return not (_PYTHON.match(text) or BREAK.match(text) or kinds.NATIVE.search(text[:_NARROWEST]))


def _terminal_width(raw: Sequence[str], stripped: Sequence[Stripped], may_continue: Sequence[bool]) -> int | None:
    """Return the width at which a terminal broke the lines, or None if nothing shows that it did.

    The three lists have one entry for each line: as written, without prefixes, and whether it may be the rest of the
    line above. Two things show a width. The longest `File "..."` line of a traceback does, if the next line completes
    it or is as long. Or else the longest line with vLLM's prefix does, if two lines of that length differ in more than
    their numbers, and both may be continued.
    """
    tagged_lines = [n for n, line in enumerate(stripped) if line.tags or line.level]
    frame_lines = [n for n, line in enumerate(stripped) if line.text.startswith('  File "')]
    width, full_lines = _longest_lines(frame_lines, raw, may_continue)
    # A space in the last column may have been trimmed: `ljust` puts it back, and `width - 1` allows for it.
    if any(
        _WHOLE_FRAME.search(raw[n].ljust(width) + stripped[n + 1].text) or len(raw[n + 1]) >= width - 1
        for n in full_lines
    ):
        return width
    width, full_lines = _longest_lines(tagged_lines, raw, may_continue)
    return width if len({re.sub(r"\d+", "", raw[n]) for n in full_lines}) > 1 else None


def _longest_lines(indexes: Sequence[int], raw: Sequence[str], may_continue: Sequence[bool]) -> tuple[int, list[int]]:
    """Return a possible width of the terminal, and the indexes of the lines that may have been broken at it.

    Only the lines of `raw` at `indexes` are looked at. The width is the length of the longest, and at least
    `_NARROWEST`. A line may have been broken if it fills that width and `may_continue` is True for the next line.
    """
    width = max((_NARROWEST, *(len(raw[n]) for n in indexes)))
    # One character less also fills the width, since a space in the last column may have been trimmed.
    return width, [n for n in indexes if len(raw[n]) >= width - 1 and n + 1 < len(raw) and may_continue[n + 1]]
