"""The writer of a server's log into the run folder."""

import threading
import time
from collections.abc import Iterable
from pathlib import Path

from harness.base.redact import Redactor

_LONGEST_LINE = 1024 * 1024


class Log:
    """One boot's log file. Secrets are masked before anything is written to it."""

    def __init__(self, path: Path, redactor: Redactor, whole: "Log | None" = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.size = 0
        self.grew_at = time.monotonic()
        self.error: OSError | None = None
        self._file = path.open("wb", buffering=0)
        self._redactor = redactor
        self._partial = b""
        self._lock = threading.Lock()
        self._copier: threading.Thread | None = None
        self._whole, self._parts = whole, list[Log]()

    def part(self, name: str) -> "Log":
        """Return a log beside this one, for one member of the server. This one gets its lines too, as they come."""
        self._parts.append(Log(self.path.with_name(name), self._redactor, self))
        return self._parts[-1]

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
        masked = self._redactor.text(data[:end].decode(errors="replace")).encode()
        for log in filter(None, (self, self._whole)):
            log._append(masked)

    def _append(self, masked: bytes) -> None:
        with self._lock:
            try:
                while masked and not self._file.closed:
                    written = self._file.write(masked)
                    self.size, masked = self.size + written, masked[written:]
            except OSError as error:
                self.error = error  # the output is still read, or the server would block and seem hung
        self.grew_at = time.monotonic()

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
