"""Writes to a terminal that may have closed, and removes control characters that come from logs."""

import errno
import os
import re
import sys
from contextlib import suppress
from typing import TextIO

from harness.base.errors import UntestableError

_WAS_TERMINAL = os.isatty(1)  # one that has hung up no longer says so
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove control characters, so that text from a log cannot send commands to the terminal."""
    return _CONTROL.sub("", text)


def out(text: str, end: str = "\n") -> None:
    """Write to standard output. If its reader has left, drop this and all later output, and go on.

    Raise UntestableError if the write fails for any other reason, such as a full disk.
    """
    try:
        _write(sys.stdout, text + end)
    except OSError as error:
        discard(sys.stdout)
        pipe_closed = error.errno == errno.EPIPE
        terminal_closed = error.errno == errno.EIO and _WAS_TERMINAL
        if not (pipe_closed or terminal_closed):
            raise UntestableError(f"cannot write to standard output: {error.strerror}") from None


def err(text: str) -> None:
    """Write a line to standard error. If that fails, the run goes on without its progress lines."""
    try:
        _write(sys.stderr, text + "\n")
    except OSError:
        discard(sys.stderr)


def _write(stream: TextIO, text: str) -> None:
    """Write text, replacing characters that the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "replace").decode(encoding))
    stream.flush()


def discard(stream: TextIO) -> None:
    """Point a stream that has no reader at /dev/null, so that the run continues and Python exits cleanly."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
