"""Cuts a server's words where they may begin to quote a captured request.

Nobody knows what a captured request holds, and an error can quote any part of it. So a message is posted only as far
as each of its words is one that errors are made of, or a name from the code that raised it.
"""

import re
from collections.abc import Container, Iterable

from harness.base.credentials import REFERENCE
from harness.base.vocabulary import is_common
from harness.report.view import WITHHELD

_TOKEN = re.compile(
    rf"""(?P<safe>{REFERENCE.pattern}|(?<=[a-z])'[st]\b|0x[0-9a-f]{{1,12}}\b)|(?P<quote>['"`])(?:(?P<quoted>[\w.]+)(?P=quote))?"""
    r"|(?P<number>\d[\d.,]*\d|\d)(?:-?[A-Za-z]{1,3})?\b|(?P<word>\w+)|(?P<foreign>[^ -~]|[@\\])"
)
_LONGEST_OTHER_NUMBER = 3
_LONGEST_SIZE = 7  # characters; enough for a size or an index, and too few for a telephone or an account
# A number of more than three digits may be someone's code, unless it stands where a size or an index does.
_BEFORE_A_SIZE = re.compile(
    r"(?:[=<>\[(]|\d,|\b(?:size|index|length|len|dimension|shape|than|got|expected|line|for)) ?$"
)
_AFTER_A_SIZE = re.compile(r"\)? ?(?:[KMG]i?B|bytes|tokens|ms|s|seconds|milliseconds|elements|blocks|is out of)\b")
_MOST_NUMBERS = 2  # in a row. More may be the token ids of a prompt
# The failed check of a kernel. All of it comes from compiled code.
_ASSERTION = re.compile(r"[\w./:<>,&*()\[\] -]*: block: \[[\d,]+\], thread: \[[\d,]+\] Assertion `[^`]*` failed\.?")
# After one of these, a sentence of crashladder's may go on with a server's words.
_QUOTATION = re.compile(r""": |(?<![A-Za-z])['"]""")
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*+\1""")
_RECOGNISED_BY = 20  # characters at the start of a message


def safe_start(message: str, names: Container[str] = ()) -> str:
    """Return a server's message up to the first word that may quote a captured request, with WITHHELD for the rest.

    A kernel's failed assertion is returned whole. `names` are the names in the code that raised the error, which are
    safe to post.
    """
    if _ASSERTION.fullmatch(message):
        return message
    numbers_in_a_row = 0
    for token in _TOKEN.finditer(message):
        numbers_in_a_row = numbers_in_a_row + 1 if token["number"] else 0
        if numbers_in_a_row > _MOST_NUMBERS or not _is_safe(token, names):
            # What follows a colon is often quoted whole, and may start with common words.
            before = message[: token.start()]
            return (before[: before.rfind(": ") + len(": ")] if ": " in before else before) + WITHHELD
    return message


def safe_sentence(sentence: str, messages: Iterable[str]) -> str:
    """Return a sentence of crashladder's own, cut short where a server's words in it may quote a captured request.

    The server's words are taken to begin at the first colon or opening quote, or where one of the server's known
    `messages` begins, whichever comes first. The text before that is kept as it is.
    """
    quote_starts = [
        sentence.find(message[:_RECOGNISED_BY]) for message in messages if message[:_RECOGNISED_BY] in sentence
    ]
    if quotation := _QUOTATION.search(sentence):
        quote_starts.append(quotation.start())
    start = min(quote_starts, default=len(sentence))
    return sentence[:start] + safe_start(sentence[start:])


def without_quotations(sentence: str) -> str:
    """Return a sentence of crashladder's own without the values that it quotes, unless they are common words."""
    return _QUOTED.sub(lambda quoted: quoted[0] if is_common(quoted[0]) else WITHHELD, sentence)


def _is_safe(token: re.Match[str], names: Container[str]) -> bool:
    """Return True if a piece of a message cannot give away a captured request.

    That is a short number, a common word, one of the `names` in the traceback's code, or what the pattern itself marks
    as safe.
    """
    if token["number"]:
        digits = len(token["number"])
        text = token.string
        start = token.start()
        just_before = text[max(start - 12, 0) : start]  # enough for a word such as `dimension`
        is_size = _BEFORE_A_SIZE.search(just_before) or _AFTER_A_SIZE.match(text, start + digits)
        return digits <= (_LONGEST_SIZE if is_size else _LONGEST_OTHER_NUMBER)
    if word := token["word"] or token["quoted"]:
        return word in names or is_common(word)
    return bool(token["safe"])
