"""The one place where a user's file becomes text."""

import codecs
import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

NOT_TEXT = "this is not UTF-8 or UTF-16 text; unpack it, or save the file as UTF-8"
_LONGEST_LINE_MIB = 256
_CODECS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")  # the mark of the first starts like the third's
_SENDABLE_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)

# No text has a NUL. So with bad bytes read as one, a single search finds the first place where a file is not text.
_AS_NUL = "crashladder-nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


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
    with text_stream(io.BytesIO(raw), _AS_NUL) as stream:
        text = stream.read()
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{line}: {NOT_TEXT}")
    return text


def file_text(name: str, what: str, most_mib: int) -> str:
    """Return the text of the file at the path `name`. Raise OSError, or ValueError with the cause.

    It must be an ordinary file, and not a pipe, since it is read more than once. It may have at most `most_mib` MiB.
    `what` says in a message what the file is for.
    """
    path = _ordinary_file(name, what, most_mib)
    try:
        return decoded(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{name}:{error}") from None


class FileLines:
    """The lines of a file that may be too large for memory, each with its place, so that it can be read again alone.

    The arguments, the encodings and the errors are those of `file_text`.
    """

    def __init__(self, name: str, what: str, most_mib: int) -> None:
        self._name = name
        self.path = _ordinary_file(name, what, most_mib).absolute()
        with self.path.open("rb") as file:
            first_bytes = file.read(4)
        marked = next((codec for codec in _CODECS if first_bytes.startswith("\ufeff".encode(codec))), None)
        self.codec = marked or json.detect_encoding(first_bytes)  # decodes any line, and expects no byte-order mark
        self._start = len("\ufeff".encode(marked)) if marked else 0

    def __iter__(self) -> Iterator[tuple[int, int, bytes, str]]:
        """Yield each line's number, its offset in the file, its bytes and its text. The last two keep its ending."""
        offset, longest = self._start, _LONGEST_LINE_MIB * 2**20
        with self.path.open("rb") as binary, io.TextIOWrapper(binary, self.codec, _AS_NUL, newline="") as file:
            binary.seek(offset)
            for number, text in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
                if "\0" in text:
                    raise ValueError(f"{self._name}:{number}: {NOT_TEXT}")
                if len(text) > longest:
                    raise ValueError(f"{self._name}:{number}: a line may be at most {_LONGEST_LINE_MIB} MiB")
                raw = text.encode(self.codec)
                yield number, offset, raw, text
                offset += len(raw)


def _ordinary_file(name: str, what: str, most_mib: int) -> Path:
    """Return the path `name`. Raise OSError, or ValueError unless it is an ordinary file of at most `most_mib` MiB."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (no error for an unknown user)
    if path.stat().st_size > most_mib * 2**20:
        raise ValueError(f"{name}: {what} may be at most {most_mib} MiB")
    if not path.is_file():
        raise ValueError(f"{name}: {what} must be an ordinary file")
    return path


def require_text(data: Any) -> None:
    """Raise ValueError if a string in the data has half of a character, which JSON and YAML can write as an escape."""
    try:
        json.dumps(data, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("this has half of a character, as when an emoji is cut in two") from None


def require_sendable(data: Any) -> None:
    """Raise ValueError if the data holds something that no request can carry."""
    try:
        _SENDABLE_JSON.encode(data).encode()
    except ValueError:
        require_text(data)  # half of a character is one of the two causes
        raise ValueError("JSON has no NaN or Infinity") from None
