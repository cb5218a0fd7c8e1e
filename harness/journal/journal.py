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
    """Yield the events of each line of a journal, brought up to today's format, together with the line's bytes.

    An old line may give several events. A damaged last line is left out, since a write may have been cut short. Any
    other damage raises UsageError, and a file that cannot be read raises OSError.
    """
    if path.stat().st_size > _LARGEST_MIB * 2**20 or not path.is_file():
        raise UsageError(f"{path} is not a journal: one is an ordinary file of at most {_LARGEST_MIB} MiB")
    consistency = Consistency()
    first: Line = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                require_text(record)  # raises ValueError if a string in it has half of a character
                first = first or record
                events = [EVENT.validate_python(each) for each in upgrade(record, first)]
                if isinstance(events[0], Started) != (number == 1):  # the first line starts the run, and no other may
                    raise ValueError
            except NewerFormatError as error:
                raise UsageError(f"{path} {error}") from None
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if not file.read(1):  # nothing follows this line
                    return
                raise UsageError(f"{path}:{number}: this line is damaged, and it is not the last one") from None
            try:
                for event in events:
                    consistency.admit(event)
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
        """Open and lock the journal in a folder, creating it if need be, and read its events into `earlier`.

        The run's clock goes on from the last of those. Raise UsageError if another run has it, or if it is damaged.
        """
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
            self._size = 0  # the bytes of the intact lines, after which the next is written
            self._unterminated = False  # the last of those lacks its newline
            for events, line in _parse(self.path):
                self.earlier += events
                self._size += len(line)
                self._unterminated = not line.endswith(b"\n")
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
        record = {"event": event.event} | self.redactor.data(record)  # puts the key "event" first in the line
        if "outcome" in record:  # where it quotes the server, secrets that could be ordinary words are masked too
            record["outcome"] = self.redactor.outcome(record["outcome"])
        masked = EVENT.validate_python(record)
        line = json.dumps(record).encode() + b"\n"
        if self._unterminated:  # the file's last line lacks its newline
            line = b"\n" + line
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
