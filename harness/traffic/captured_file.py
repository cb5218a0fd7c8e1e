"""A file of captured requests. It is checked once, and after that a request is read only when it is needed."""

import json
import os
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from harness.base.decoding import FileLines, require_sendable
from harness.base.errors import UntestableError
from harness.standalone.replayer.captured import captured_request
from harness.standalone.replayer.replay import Data

_LARGEST_MIB = 16 * 1024
_MOST_REQUESTS = 10_000_000  # each takes 24 bytes of memory


class CapturedFile(Mapping[int, Data]):
    """The `route` and `body` of each request in a file, by line number. Only their places are kept in memory."""

    def __init__(self, name: str) -> None:
        """Check every line of the file. Raise OSError, or ValueError with the line and the cause."""
        self._name, self._file = name, FileLines(name, "a replay", _LARGEST_MIB)
        self._numbers, self._offsets = array("Q"), array("Q")
        self._sizes, self._checksums = array("I"), array("I")
        for number, offset, raw, text in self._file:
            if text.isspace():
                continue
            try:
                if len(self._numbers) == _MOST_REQUESTS:
                    raise ValueError(f"a replay may have at most {_MOST_REQUESTS:,} requests; keep the last ones")
                require_sendable(captured_request(json.loads(text))["body"])
            except json.JSONDecodeError as error:
                raise ValueError(f"{name}:{number}: each line must be one JSON object; {error.msg}") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name}:{number}: {error}") from None
            self._numbers.append(number)
            self._offsets.append(offset)
            self._sizes.append(len(raw))
            self._checksums.append(zlib.crc32(raw))
        if not self._numbers:
            raise ValueError(f"{name} has no request in it")

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __contains__(self, line: object) -> bool:
        return isinstance(line, int) and self._index_of(line) is not None

    def __getitem__(self, line: int) -> Data:
        """Read the request on a line. Raise UntestableError if that line is no longer the one that was checked."""
        if (index := self._index_of(line)) is None:
            raise KeyError(line)
        with suppress(OSError), self._file.path.open("rb", buffering=0) as file:
            raw = os.pread(file.fileno(), self._sizes[index], self._offsets[index])
            if zlib.crc32(raw) == self._checksums[index]:
                return captured_request(json.loads(raw.decode(self._file.codec)))
        raise UntestableError(
            f"{self._name} was changed or removed while it was being replayed", cure="replay a copy of it"
        )

    def ranges_without(self, lines: Set[int]) -> list[tuple[int, int]]:
        """Return the first and the last line of each run of requests that is left when these lines are taken out."""
        numbers = self._numbers
        cuts = [-1, *sorted(bisect_left(numbers, line) for line in lines), len(numbers)]
        return [(numbers[before + 1], numbers[after - 1]) for before, after in pairwise(cuts) if after - before > 1]

    def _index_of(self, line: int) -> int | None:
        """Return how many requests come before a line, or None if there is no request on it."""
        index = bisect_left(self._numbers, line)
        return index if index < len(self._numbers) and self._numbers[index] == line else None


_checked: dict[str, tuple[tuple[int, ...], CapturedFile]] = {}  # by absolute path: the file's state, and its requests


def read_captured(name: str) -> CapturedFile:
    """Return the requests of a file. It is checked again only if it has changed, since every probe sends from it.

    Raises OSError, or ValueError with the line and the cause.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (no error for an unknown user)
    status, key = path.stat(), str(path.absolute())
    state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if key not in _checked or _checked[key][0] != state:
        _checked[key] = (state, CapturedFile(name))
    return _checked[key][1]
