"""Names, by its lines, whatever part of a paste is neither in the scenario nor in another note."""

import re
import sys
from collections.abc import Iterator
from itertools import groupby

from harness.importer.commands import first_words
from harness.importer.launch import Block, Command, Paste
from harness.importer.prose import LOG_LINE
from harness.importer.text import in_lists_of

# Punctuation, markup, and the words of vLLM's form for a bug report.
_SAYS_NOTHING = re.compile(
    r"\W*|\s*(?:</?(?:details|summary|pre|code|p|br|div)>\s*)+|\s*<summary>The output of.*|#!/.*"
    r"|_No response_|Your output of .* here"
    r"|### \W*(?:Your current environment|Describe the bug|Before submitting a new issue|Model Input Dumps)\W*"
    r"|- \[.\] Make sure you already searched.*"
)
_IMPORT = re.compile(r"\s*(?:import ([\w]+)[\w.]*(?: as \w+)?|from (\w+)[\w.]* import [\w, ]+)")
# Importing any other module may patch vLLM.
_HARMLESS_MODULES = {*sys.stdlib_module_names, "vllm", "openai", "requests", "httpx", "aiohttp", "torch", "numpy"}
_COMMENT = re.compile(r"(?<!\S)#\W{0,80}\w")
_REPORTS_THE_HOST = re.compile(r"collect[-_]env")
_COMMANDS_PER_NOTE = 4
_RANGES_PER_NOTE = 16
_MOST_COMMANDS = 60
_MOST_RANGES = 160

# Each note has a place for the numbers of the lines.
_HOST = "the reporter's hardware, packages and other variables, on {}"
_LOG = "the log on {}, apart from any failure in look_for"
_CODE = "the code or output on {}, apart from the values that the scenario has"
_TEXT = "the text on {}, apart from what is guessed from it; read it"


def notes(paste: Paste, unused_commands: list[Command]) -> Iterator[str]:
    """Yield notes that name each unused command, and every line of the paste that nothing has accounted for."""
    yield from _commands([each for each in unused_commands if not _REPORTS_THE_HOST.search(first_words(each.words))])
    ranges: dict[str, list[range]] = {}
    accounted = paste.accounted | paste.python
    for block in paste.blocks:
        for note, lines in _unread(block, accounted):
            ranges.setdefault(note, []).append(lines)
    for note, spans in ranges.items():
        spans.sort(key=lambda span: span.start)
        if spans[_MOST_RANGES:]:
            spans[_MOST_RANGES:] = [range(spans[_MOST_RANGES].start, spans[-1].stop)]
        for at in range(0, len(spans), _RANGES_PER_NOTE):
            yield note.format(_lines(spans[at : at + _RANGES_PER_NOTE]))


def _commands(commands: list[Command]) -> Iterator[str]:
    named = list(dict.fromkeys(f"`{first_words(each.words)}` (line {each.line})" for each in commands))
    yield from in_lists_of(_COMMANDS_PER_NOTE, named[:_MOST_COMMANDS])
    if named[_MOST_COMMANDS:]:
        yield f"{len(named) - _MOST_COMMANDS} more commands, up to line {max(each.line for each in commands)}"


def _unread(block: Block, accounted: set[int]) -> Iterator[tuple[str, range]]:
    """Yield each run of a block's lines that are not accounted for, with its note. A comment is never accounted for."""
    lines = {
        number: line
        for number, line in enumerate(block.lines, block.line)
        if not (_SAYS_NOTHING.fullmatch(line) or _is_harmless_import(line))
    }
    is_collect_env = block.is_collect_env
    for is_accounted, run in groupby(lines, key=accounted.__contains__):
        numbers = list(run)
        if is_accounted:
            yield from ((_TEXT, range(at, at + 1)) for at in numbers if _COMMENT.search(lines[at]))
        else:
            note = _HOST if is_collect_env else _note_for([lines[at] for at in numbers], block.is_code)
            yield note, range(numbers[0], numbers[-1] + 1)


def _is_harmless_import(line: str) -> bool:
    statement = _IMPORT.fullmatch(line)
    return statement is not None and (statement[1] or statement[2]) in _HARMLESS_MODULES


def _note_for(lines: list[str], is_code: bool) -> str:
    if not is_code or all(line.lstrip().startswith("#") for line in lines):
        return _TEXT
    return _LOG if any(map(LOG_LINE.search, lines)) else _CODE


def _lines(spans: list[range]) -> str:
    shown = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"line {shown}" if shown.isdecimal() else f"lines {shown}"
