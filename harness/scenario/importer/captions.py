"""What the text around a command says about it."""

import re
from typing import Literal

from harness.scenario.importer.text import FENCE

Claim = Literal["works", "crashes"] | None

_CAPTION = re.compile(r"[\s>*]*+[A-Za-z][^=]*:[\s*]*|#{2,} .*|\*\*.*\*\*\s*")
_KEY = re.compile(r"\s*[a-z][\w.-]*:\s*")  # of YAML
_NOT = r"(?:\b(?:not|no|never|without)|n't) (?:\w+ )?"
_BAD = r"(?:crash|fail|error|hang|dies\b|broke|break)"
_GOOD = r"(?:work(?:s|ed|ing|-?arounds?)?|fine|ok|fix(?:es|ed)?|stable)\b"
_SAID = re.compile(
    rf"(?P<works>(?:{_NOT}|\b(?:avoid|fix|stop)\w* (?:\w+ )?){_BAD}|\b{_GOOD})|{_NOT}{_GOOD}|\b{_BAD}|\brepro", re.I
)
_FARTHEST = 60  # lines


def claim_about(lines: list[str], number: int) -> Claim:
    """What is said of the command on a line: beside it, or in the nearest caption or comment above it."""
    own = lines[number - 1][:2000]
    if said := _said(re.sub(r"`[^`]*`", "", own) if "`" in own.rstrip("` ") else own.partition(" # ")[2]):
        return said
    fences = 0
    for line in reversed(lines[max(0, number - _FARTHEST) : number - 1]):
        if FENCE.fullmatch(line):
            fences += 1
        if fences > 1 or re.search(r"vllm serve|vllm\.entrypoints|docker run", line):
            break
        if _is_caption(line):
            return _said(line)
        if line.startswith("# ") and (said := _said(line)):
            return said
    return None


def passage(lines: list[str], number: int) -> range:
    """The numbers of the lines that no code fence or caption parts from this one."""

    def edge(numbers: range) -> int:
        return next((at for at in numbers if _is_divider(lines[at - 1])), numbers.stop)

    return range(edge(range(number - 1, 0, -1)) + 1, edge(range(number + 1, len(lines) + 1)))


def _is_divider(line: str) -> bool:
    return bool(FENCE.fullmatch(line)) or _is_caption(line)


def _is_caption(line: str) -> bool:
    return len(line) < 500 and bool(_CAPTION.fullmatch(line)) and not _KEY.fullmatch(line)


def _said(text: str) -> Claim:
    claims: set[Claim] = {"works" if match["works"] else "crashes" for match in _SAID.finditer(text)}
    return claims.pop() if len(claims) == 1 else None
