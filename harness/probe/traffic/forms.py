"""Reads the parts of a server's reply, which may have any form if the server is broken or is not vLLM."""

import contextlib
from collections.abc import Iterator
from typing import Any

from harness.probe.traffic.trouble import SHORT, TroubleError

MALFORMED = "the reply does not have the form that the API defines"
_LARGEST_COUNT = 2**40


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Turn an error from reading a reply in the block into TroubleError. Such a reply is no evidence."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise TroubleError(SHORT, MALFORMED) from None


def as_text(value: Any) -> str:
    """Return a string without the half characters that JSON can hold. Raise AttributeError for any other value."""
    return str(value.encode("utf-8", "replace").decode())


def count(value: Any) -> "int | None":
    """Return a number of tokens, or None for null. Raise ValueError for any other value."""
    if value is not None and not (type(value) is int and 0 <= value < _LARGEST_COUNT):
        raise ValueError(value)
    return value
