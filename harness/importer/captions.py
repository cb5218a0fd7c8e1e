"""Reads from the text around a pasted command whether the reporter says that it works or crashes."""

import re
from typing import Literal

from harness.importer.text import FENCE

Claim = Literal["works", "crashes"] | None

_CAPTION = re.compile(r"[\s>*]*+[A-Za-z][^=]*:[\s*]*|#{2,} .*|\*\*.*\*\*\s*")
_KEY = re.compile(r"\s*[a-z][\w.-]*:\s*")  # of YAML
_PYTHON = re.compile(r"\s*(?:def|class|if|elif|for|with|while|async) [^(_]*[(_].*:\s*")
_NOT = r"(?:\b(?:not|no|never|nothing|without)|n't) (?:\w+ )?"
_BAD = r"(?:crash|fail|error|hang|dies\b|broke|break)"
_GOOD = r"(?:work(?:s|ed|ing|-?arounds?)?|fine|ok|fix(?:es|ed)?|stable)\b"
_CLAIM = re.compile(
    rf"(?P<works>(?:{_NOT}|\b(?:avoid|fix|stop)\w* (?:\w+ )?){_BAD}|\b{_GOOD})|{_NOT}{_GOOD}|\b{_BAD}|\brepro", re.I
)
_FARTHEST = 60  # lines


def claim_about(lines: list[str], number: int) -> Claim:
    """Return what the paste says of the command on a line: beside it, or in the nearest caption or comment above."""
    own = lines[number - 1][:2000]
    if claim := claim_in(re.sub(r"`[^`]*`", "", own) if "`" in own.rstrip("` ") else own.partition(" # ")[2]):
        return claim
    fences = 0
    for line in reversed(lines[max(0, number - _FARTHEST) : number - 1]):
        if FENCE.fullmatch(line):
            fences += 1
        if fences > 1 or re.search(r"vllm serve|vllm\.entrypoints|docker run", line):
            break
        if _is_caption(line):
            return claim_in(line)
        if line.startswith("# ") and (claim := claim_in(line)):
            return claim
    return None


def passage(lines: list[str], number: int) -> range:
    """Return the numbers of the lines around line `number`, up to the nearest code fence or caption on each side."""

    def edge(numbers: range) -> int:
        dividers = (at for at in numbers if FENCE.fullmatch(lines[at - 1]) or _is_caption(lines[at - 1]))
        return next(dividers, numbers.stop)

    return range(edge(range(number - 1, 0, -1)) + 1, edge(range(number + 1, len(lines) + 1)))


def _is_caption(line: str) -> bool:
    """Return True for a heading, a bold line, or prose that ends in a colon."""
    return len(line) < 500 and bool(_CAPTION.fullmatch(line)) and not (_KEY.fullmatch(line) or _PYTHON.fullmatch(line))


def claim_in(text: str) -> Claim:
    """Return what a text claims, or None if it claims neither or both."""
    claims: set[Claim] = {"works" if match["works"] else "crashes" for match in _CLAIM.finditer(text)}
    return claims.pop() if len(claims) == 1 else None
