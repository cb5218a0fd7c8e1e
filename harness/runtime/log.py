"""A server's log on its way to the run folder. Secrets are masked before anything is written."""

import threading
import time
from collections.abc import Iterable
from pathlib import Path

from harness.base.redact import Redactor

_LONGEST_LINE = 1024 * 1024


class Log:
    def __init__(self, path: Path, redactor: Redactor) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.size = 0
        self.grew_at = time.monotonic()
        self.error: OSError | None = None
        self._file = path.open("wb", buffering=0)
        self._redactor = redactor
        self._partial = b""
        self._lock = threading.Lock()
        self._pump: threading.Thread | None = None

    def follow(self, chunks: Iterable[bytes]) -> None:
        """Copies output in the background until it ends."""
        self._pump = threading.Thread(target=self._copy, args=(chunks,), daemon=True)
        self._pump.start()

    def write(self, chunk: bytes) -> None:
        # Only whole lines are masked and written, so that no secret is split between two chunks.
        data = self._partial + chunk
        end = len(data) if len(data) > _LONGEST_LINE else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._partial = data[end:]
        if not end:
            return
        masked = self._redactor.text(data[:end].decode(errors="replace")).encode()
        with self._lock:
            try:
                while masked and not self._file.closed:
                    written = self._file.write(masked)
                    self.size, masked = self.size + written, masked[written:]
            except OSError as error:
                self.error = error  # the output is still drained, or the server would block and seem hung
        self.grew_at = time.monotonic()

    def drain(self, seconds: float) -> None:
        """Waits a while for output that has ended to arrive in full."""
        if self._pump:
            self._pump.join(seconds)

    def close(self) -> None:
        self.drain(1)
        with self._lock:
            self._file.close()

    def _copy(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                self.write(chunk)
        except Exception:  # a broken stream is the end of the log; the server's state says why
            pass
        if self._partial:
            self.write(b"\n")
