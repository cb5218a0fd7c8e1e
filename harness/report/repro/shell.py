"""A recorded launch as shell text again, in which nothing expands but the home folder and secrets."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from harness.base.privacy import Mask
from harness.base.redact import is_secret

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_HOME = "\0HOME\0"
_TAKES_A_PAIR = {"-e", "--env"}


def variable(name: str) -> str:
    """Stands in a word for a variable's value. No real argument can hold a NUL."""
    return f"\0{name}\0"


def words_of(launch: str, mask: Mask) -> list[str]:
    def secret(match: re.Match[str]) -> str:
        return variable(match[1]) if is_secret(match[1], "a value") else match[0]

    masked = (mask.homes(word, _HOME, only_own=True) for word in shlex.split(launch.replace("\0", "")))
    return [re.sub(r"\$\{([A-Z_][A-Z0-9_]*)\}", secret, word) for word in masked]


def is_assignment(word: str) -> bool:
    return bool(_ASSIGNMENT.match(word))


def joined(words: Sequence[str], indent: str = "  ") -> str:
    """One flag or variable to a line."""
    text = quoted(words[0])
    for before, word in pairwise(words):
        own_line = re.match(r"--[a-z]|-[a-zA-Z]$", word) or is_assignment(word) or is_assignment(before)
        text += f" \\\n{indent}" if own_line and before not in _TAKES_A_PAIR and not _is_value(before, word) else " "
        text += quoted(word)
    return text


def quoted(word: str) -> str:
    name = match[0] if (match := _ASSIGNMENT.match(word)) else ""
    parts = word[len(name) :].split("\0")
    pieces = [f'"${{{part}}}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts) if part]
    return name + ("".join(pieces) or "''")


def for_reading(launch: str, mask: Mask) -> str:
    """A server that was not ours has a comment or the user's own command in place of a launch."""
    return launch if launch.startswith(("#", "CRASHLADDER_ARGS=")) else joined(words_of(launch, mask))


def _is_value(before: str, word: str) -> bool:
    return before.startswith("--") and is_assignment(word)
