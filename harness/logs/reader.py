"""The reader of a whole log, which handles any size in bounded memory and skips text without an error."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from harness.base.decoding import NOT_TEXT, text_stream
from harness.base.errors import UsageError
from harness.base.redact import Redactor
from harness.logs import failed_request, stalls
from harness.logs.kinds import GRAVE_CUES, MILD_CUES, SERVED
from harness.logs.lines import LineParser
from harness.logs.reading import Reading
from harness.records.failure import Cause

_BLOCK = 64 * 1024
_UNREADABLE_SHARE = 0.15  # of the characters; in a compressed file, or UTF-16 without a mark, it is about half
_PIECE = 2048  # a block with a cue is searched again in pieces of about this size
_LONGEST_LINE = 1024 * 1024
# Every rank has logged its error within this much text after the engine's death.
_MOST_AFTER_DEATH = 4 * 1024 * 1024


def read_log(stream: IO[bytes], *, booting: bool = False) -> Reading:
    """Read a log up to its first fatal failure. `booting` says that the server is known never to have come up."""
    return _read(_blocks(stream), booting=booting)


def _read(blocks: Iterable[str], *, booting: bool = False) -> Reading:
    """Read the blocks of a log in order, until a little past its first fatal failure, and return what they showed.

    Parsing is slow, so text is skipped unless it has a cue, which is a word that may belong to an error, or the reading
    still waits for something. `booting` says that the server is known never to have come up.
    """
    reading = Reading(booting=booting)
    parser = LineParser()
    characters_after_death = 0
    margin = None  # the indentation of every line, as in a pasted block of code. None until there is text
    for number, block in enumerate(filter(None, blocks)):
        if margin is None:
            margin = _indentation(block)
        reading.empty = margin is None
        block, cues = _relevant_part(block, reading)
        if not cues and not reading.pending:
            continue
        # A pasted log fits in the first block. That is parsed whole, since learning its prefixes and the width
        # of its terminal takes many lines.
        pieces = [block] if number == 0 else _pieces(block)
        for piece in _needed(pieces, cues, reading):
            for line in parser.parse(piece, margin or 0):
                reading.feed(line)
        if reading.fatal:
            characters_after_death += len(block)
        if reading.finished or characters_after_death > _MOST_AFTER_DEATH:
            break
    return reading


def _indentation(text: str) -> int | None:
    """Return how many spaces all the lines of a text start with, or None if the text is blank."""
    return min(map(len, re.findall(r"(?m)^ *(?=\S)", text)), default=None)


def _needed(pieces: Iterable[str], cues: list[str], reading: Reading) -> Iterator[str]:
    """Yield each piece of the log that has one of the `cues` (words that may mark an error), or that `reading` needs.

    This is lazy, because what `reading` needs depends on the pieces that it has been fed so far.
    """
    for piece in pieces:
        if reading.needs(piece) or any(cue in piece for cue in cues):
            yield piece


def explain(log: str | os.PathLike[str] | IO[bytes]) -> Cause:
    """Return the first real failure in a log, given as a path or a binary stream. A healthy log has kind `none`."""
    if isinstance(log, str | os.PathLike):
        try:
            with Path(log).open("rb") as file:
                return explain(file)
        except OSError as error:
            raise UsageError(f"{log}: {error.strerror}") from None
    blocks = _blocks(log)
    first_block = next(filter(None, blocks))  # there always is one: even an empty log gives a newline
    # Bytes that are not text were decoded as U+FFFD, or are NULs. A rotated log may begin with NULs, so those pass.
    unreadable = first_block.count("\ufffd") + first_block.lstrip("\0").count("\0")
    if unreadable > len(first_block) * _UNREADABLE_SHARE:
        raise UsageError(f"{NOT_TEXT}. A compressed log can be piped in: zcat LOG | crashladder explain -")
    if _is_json_array(first_block):
        raise UsageError("this is a JSON array", cure="give its entries one to a line, as `jq -r '.[]'` prints them")
    reading = _read(chain([first_block], blocks))
    cause = Cause(message="the log is empty") if reading.empty else reading.explanation()
    redactor = Redactor(os.environ.items())
    return cause.model_copy(update={name: redactor.output(getattr(cause, name)) for name in ("message", "excerpt")})


def _is_json_array(start: str) -> bool:
    """Return True if the start of a file looks like one JSON array, and not like a log.

    An array that closes on the first line, with more lines after it, is only a line of a log.
    """
    first_line, _, rest = start.strip().partition("\n")
    return bool(re.match(r'\s*\[\s*["{]', start)) and not (rest and first_line.rstrip().endswith("]"))


def _blocks(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stream's text in blocks of whole lines. A process may log any bytes, so bad ones are replaced.

    A line longer than `_LONGEST_LINE` is split, to bound the memory. The last line always gets a newline.
    """
    unfinished_line = ""
    with text_stream(stream, "replace", needs_mark=True) as log:
        while data := log.read(_BLOCK):
            text = unfinished_line + data.replace("\xa0", " ")  # web pages indent with no-break spaces
            end = text.rfind("\n") + 1
            is_last_block = len(data) < _BLOCK
            if is_last_block or (not end and len(text) > _LONGEST_LINE):
                end = len(text)
            yield text + "\n" if is_last_block else text[:end]
            unfinished_line = text[end:]
    yield unfinished_line + "\n"  # it has text only if the log ended exactly at the end of a full block


def _relevant_part(block: str, reading: Reading) -> tuple[str, list[str]]:
    """Return the part of a block of log text that can matter, and the cues (words that may mark an error) in it.

    A mild cue, such as "Traceback", may belong to an error that the server survives, and a served request shows that it
    did. So the text before the block's last POST is dropped if that was served. But all is kept if the block has a
    grave cue, as of a crash, hang, failed request or code fence, or if `reading` has already met trouble.
    """
    # Only the first failed request is explained, so after that the cues of failed requests no longer count.
    grave_cues = (*GRAVE_CUES, *stalls.CUES, "\n```", *(() if reading.request.explained else failed_request.CUES))
    grave_found = [cue for cue in grave_cues if cue in block]
    last_served = SERVED.match(block, max(block.rfind('"POST '), 0))
    if last_served and not (
        grave_found or reading.fatal or reading.signalled or reading.stall.suspected or reading.request.unexplained
    ):
        # The served request's own line is kept, so that `reading` sees that the server lived on.
        block = block[block.rfind("\n", 0, last_served.start()) + 1 :]
    return block, grave_found + [cue for cue in MILD_CUES if cue in block]


def _pieces(block: str) -> Iterator[str]:
    """Split a block at line ends into pieces of about `_PIECE` characters."""
    start = 0
    while start < len(block):
        newline = block.find("\n", start + _PIECE)
        end = newline + 1 if newline >= 0 else len(block)
        yield block[start:end]
        start = end
