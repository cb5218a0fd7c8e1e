"""Writes Python statements in 88 columns, from plain values and pieces of code.

vLLM's formatter gives each item of a long list a line of its own, which would not fit in a short file. So a statement
that needs several lines is filled like a paragraph, and marked for the formatter to leave alone.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

WIDTH = 88
_SKIP = "  # fmt: skip"
_LONGEST_TEXT = 56  # characters of a string on one line, which leaves room for the indent and a key
_LONGEST_BYTES = 74  # these have a statement to themselves
# Marks in the text of an expression. No literal holds them, because control characters are escaped there.
_SPACE, _NEW_LINE, _OPEN, _CLOSE = "\1", "\2", "\3", "\4"
_SHORT_GROUP = re.compile(f"{_OPEN}[^{_OPEN}{_CLOSE}{_NEW_LINE}]{{0,32}}{_CLOSE}")  # it is kept on one line


@dataclass(frozen=True)
class Slot:
    """A value inside a piece of code. If it becomes a parameter of the test, it has this name."""

    name: str
    value: Any


@dataclass(frozen=True)
class Code:
    """An expression: source text, with values in slots."""

    parts: tuple[str | Slot, ...]


@dataclass(frozen=True)
class Spread:
    """`*name` in a list, or `**name` as the key of a dict."""

    name: str


def code(*parts: str | Slot) -> Code:
    """Return the expression that these parts spell. A line may break at `~`."""
    return Code(tuple(part.replace("~", _SPACE) if isinstance(part, str) else part for part in parts))


def call(function: str, *arguments: Slot | str, **keywords: Any) -> Code:
    """Return a call. An argument that is a string is source text."""
    given = [[each] for each in arguments] + [[f"{name}=", Slot(name, value)] for name, value in keywords.items()]
    inner = [part for each in given for part in (",~", *each)][1:]
    return code(f"{function}({_OPEN}", *inner, f"{_CLOSE})")


def bracketed(opening: str, *parts: str | Slot, closing: str) -> Code:
    """Return code between brackets, inside which its lines may break."""
    return code(opening + _OPEN, *parts, _CLOSE + closing)


def statement(start: str, value: Any, indent: int = 0, *, tight: bool = False) -> list[str]:
    """Return the lines of `start` followed by a value. With `tight`, brackets get no lines of their own."""
    text, margin = " " * indent + start + _written(value), " " * indent
    if len(flat := _flat(text)) <= WIDTH and _NEW_LINE not in text:
        return [flat]
    head, inner, tail = _split_at_brackets(text)
    if not inner:
        return [flat]
    inner = _SHORT_GROUP.sub(lambda group: _flat(group[0]), inner)
    if tight:
        return _filled(head + inner + tail + _SKIP, margin + "    ")
    return [_flat(head), *_filled(f"{margin}    {inner}", margin + "    "), margin + _flat(tail) + _SKIP]


def _flat(text: str) -> str:
    return re.sub(f"[{_OPEN}{_CLOSE}]", "", text).replace(_SPACE, " ").replace(_NEW_LINE, " ")


def _split_at_brackets(text: str) -> tuple[str, str, str]:
    """Return the text before, inside and after the first pair of brackets."""
    depth, start = 0, text.find(_OPEN)
    for place, character in enumerate(text):
        depth += (character == _OPEN) - (character == _CLOSE)
        if character == _CLOSE and not depth:
            return text[:start], text[start + 1 : place], text[place + 1 :]
    return text, "", ""


def _filled(text: str, margin: str) -> list[str]:
    """Break text into full lines. Each line but the first starts with `margin`."""
    first, *pieces = re.split(f"(?=[{_SPACE}{_NEW_LINE}])", text)
    lines = [_flat(first)]
    for piece in pieces:
        if piece[0] == _NEW_LINE or len(lines[-1] + _flat(piece)) > WIDTH:
            lines.append(margin + _flat(piece[1:]))
        else:
            lines[-1] += _flat(piece)
    return [part for line in lines for part in _within_width(line, margin)]


def _within_width(line: str, margin: str) -> Iterator[str]:
    """Break a line that is still too long after an opening bracket or a key, outside of its strings."""
    while len(line) > WIDTH:
        marks = re.finditer(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|([(\[{]|: )""", line)
        places = [mark.end() for mark in marks if mark[1] and len(margin) + 4 < mark.end() <= WIDTH]
        if not places:
            break
        yield line[: places[-1]].rstrip()
        line = f"{margin}    {line[places[-1] :]}"
    yield line


def _written(value: Any) -> str:
    """Return a value as source text, with marks where its lines may break."""
    match value:
        case Code(parts):
            return "".join(part if isinstance(part, str) else _written(part.value) for part in parts)
        case Spread(name):
            return f"*{name}"
        case dict():
            items = (
                f"**{k.name}" if isinstance(k, Spread) else f"{_written(k)}: {_written(v)}" for k, v in value.items()
            )
            return "{" + _OPEN + f",{_SPACE}".join(items) + _CLOSE + "}"
        case list() | tuple():
            opening, closing = "[]" if isinstance(value, list) else "()"
            return opening + _OPEN + "".join(_items(value)) + _CLOSE + closing
        case str():
            return _string(value)
        case bytes():
            return _string(value.decode("ascii"), "b", _LONGEST_BYTES)
        case float() if not math.isfinite(value):
            return f'float("{value}")'
    return repr(value)


def _items(values: list[Any] | tuple[Any, ...]) -> Iterator[str]:
    """Yield the items of a list with their commas. A flag stays on the line of its value."""
    for index, value in enumerate(values):
        if index:
            is_value = _is_flag(values[index - 1]) and not _is_flag(value)
            yield ", " if is_value else f",{_SPACE}"
        yield _written(value)


def _is_flag(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("--")


def _string(text: str, prefix: str = "", longest: int = _LONGEST_TEXT) -> str:
    """Return a string literal, in several pieces if it is long."""
    pieces, length = [""], 0
    for character in text:
        size = len(ascii(character)) - 2 + (character in "\"'")
        if length + size > longest:
            pieces.append("")
            length = 0
        pieces[-1] += character
        length += size
    literals = [prefix + _literal(piece) for piece in pieces]
    return literals[0] if len(pieces) == 1 else f"({_OPEN}{_NEW_LINE.join(literals)}{_CLOSE})"


def _literal(text: str) -> str:
    """Quote text in ASCII, with double quotes unless they need more escapes."""
    quote = "'" if text.count('"') > text.count("'") else '"'
    escaped = (f"\\{quote}" if each == quote else each if each in "\"'" else ascii(each)[1:-1] for each in text)
    return quote + "".join(escaped) + quote
