"""Decodes a paste and cuts it into blocks. Undoes the changes that editors, terminals and Markdown make."""

import html
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from harness.base.decoding import NOT_TEXT, text_stream
from harness.base.errors import UsageError
from harness.importer.launch import CLOSE, DOLLAR, OPEN
from harness.scenario.values import as_text

MAX_BYTES = 8 * 1024 * 1024

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2212", "-")
    | dict.fromkeys(f"\u200b\u2060\ufeff\u00ad\x1a{OPEN}{CLOSE}{DOLLAR}", "")
)
_COLOUR = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]")
_LONG_DASH = re.compile(r"""(?<![^\s"'\[,])-?[\u2013\u2014]{1,2}-?(?=[A-Za-z])""")
_QUOTING = re.compile(r"(?: {0,3}> ?)+")
_REDIRECTION = re.compile(r"\s*>>? ?[^-\s]\S*( +2>&1)?( *&)? *")
FENCE = re.compile(r"\s*+(?:[-*] |\d+\. )?(?:(?:`{3,}+|~{3,}+)[^`]*|(?:</?(?:pre|code|details)>\s*)+)")
_HEREDOC = re.compile(r"""(?<!<)<<-? ?(['"\\]?)([A-Z_]+)\b['"]?""")
_TAG = re.compile(r"</?(?:pre|code)>|<br ?/?>")


@dataclass(frozen=True)
class Block:
    """The lines of a code block, of a here-document, or of the text between them."""

    line: int  # the number of its first line
    lines: list[str]
    expands: bool = False  # a here-document in which the shell fills in variables
    continued: bool = False  # the same script goes on in the next block


def read_text(stream: IO[bytes]) -> str:
    """Decode a paste, and remove its colour codes, HTML entities and typographic punctuation."""
    raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UsageError(f"this is over {MAX_BYTES // 1024**2} MiB", cure="of a log, the first 200 lines are enough")
    with text_stream(io.BytesIO(raw.replace(b"\r\r\n", b"\n")), "replace") as decoded:  # a terminal doubles the CR
        text = _COLOUR.sub("", decoded.read())
    if "\0" in text[:1024]:
        raise UsageError(NOT_TEXT)
    text = re.sub(r"&(?:quot|amp|lt|gt|nbsp|apos|#39|#x27);", lambda match: html.unescape(match[0]), text)
    return _LONG_DASH.sub("--", text.translate(_TYPOGRAPHY))


def written(value: Any) -> str:
    """Return a parsed value as text. A mapping or list was JSON without quotes around it, so it becomes JSON again."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(as_text(value))


def blocks(text: str) -> Iterator[Block]:
    """Cut the text into blocks at code fences and around here-documents."""
    block = Block(1, [])
    closer = None
    for number, line in enumerate(unquoted(text.split("\n")), 1):
        if line.strip() == closer or FENCE.fullmatch(line):
            yield replace(block, continued=line.strip() == closer)
            block = Block(number + 1, [])
            closer = None
            continue
        block.lines.append(_TAG.sub("", line).removesuffix("```") if "```" not in line[:-3] else line)
        if closer is None and (opened := _HEREDOC.search(line)):
            yield replace(block, continued=True)
            block = Block(number + 1, [], expands=not opened[1])
            closer = opened[2]
    yield block


def unquoted(lines: list[str]) -> Iterator[str]:
    """Yield the lines without the `>` of a Markdown quotation or of the prompt for a continued line."""
    depth = 0  # of the line on which the command began
    for before, line in zip(["", *lines], lines, strict=False):
        if not line.startswith(">", len(line) - len(line.lstrip(" "))):
            depth = 0
            yield line
            continue
        marks = _QUOTING.match(line)
        if not before.rstrip().endswith("\\"):
            depth = marks[0].count(">") if marks else 0
        rest = re.sub(r" {0,3}> ?", "", line, count=depth) if depth else line
        redirects = not _QUOTING.match(before) and _REDIRECTION.fullmatch(rest)
        yield rest if depth or redirects or not marks else line[marks.end() :]
