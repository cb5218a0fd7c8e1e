"""Decodes a paste and cuts it into blocks. Undoes the changes that editors, terminals and Markdown make."""

import html
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from harness.base.decoding import NOT_TEXT, text_stream
from harness.base.errors import UsageError
from harness.importer.launch import CLOSE, DOLLAR, OPEN, Block
from harness.scenario.values import as_text

MAX_BYTES = 8 * 1024 * 1024
_MOST_LINES = 200_000
_SHORTEN = "of a log, the first 200 lines and the failure are enough"

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb", '"')
    | dict.fromkeys("\u2018\u2019\u201a\u201b", "'")
    | dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2212", "-")
    | dict.fromkeys(f"\u200b\u2060\ufeff\u00ad\x1a{OPEN}{CLOSE}{DOLLAR}", "")
)
_COLOUR = re.compile(r"\x1b\[[\d;?]{0,40}[A-Za-z]")
_DASH_BEFORE_FLAG = re.compile(r"""(?<![^\s"'\[,])-?[\u2013\u2014]{1,2}-?(?=[A-Za-z])""")
_QUOTE_MARKS = re.compile(r"(?: {0,3}> ?)+")
_REDIRECTION = re.compile(r"\s*>>? ?[^-\s]\S*( +2>&1)?( *&)? *")
FENCE = re.compile(r"\s*+(?:[-*] |\d+\. )?(?:(?:`{3,}+|~{3,}+)[^`]*|(?:</?(?:pre|code|details)>\s*)+)")
# Markdown hides what follows a fence on its line, but the reporter meant it as the first line of the code.
_TYPED_ON_FENCE = re.compile(r"(?:```|~~~) *+(?:(?:ba|z)?sh |shell |python (?=[^-.]*$)|text )?([^\s`~]++[ =]++\S.*)")
_HEREDOC_START = re.compile(r"""(?<!<)<<-? ?(?P<quote>['"\\]?)(?P<end_word>[A-Za-z_]\w*+)['"]?""")
_LONGEST_DOCUMENT = 2000  # lines
_HTML_TAG = re.compile(r'(?P<quoted>"[^"]*+")|</?(?:pre|code)>|<br ?/?>')
_HTML_FENCE = re.compile(r"(?:\s*+</?(?:pre|code)>)++\s*+")


def read_text(stream: IO[bytes]) -> str:
    """Decode a paste, and remove its colour codes, HTML entities and typographic punctuation."""
    raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UsageError(f"this is over {MAX_BYTES // 1024**2} MiB", cure=_SHORTEN)
    if raw.count(b"\n") > _MOST_LINES:
        raise UsageError(f"this has over {_MOST_LINES:,} lines", cure=_SHORTEN)
    with text_stream(io.BytesIO(raw.replace(b"\r\r\n", b"\n")), "replace") as decoded:  # a terminal doubles the CR
        text = _COLOUR.sub("", decoded.read())
    if "\0" in text[:1024]:
        raise UsageError(NOT_TEXT)
    text = re.sub(r"&(?:quot|amp|lt|gt|nbsp|apos|#39|#x27);", lambda match: html.unescape(match[0]), text)
    # A curly apostrophe inside a word stays, since a plain one would end a quoted text.
    text = "\u2019".join(part.translate(_TYPOGRAPHY) for part in re.split(r"(?<=[A-Za-z])\u2019(?=[a-z])", text))
    return _DASH_BEFORE_FLAG.sub("--", text)


def line_at(text: str, index: int) -> int:
    """Return the number, from 1, of the line that has the character at this index."""
    return text.count("\n", 0, index) + 1


def in_lists_of(most: int, items: list[str]) -> list[str]:
    """Join items with commas into texts of at most so many each, since a long note is cut short."""
    return [", ".join(items[at : at + most]) for at in range(0, len(items), most)]


def written(value: Any) -> str:
    """Return a parsed value as text. A mapping or list was JSON without quotes around it, so it becomes JSON again."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(as_text(value))


def blocks(text: str) -> Iterator[Block]:
    """Cut a paste into blocks at Markdown's code fences, which are in no block. Its here-documents follow a block."""
    block = Block(1, [])
    is_html = True  # between Markdown's own fences, a tag is text, as it may be in a prompt
    for number, line in enumerate(unquoted(text.split("\n")), 1):
        is_fence = FENCE.fullmatch(line) and (is_html or not _HTML_FENCE.fullmatch(line))
        # A fence is often left open. So one that names a language always starts code, and the form's heading ends it.
        if is_fence or re.match(r"### .{0,4}Describe the bug", line):
            yield from _with_documents(block)
            is_markdown = re.search(r"(?:```|~~~) *\w", line) or (re.search("```|~~~", line) and not block.is_code)
            is_html = not is_markdown
            block = Block(number + 1, [], is_code=bool(is_markdown or re.search(r"<pre>|<code>", line)))
            if typed_on_fence := _TYPED_ON_FENCE.search(line):
                block = Block(number, [typed_on_fence[1]], is_code=True)
        elif "```" in line[:-3]:
            block.lines.append(line)
        else:
            block.lines.append((_HTML_TAG.sub(r"\g<quoted>", line) if is_html else line).removesuffix("```"))
            if line.endswith("```"):  # a fence that is stuck to the line's end
                yield from _with_documents(block)
                is_html = block.is_code
                block = Block(number + 1, [], is_code=not block.is_code)
    yield from _with_documents(block)


def _with_documents(block: Block) -> list[Block]:
    """Return a block, and then each here-document in it as a block of its own.

    A document's lines become empty in the outer block, and its `<<EOF` becomes `<@LINE`, with its first line's number.
    """
    lines = block.lines
    stripped = [line.strip() for line in lines]
    documents = []
    for at in range(len(lines)):
        opened = _HEREDOC_START.search(lines[at]) if "<<" in lines[at] else None
        if opened and opened["end_word"] in stripped[at : at + _LONGEST_DOCUMENT]:
            end = stripped.index(opened["end_word"], at)
            first_line = block.line + at + 1
            documents.append(Block(first_line, lines[at + 1 : end], is_code=True, expands=not opened["quote"]))
            lines[at : end + 1] = [lines[at].replace(opened[0], f" <@{first_line}", 1)] + [""] * (end - at)
    return [block, *documents]


def unquoted(lines: list[str]) -> Iterator[str]:
    """Yield each line without the leading `>` of a Markdown quotation, or of a shell's prompt for a continued line.

    A line that continues a command keeps a `>` that redirects its output, as in `> server.log`.
    """
    quote_depth = 0  # how many `>` the command's first line has
    for previous, line in zip(["", *lines], lines, strict=False):
        if not line.lstrip(" ").startswith(">"):
            quote_depth = 0
            yield line
            continue
        marks = _QUOTE_MARKS.match(line)
        continues_command = previous.rstrip().endswith("\\")
        if not continues_command:
            quote_depth = marks[0].count(">") if marks else 0
        # Remove only as many `>` as the command's first line has. One that is left may be a redirection.
        rest = re.sub(r" {0,3}> ?", "", line, count=quote_depth) if quote_depth else line
        redirects = not _QUOTE_MARKS.match(previous) and _REDIRECTION.fullmatch(rest)
        if quote_depth or redirects or not marks:
            yield rest
        else:  # the `>` is the shell's prompt
            yield line[marks.end() :]
