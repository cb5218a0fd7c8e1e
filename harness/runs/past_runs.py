"""Reads what many runs and hunts found, quickly: from `result.json` and `hunt.json`, without their journals."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.base.decoding import file_text, require_text
from harness.base.errors import UsageError
from harness.base.terms import Conclusion
from harness.journal import journal
from harness.journal.consistency import require_time
from harness.journal.upgrade import upgrade_finding
from harness.records.doing import Hunting
from harness.records.environment import Hardware
from harness.records.events import Started
from harness.records.hunt import BUGS, HUNT_FILE, Hunt
from harness.records.result import RESULT_FORMAT, Comparison, Finding, Result
from harness.rulings.changes import Setting, must_be_fixed
from harness.rulings.comparisons import is_an_answer
from harness.rulings.coverage import is_clean
from harness.runs.summarize import load_result

SUITE_FILE = "suite.json"
_LARGEST_MIB = 256
_DAMAGED = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, UsageError)
_UNTESTED = Finding(variant={}, axis=None, conclusion=Conclusion.INCONCLUSIVE, outcome=Comparison.NOT_TESTED)


@dataclass(frozen=True)
class PastFinding:
    """One finding of one run."""

    started: str
    scenario: str
    hardware: str
    finding: Finding
    boots: int
    seconds: float
    folder: Path
    cpu: str = ""

    def __post_init__(self) -> None:
        """Raise ValueError or TypeError for what no run has saved."""
        require_time(self.started)
        if not (isinstance(self.scenario, str) and type(self.boots) is int and 0 <= self.seconds < 2**32):
            raise ValueError("its name or its cost is damaged")

    @classmethod
    def of(cls, result: Result, finding: Finding) -> "PastFinding":
        hardware, cost = result.hardware or Hardware(), (result.boots, result.wall_seconds)
        return cls(result.started, result.scenario, hardware.label, finding, *cost, result.folder, hardware.cpu)

    @cached_property
    def settings(self) -> dict[str, Any] | None:
        """The scenario as it ran, or None if only the result was kept."""
        return scenario_in(self.folder)

    def is_left_behind_by(self, later: "PastFinding") -> bool:
        """Return True if this is a failure, and the `later` run is clean but should not be compared with it.

        That is so if it ran on other hardware, or `expect` was edited to or from no failure. It then shows no fix.
        """
        if not (self.finding.saw_failure and is_clean(later.finding)):
            return False
        return not must_be_fixed(Setting(self.hardware, self.settings), Setting(later.hardware, later.settings))

    @property
    def subject(self) -> tuple[str, str, str]:
        """Return the scenario, variant and axis, which identify the same search across runs and machines."""
        return self.scenario, json.dumps(self.finding.variant, sort_keys=True), self.finding.axis or ""


def read_records(folders: Iterable[Path], unread: list[str]) -> list[PastFinding]:
    """Return the findings of all runs under the folders, oldest first and without copies.

    Add a message to `unread` for each run that cannot be read. The runs of a hunt's bugs count only if the hunt's own
    folder is given: each hunt reduces a bug in its own way, so two runs of one name are not the same search.
    """
    by_identity: dict[object, PastFinding] = {}
    # The walk does not enter a hunt, so a root that is one is replaced by the folder of its bugs' runs.
    roots = [root / BUGS if any(root.glob(HUNT_FILE)) and (root / BUGS).is_dir() else root for root in folders]
    for folder, names in _walk(roots):
        with _noting_damage(folder, unread):
            for record in _run_findings(folder, names) if _is_run(names) else _never_ran(folder, names):
                identity = (record.started, record.subject, record.hardware, record.seconds, record.finding.launch)
                by_identity.setdefault(identity, record)
    return sorted(by_identity.values(), key=lambda record: (record.started, record.folder.stat().st_mtime))


def read_hunts(folders: Iterable[Path], unread: list[str]) -> list[Hunt]:
    """Return all hunts under the folders. Add a message to `unread` for each that cannot be read."""
    found = []
    for folder, names in _walk(folders):
        with _noting_damage(folder, unread):
            if HUNT_FILE in names:
                found.append(load_hunt(folder))
    return found


def load_hunt(folder: Path) -> Hunt:
    """Return the hunt that is saved in a folder. Raise UsageError if there is none, or if it is damaged."""
    try:
        data = json.loads(file_text(str(folder / HUNT_FILE), "a hunt", _LARGEST_MIB))
        require_text(data)  # raises ValueError if a string in it has half of a character
        return Hunt.model_validate(data | {"folder": folder})
    except _DAMAGED as error:
        raise UsageError(f"{HUNT_FILE}: {error}") from None


def start_of(folder: Path) -> Started | None:
    """Return the event with which the journal in a folder begins, or None if there is none to read."""
    with suppress(*_DAMAGED):
        first = next(journal.each_event(folder), None)
        return first if isinstance(first, Started) else None
    return None


def scenario_in(folder: Path) -> dict[str, Any] | None:
    """Return the scenario of the run in a folder, or None if its journal cannot be read."""
    started = start_of(folder)
    return started.scenario if started else None


def hunts_of(hunts: Iterable[Hunt], scenario: str, folder: Path | None) -> tuple[Hunt, ...]:
    """Return the hunts of a scenario, oldest first, apart from the one in `folder`."""
    own = folder and folder.resolve()
    others = (hunt for hunt in hunts if hunt.scenario == scenario and hunt.folder.resolve() != own)
    return tuple(sorted(others, key=lambda hunt: (hunt.started, hunt.folder.stat().st_mtime)))


def latest(records: Iterable[PastFinding], scenario: str, hardware: str) -> list[PastFinding]:
    """Return the last conclusive finding of each variant of a scenario, preferring those from this hardware.

    `records` come oldest first. Whether a finding is conclusive may depend on the one before it: a clean run may have
    to show that an earlier failure is fixed.
    """
    # Those from this hardware sort last, and so replace the others.
    of_scenario = sorted(
        (record for record in records if record.scenario == scenario), key=lambda r: r.hardware == hardware
    )
    last: dict[object, PastFinding] = {}
    for record in of_scenario:
        before = last.get(record.subject)
        if is_an_answer(record.finding, before.finding if before and not before.is_left_behind_by(record) else None):
            last[record.subject] = record
    return list(last.values())


def _walk(roots: Iterable[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder at or under the roots with the names of its files, but none inside a run or a hunt."""
    for root in roots:
        if not root.is_dir():
            raise UsageError(f"{root} is not a folder")
        for folder, inner, names in os.walk(root):
            inner[:] = [] if _is_run(names) else sorted(name for name in inner if not name.startswith("."))
            yield Path(folder), names


