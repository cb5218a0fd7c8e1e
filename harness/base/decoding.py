"""The one place where a user's file becomes text."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

NOT_TEXT = "this is not UTF-8 or UTF-16 text; unpack it, or save the file as UTF-8"


@contextlib.contextmanager
def text_stream(stream: Any, errors: str = "strict", *, needs_mark: bool = False) -> Iterator[IO[str]]:
    """Read a binary stream as UTF-8, or as the UTF-16 that PowerShell writes, with any line ending.

    `errors` says what to do with bad bytes, as for `open`. UTF-16 is recognised by a byte-order mark, or by NULs among
    the first bytes. With `needs_mark` only the mark counts, since a rotated log may begin with NULs.
    """
    buffered = io.BufferedReader(stream)
    # Given only three bytes, `detect_encoding` looks for a mark, and does not guess from NULs.
    first_bytes = buffered.peek(4)[: 3 if needs_mark else 4]
    text = io.TextIOWrapper(buffered, json.detect_encoding(first_bytes), errors)
    try:
        yield text
    finally:
        if not stream.closed:  # detach both wrappers, which would otherwise close the caller's stream
            text.detach().detach()


def decoded(raw: bytes) -> str:
    """Return the text of a whole file. Raise ValueError, which starts with the line's number, if it is not text."""
    try:
        with text_stream(io.BytesIO(raw)) as stream:
            text = stream.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{line}: {NOT_TEXT}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{line}: {NOT_TEXT}")
    return text


def file_text(name: str, what: str, most_mib: int) -> str:
    """Return the text of the file at the path `name`. Raise OSError, or ValueError with the cause.

    It must be an ordinary file, and not a pipe, since it is read more than once. It may have at most `most_mib` MiB.
    `what` says in a message what the file is for.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (no error for an unknown user)
    if path.stat().st_size > most_mib * 2**20:
        raise ValueError(f"{name}: {what} may be at most {most_mib} MiB")
    if not path.is_file():
        raise ValueError(f"{name}: {what} must be an ordinary file")
    try:
        return decoded(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{name}:{error}") from None


def require_text(data: Any) -> None:
    """Raise ValueError if a string in the data has half of a character, which JSON and YAML can write as an escape."""
    try:
        json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("this has half of a character, as when an emoji is cut in two") from None


def require_sendable(data: Any) -> None:
    """Raise ValueError if the data holds something that no request can carry."""
    require_text(data)
    try:
        json.dumps(data, allow_nan=False)
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity") from None
