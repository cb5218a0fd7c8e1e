"""Writes to a terminal that may have closed, and removes control characters that come from logs."""

import os
import re
import sys
from contextlib import suppress
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove control characters, so that text from a log cannot send commands to the terminal."""
    return _CONTROL.sub("", text)


def out(text: str, end: str = "\n") -> None:
    """Write to standard output."""
    _write(sys.stdout, text + end)


def err(text: str) -> None:
    """Write a line to standard error."""
    _write(sys.stderr, text + "\n")


def _write(stream: TextIO, text: str) -> None:
    """Write text, replacing characters that the stream cannot encode. Discard the stream if it has closed."""
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(printable(text).encode(encoding, "replace").decode(encoding))
        stream.flush()
    except OSError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Point a stream that has no reader at /dev/null, so that the run continues and Python exits cleanly."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