def _is_run(names: list[str]) -> bool:
    """Return True if a folder with these files holds a run, a verification or a hunt."""
    return not {journal.NAME, "result.json", HUNT_FILE}.isdisjoint(names)


@contextmanager
def _noting_damage(folder: Path, unread: list[str]) -> Iterator[None]:
    """Turn an error from reading a folder into a message in `unread`."""
    try:
        yield
    except _DAMAGED as error:
        unread.append(f"{folder} could not be read: {str(error).splitlines()[0]}")


def _has_no_findings(folder: Path) -> bool:
    """Return True if a journal is empty, or is that of a hunt which was killed before it wrote its files."""
    if not (folder / journal.NAME).stat().st_size:
        return True
    first = next(journal.each_event(folder), None)
    return isinstance(first, Started) and isinstance(first.doing, Hunting)


def _run_findings(folder: Path, names: list[str]) -> Iterator[PastFinding]:
    """Yield the findings of the run in a folder that holds the files `names`. A verification or a hunt has none."""
    if "verify.json" in names or HUNT_FILE in names or ("result.json" not in names and _has_no_findings(folder)):
        return
    try:
        data = json.loads(file_text(str(folder / "result.json"), "a result", _LARGEST_MIB))
        require_text(data)  # raises ValueError if a string in it has half of a character
    except (FileNotFoundError, ValueError):  # it was killed before it could write one
        data = load_result(folder).model_dump(mode="json")
    if data["format"] > RESULT_FORMAT:
        raise UsageError(f"it has format {data['format']}", cure="upgrade crashladder")
    hardware, cost = Hardware.model_validate(data.get("hardware") or {}), (data["boots"], data["wall_seconds"])
    for saved in data["findings"]:
        upgrade_finding(saved)
        finding = Finding.model_validate(saved)
        yield PastFinding(data["started"], data["scenario"], hardware.label, finding, *cost, folder, hardware.cpu)


def _never_ran(folder: Path, names: list[str]) -> Iterator[PastFinding]:
    """Yield an untested finding for each scenario of a suite that never ran. `names` are the files in the folder.

    A folder that is no suite's has none. Hunts are left out.
    """
    if SUITE_FILE not in names:
        return
    text = file_text(str(folder / SUITE_FILE), "a suite", _LARGEST_MIB)
    data = json.loads(text or '{"entries": []}')  # it is empty as a suite begins
    require_text(data)  # raises ValueError if a string in it has half of a character
    for entry in data["entries"]:
        if entry["folder"] is None and not entry.get("hunts"):
            finding = _UNTESTED.model_copy(update={"reason": str(entry["trouble"])})
            yield PastFinding(
                data["started"], entry["scenario"], hardware="", finding=finding, boots=0, seconds=0, folder=folder
            )
