"""Writes Markdown, escaped so that text from a log, a model or a scenario cannot become markup."""

import re
from collections.abc import Iterable

from harness.base.text import shortened
from harness.report.tables import Table

_LONGEST_CODE = 1000
_CODE_OR_TAG = re.compile(r"\\.|(`++).*?(?<!`)\1(?!`)|<(?=[A-Za-z/!?])")
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Control characters, those that reverse the text's direction, and those that XML and UTF-8 cannot hold.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def showable(text: str) -> str:
    """Remove colour codes and control characters, and normalise line ends."""
    return _UNSHOWABLE.sub("", _ESCAPES.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def code(text: str) -> str:
    """Return text as inline code on one line, shortened if it is very long.

    Its fence has more backticks than any run of them in the text. Empty text gives "".
    """
    text = " ".join(showable(text).split())
    text = shortened(text, _LONGEST_CODE)
    fence = "`" * (_longest_fence(text) + 1)
    pad = " " if "`" in (text[:1], text[-1:]) else ""
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""


def block(text: str, language: str = "text") -> str:
    """Return text as a fenced code block."""
    text = showable(text).rstrip("\n")
    fence = "`" * max(3, _longest_fence(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def folded(summary: str, *paragraphs: str) -> str:
    """Return paragraphs that are hidden until the reader opens them, or "" if all are empty."""
    inside = "\n\n".join(map(without_html, filter(None, paragraphs)))
    return inside and f"<details><summary>{summary}</summary>\n\n{inside}\n\n</details>"


def lines_in_view(paragraphs: Iterable[str]) -> int:
    """Return how many lines of a document show while nothing is opened, with the blank ones between paragraphs."""
    return sum(2 if each.startswith("<details>") else each.count("\n") + 2 for each in paragraphs) - 1


def without_html(paragraph: str) -> str:
    """Escape any HTML tag in a paragraph's own words, which a crafted journal can put there. Code is left as it is."""
    if paragraph.startswith(("```", "<details>")):
        return paragraph
    return _CODE_OR_TAG.sub(lambda match: "&lt;" if match[0] == "<" else match[0], paragraph)


def table(content: Table) -> str:
    """Return a Markdown table."""
    rows = [[f"**{row[0]}**", *row[1:]] if n in content.bold else row for n, row in enumerate(content.rows)]
    lines = [content.header, ["---"] * len(content.header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def bullets(lines: Iterable[str]) -> str:
    """Return a Markdown list."""
    return "\n".join(f"- {line}" for line in lines)


def clipped(text: str, room: int) -> str:
    """Shorten text to about `room` characters. Keep its start, and more of its end, where errors are."""
    if len(text) <= room:
        return text
    head, tail = text[: room // 4], text[len(text) - room * 3 // 4 :]
    head = head.rpartition("\n")[0] or head
    tail = tail.partition("\n")[2] or tail
    return f"{head}\n[... {len(text) - len(head) - len(tail):,} characters left out ...]\n{tail}"


def _longest_fence(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
