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
_AFTERMATH = 4 * 1024 * 1024


def read_log(stream: IO[bytes], *, booting: bool = False) -> Reading:
    """Read a log up to its first fatal failure. `booting` says that the server is known never to have come up."""
    return _read(_blocks(stream), booting=booting)


def _read(blocks: Iterable[str], *, booting: bool = False) -> Reading:
    """Read the blocks of a log in order, until a little past its first fatal failure. Skip text that cannot matter."""
    reading = Reading(booting=booting)
    parser = LineParser()
    aftermath = 0  # characters since the engine died
    margin = None  # a log pasted as a block of code is indented throughout
    for number, block in enumerate(filter(None, blocks)):
        if margin is None:
            margin = _indentation(block)
        reading.empty = margin is None
        block, cues = _relevant_part(block, reading)
        if not cues and not reading.pending:
            continue
        # A paste fits in the first block. It is read whole, since its lines show one another's prefixes and width.
        pieces = [block] if number == 0 else _pieces(block)
        for piece in _needed(pieces, cues, reading):
            for line in parser.parse(piece, margin or 0):
                reading.feed(line)
        if reading.fatal:
            aftermath += len(block)
        if reading.finished or aftermath > _AFTERMATH:
            break
    return reading


def _indentation(text: str) -> int | None:
    """Return how many spaces all the lines of a text start with, or None if the text is blank."""
    return min(map(len, re.findall(r"(?m)^ *(?=\S)", text)), default=None)


def _needed(pieces: Iterable[str], cues: list[str], reading: Reading) -> Iterator[str]:
    """Yield each piece of text that has one of the cues, or that the reading needs when its turn comes."""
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
    start = next(filter(None, blocks))
    if start.count("\ufffd") + start.lstrip("\0").count("\0") > len(start) * _UNREADABLE_SHARE:
        raise UsageError(f"{NOT_TEXT}. A compressed log can be piped in: zcat LOG | crashladder explain -")
    if _is_json_array(start):
        raise UsageError("this is a JSON array", cure="give its entries one to a line, as `jq -r '.[]'` prints them")
    reading = _read(chain([start], blocks))
    cause = Cause(message="the log is empty") if reading.empty else reading.explanation()
    redactor = Redactor(os.environ.items())
    return cause.model_copy(update={name: redactor.output(getattr(cause, name)) for name in ("message", "excerpt")})


def _is_json_array(start: str) -> bool:
    """Return True if a text starts as a JSON array. One that ends on the first of several lines is a line of a log."""
    first, _, rest = start.strip().partition("\n")
    return bool(re.match(r'\s*\[\s*["{]', start)) and not (rest and first.rstrip().endswith("]"))


def _blocks(stream: IO[bytes]) -> Iterator[str]:
    """Yield the stream's text in blocks of whole lines. A process may log any bytes, so bad ones are replaced."""
    rest = ""
    with text_stream(stream, "replace", needs_mark=True) as log:
        while data := log.read(_BLOCK):
            text = rest + data.replace("\xa0", " ")  # web pages indent with no-break spaces
            end = text.rfind("\n") + 1
            if len(data) < _BLOCK or (not end and len(text) > _LONGEST_LINE):  # a paste may lack its last newline
                end = len(text)
            yield text[:end] if len(data) == _BLOCK else text + "\n"
            rest = text[end:]
    yield rest + "\n"


def _relevant_part(block: str, reading: Reading) -> tuple[str, list[str]]:
    """Return the part of a block that can matter, and the cues that it contains.

    The server survived any mild error before the last request that it answered, so that text is dropped, unless
    it may explain a failed request, or belongs to another code block of an issue.
    """
    wanted = (*GRAVE_CUES, *stalls.CUES, "\n```", *(() if reading.request.explained else failed_request.CUES))
    grave = [cue for cue in wanted if cue in block]
    served = SERVED.match(block, max(block.rfind('"POST '), 0))
    if served and not (
        grave or reading.fatal or reading.signalled or reading.stall.suspected or reading.request.unexplained
    ):
        block = block[block.rfind("\n", 0, served.start()) + 1 :]
    return block, grave + [cue for cue in MILD_CUES if cue in block]


def _pieces(block: str) -> Iterator[str]:
    """Split a block at line ends into pieces of about `_PIECE` characters."""
    start = 0
    while start < len(block):
        end = block.find("\n", start + _PIECE) + 1 or len(block)
        yield block[start:end]
        start = end
