"""Reads from the text around a pasted command whether the reporter says that it works or crashes."""

import re
from typing import Literal

from harness.importer.text import FENCE

Claim = Literal["works", "crashes"] | None

_CAPTION = re.compile(r"[\s>*]*+[^\W\d_][^=]*[:\uff1a][\s*]*|#{2,} .*|\*\*.*\*\*\s*")
_YAML_KEY = re.compile(r"\s*[a-z][\w.-]*:\s*")  # of YAML
_PYTHON_BLOCK_START = re.compile(r"\s*(?:def|class|if|elif|for|with|while|async) [^(_]*[(_].*:\s*")
_NOT = r"(?:\b(?:not|cannot|no|never|nothing|without)|n't) (?:\w+ )?"
_BAD = r"(?:crash|fail|error|hang|dies\b|broke|break)"
_GOOD = r"(?:work(?:s|ed|ing|-?arounds?)?|fine|ok|fix(?:es|ed)?|(?:re)?solve[sd]|stable)\b"
_MENDS = r"\b(?:avoid|fix|stop|resolv|solv|prevent|eliminat)\w*"
_RECURS = r"(?:happen|occur|repro(?:duces?)?\b|issue|problem)"  # these say little, unless they are denied
_CLAIM = re.compile(
    rf"(?P<works>{_BAD}\w* (?:go(?:es)? away|disappears?|is gone)|(?:{_NOT}|{_MENDS} (?:\w+ )?){_BAD}"
    rf"|{_NOT}{_RECURS}|\b{_GOOD})"
    rf"|{_NOT}(?:{_GOOD}|{_MENDS}(?: \w+)?)|\b{_BAD}|\brepro",
    re.I,
)
# These count only in a caption. A sentence may have them for what was expected.
_CORRECT = re.compile(r"(?i)\b(?:correct(?:ly)?|good|healthy)\b")
_CORRUPT = re.compile(r"(?i)\b(?:incorrect|corrupt|wrong|garb[al]|gibberish|bad\b)")
_MOST_LINES_ABOVE = 60


def claim_about(lines: list[str], number: int) -> Claim:
    """Return whether a paste says that the command on line `number` "works" or "crashes", or None if it is silent.

    First read the sentence around the command, or the comment after it. Then read upwards to the nearest caption, such
    as a heading, or to a comment that makes a claim. Stop at another launch or another code block.
    """
    command_line = lines[number - 1][:2000]
    is_in_sentence = "`" in command_line.rstrip("` ")
    beside = re.sub(r"`[^`]*`", "", command_line) if is_in_sentence else command_line.partition(" # ")[2]
    if claim := claim_in(beside):
        return claim
    fences = 0  # the first opens the command's own code block
    for line in reversed(lines[max(0, number - _MOST_LINES_ABOVE) : number - 1]):
        if FENCE.fullmatch(line):
            fences += 1
        if fences > 1 or re.search(r"vllm serve|vllm\.entrypoints|docker run", line):
            break
        if _is_caption(line):
            return claim_in(line) or claim_in(_CORRECT.sub("fine", _CORRUPT.sub("broken", line)))
        if line.startswith("# ") and (claim := claim_in(line)):
            return claim
    return None


def passage(lines: list[str], number: int) -> range:
    """Return the numbers of the lines around line `number`, between the nearest code fence or caption on each side.

    A caption is a heading, a bold line, or prose that ends in a colon. Lines count from 1.
    """

    def first_divider(numbers: range) -> int:
        dividers = (at for at in numbers if FENCE.fullmatch(lines[at - 1]) or _is_caption(lines[at - 1]))
        return next(dividers, numbers.stop)

    above = first_divider(range(number - 1, 0, -1))
    below = first_divider(range(number + 1, len(lines) + 1))
    return range(above + 1, below)


def _is_caption(line: str) -> bool:
    """Return True for a heading, a bold line, or prose that ends in a colon."""
    return (
        len(line) < 500
        and bool(_CAPTION.fullmatch(line))
        and not (_YAML_KEY.fullmatch(line) or _PYTHON_BLOCK_START.fullmatch(line))
    )


def claim_in(text: str) -> Claim:
    """Return what a text claims, or None if it claims neither or both."""
    claims: set[Claim] = {"works" if match["works"] else "crashes" for match in _CLAIM.finditer(text)}
    return claims.pop() if len(claims) == 1 else None
