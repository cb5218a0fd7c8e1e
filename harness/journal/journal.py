"""The journal: append-only JSON Lines, from which a run's state is rebuilt."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.base import timing
from harness.base.decoding import require_text
from harness.base.errors import UntestableError, UsageError
from harness.base.files import OWNER_ONLY
from harness.base.redact import Redactor
from harness.journal.consistency import Consistency
from harness.journal.upgrade import Line, NewerFormatError, upgrade
from harness.records.events import EVENT, Event, Started

NAME = "journal.jsonl"
_LARGEST_MIB = 1024  # about a million probes


def read_events(folder: Path) -> list[Event]:
    """Return the events of a run folder. Raises UsageError if it has none, or they are damaged."""
    if not (events := list(each_event(folder))):
        raise UsageError(f"{folder / NAME} is empty: the run never began")
    return events


def each_event(folder: Path) -> Iterator[Event]:
    """Yield the events of a run folder without keeping them. Raises UsageError if they are damaged."""
    try:
        for events, _ in _parse(folder / NAME):
            yield from events
    except OSError as error:
        raise UsageError(f"{folder} is not a run folder: {NAME}: {error.strerror}") from None


def _parse(path: Path) -> Iterator[tuple[list[Event], bytes]]:
    """Yield each line with its events. A last line that was torn is left out. Raises OSError or UsageError."""
    if path.stat().st_size > _LARGEST_MIB * 2**20 or not path.is_file():
        raise UsageError(f"{path} is not a journal: one is an ordinary file of at most {_LARGEST_MIB} MiB")
    so_far = Consistency()
    first: Line = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                require_text(record := json.loads(line))
                first = first or record
                events = [EVENT.validate_python(each) for each in upgrade(record, first)]
                if isinstance(events[0], Started) != (number == 1):
                    raise ValueError
            except NewerFormatError as error:
                raise UsageError(f"{path} {error}") from None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if not file.read(1):
                    return
                raise UsageError(f"{path}:{number}: this line is damaged, and it is not the last one") from None
            try:
                for event in events:
                    so_far.admit(event)
            except ValueError as error:
                raise UsageError(f"{path}:{number}: this journal is damaged: {error}") from None
            yield events, line


def holds_captured_text(folder: Path) -> bool:
    """Return True if the journal and the logs in a folder may quote other people's requests."""
    with suppress(UsageError):
        first = next(each_event(folder), None)
        return isinstance(first, Started) and first.may_quote_others
    return False


def is_locked(folder: Path) -> bool:
    """Return True if a crashladder is writing the journal in this folder."""
    with suppress(OSError), (folder / NAME).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Journal:
    """A journal that is open for appending, and locked against any other run."""

    def __init__(self, folder: Path, redactor: Redactor) -> None:
        self.path = folder / NAME
        self.redactor = redactor
        self._file = self.path.open("ab+", buffering=0)
        try:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another crashladder is running in {folder}") from None
            except OSError:
                pass  # some network file systems have no locks
            self.earlier: list[Event] = []
            self._size, self._unterminated = 0, False
            for events, line in _parse(self.path):
                self.earlier += events
                self._size, self._unterminated = self._size + len(line), not line.endswith(b"\n")
        except BaseException:
            self._file.close()
            raise
        self._began = timing.now() - (self.earlier[-1].at if self.earlier else 0)
        _sync_folder(folder)

    @property
    def elapsed(self) -> float:
        return timing.now() - self._began

    def append(self, event: Event) -> Event:
        """Write an event to disk, and return it as it was written: with its time, and without secrets."""
        record = event.model_dump(mode="json") | {"at": round(self.elapsed, 3)}
        record = {"event": event.event} | self.redactor.data(record)
        if "outcome" in record:
            record["outcome"] = self.redactor.outcome(record["outcome"])
        masked = EVENT.validate_python(record)
        line = b"\n" * self._unterminated + json.dumps(record).encode() + b"\n"
        try:
            self._file.truncate(self._size)  # drops what a failed write left behind
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
            os.fsync(self._file.fileno())
        except OSError as error:
            raise UntestableError(
                f"cannot write {self.path}: {error.strerror}", cure="once it can be written, --resume goes on from here"
            ) from None
        self._size += len(line)
        self._unterminated = False
        return masked

    def keep_to_its_owner(self) -> None:
        """Let nobody else read the journal."""
        with suppress(OSError):  # some file systems have no modes
            os.fchmod(self._file.fileno(), OWNER_ONLY)

    def close(self) -> None:
        self._file.close()


def _sync_folder(folder: Path) -> None:
    """Flush the folder's entries, without which a host reset can lose the whole of a new file."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
