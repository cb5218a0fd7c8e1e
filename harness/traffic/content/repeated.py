"""One token over and over, which is the plainest prompt to post."""

from collections.abc import Sequence

from harness.traffic.content.content import Content


def one_word() -> str:
    """Return a word that is one token in most vocabularies, many times."""
    return " the" * 100


def one_id(ids: Sequence[int], length: int, seed: str) -> list[int]:
    """Return the first of the token ids, `length` times."""
    return [ids[0]] * length


CONTENT = Content("repeated", text=one_word, draw=one_id)
