"""The writer of a server's log into the run folder.

A log that floods is cut in the middle. It keeps its start, its latest lines, and the lines around the first sign of a
failure in what was cut. Offsets count every byte that was written, so they stay valid across a cut.
"""

import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from harness.base import timing
from harness.base.files import OWNER_ONLY
from harness.base.redact import Redactor

_LONGEST_LINE = 1024 * 1024
KEPT_BYTES = 16 * 2**20  # at each end of a log. The end grows to twice this between cuts
_AROUND_A_FAILURE = 512 * 1024  # bytes on each side. vLLM's dump of its scheduler comes before the notice


class Log:
    """One boot's log file. Secrets are masked before anything is written to it."""

    def __init__(
        self,
        path: Path,
        redactor: Redactor,
        whole: "Log | None" = None,
        keeps: re.Pattern[bytes] | None = None,
        *,
        owner_only: bool = False,
    ) -> None:
        """`whole` also gets every line. `keeps` matches the sign of a failure, which no cut removes."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._owner_only = owner_only
        self._create(path)
        self.path = path
        self.size = 0
        self.grew_at = timing.now()
        self.error: OSError | None = None
        self._file = path.open("wb", buffering=0)
        self._redactor = redactor
        self._partial = b""
        self._lock = threading.Lock()
        self._copier: threading.Thread | None = None
        self._whole, self._parts, self._keeps = whole, list[Log](), keeps
        self._start_ends = KEPT_BYTES  # in the file, where the part that is cut from begins
        self._failure = b""  # the lines around the first failure in what was cut
        self._end_begins = self._end_offset = KEPT_BYTES  # where the latest lines begin: in the file, and as an offset

    def part(self, name: str) -> "Log":
        """Return a log beside this one, for one member of the server. This one gets its lines too, as they come."""
        self._parts.append(
            Log(self.path.with_name(name), self._redactor, self, self._keeps, owner_only=self._owner_only)
        )
        return self._parts[-1]

    def open_at(self, offset: int) -> IO[bytes]:
        """Open the log for reading from an offset. If that has been cut, read from what is left of the cut part."""
        with self._lock:
            file = self.path.open("rb")
            is_in_end = offset >= self._end_offset
            file.seek(self._end_begins + offset - self._end_offset if is_in_end else min(offset, self._start_ends))
            return file

    def follow(self, chunks: Iterable[bytes]) -> None:
        """Copy the server's output to the file in a background thread, until the output ends."""
        self._copier = threading.Thread(target=self._copy, args=(chunks,), daemon=True)
        self._copier.start()

    def write(self, chunk: bytes) -> None:
        """Mask and append a chunk of output. A failed write is stored in `error`, not raised."""
        # Only whole lines are masked and written, so that no secret is split between two chunks.
        data = self._partial + chunk
        end = len(data) if len(data) > _LONGEST_LINE else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial = data[end:]
        if not end:
            return
        masked = self._redactor.output(data[:end].decode(errors="replace")).encode()
        for log in filter(None, (self, self._whole)):
            log._append(masked)

    def _append(self, masked: bytes) -> None:
        with self._lock:
            try:
                while masked and not self._file.closed:
                    written = self._file.write(masked)
                    self.size, masked = self.size + written, masked[written:]
                if self.size - self._end_offset > 2 * KEPT_BYTES and not self._file.closed:
                    self._cut()
            except OSError as error:
                self.error = error  # the output is still read, or the server would block and seem hung
        self.grew_at = timing.now()

    def _create(self, path: Path) -> None:
        path.touch(OWNER_ONLY if self._owner_only else 0o666)

    def _cut(self) -> None:
        """Replace the file by one without its middle. A reader that has the old file open still sees that."""
        with self.path.open("rb") as file:
            start = file.read(self._start_ends)
            file.seek(self._end_begins)
            rest = file.read()
        if not self._failure and self._keeps and (found := self._keeps.search(rest, 0, len(rest) - KEPT_BYTES)):
            self._failure = rest[max(found.start() - _AROUND_A_FAILURE, 0) : found.end() + _AROUND_A_FAILURE] + b"\n"
        end = rest[-KEPT_BYTES:]
        self._end_offset = self.size - len(end)
        notice = f"\n[crashladder cut {(self._end_offset - len(start)) >> 20} MiB of this log here]\n".encode()
        shorter = self.path.with_suffix(".cut")
        self._create(shorter)
        shorter.write_bytes(start + notice + self._failure + end)
        shorter.replace(self.path)
        self._file.close()
        self._file = self.path.open("ab", buffering=0)
        self._end_begins = len(start) + len(notice) + len(self._failure)

    def drain(self, seconds: float) -> None:
        """Wait up to `seconds` for the rest of a stopped server's output to be copied."""
        if self._copier:
            self._copier.join(seconds)
        for part in self._parts:
            part.drain(seconds)

    def close(self) -> None:
        """Wait briefly for the rest of the output, and close the file."""
        for part in self._parts:
            part.close()
        self.drain(1)
        with self._lock:
            self._file.close()

    def _copy(self, chunks: Iterable[bytes]) -> None:
        """Write every chunk, and then any unfinished last line."""
        try:
            for chunk in chunks:
                self.write(chunk)
        except Exception:  # a broken stream ends the log, and the server's state shows why it broke
            pass
        if self._partial:
            self.write(b"\n")
