"""Reads what many runs found, quickly: from their `result.json`, without their journals."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.base.decoding import file_text, require_text
from harness.base.errors import UsageError
from harness.base.terms import Conclusion
from harness.records import journal
from harness.records.comparisons import is_an_answer
from harness.records.consistency import require_time
from harness.records.events import FORMAT
from harness.records.hunt import BUGS, HUNT_FILE
from harness.records.result import Comparison, Finding
from harness.records.summarize import load_result
from harness.runtime.environment import Hardware

SUITE_FILE = "suite.json"
_LARGEST_MIB = 256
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

    def __post_init__(self) -> None:
        """Raise ValueError or TypeError for what no run has saved."""
        require_time(self.started)
        if not (isinstance(self.scenario, str) and type(self.boots) is int and 0 <= self.seconds < 2**32):
            raise ValueError("its name or its cost is damaged")

    @property
    def subject(self) -> tuple[str, str, str]:
        """Return the scenario, variant and axis, which identify the same search across runs and machines."""
        return self.scenario, json.dumps(self.finding.variant, sort_keys=True), self.finding.axis or ""

    @property
    def build(self) -> str:
        """Return the most exact name of the vLLM that ran: its image, its commit or its version."""
        facts, version = self.finding.environment, self.finding.resolved.get("vllm") or ""
        if facts and facts.image:
            digest = (facts.digest or "").rpartition("sha256:")[2][:12]
            return f"{facts.image}@{digest}" if digest and "@" not in facts.image else facts.image
        return f"{version} at {facts.commit[:12]}".strip() if facts and facts.commit else version


def read_records(folders: Iterable[Path], unread: list[str]) -> list[PastFinding]:
    """Return the findings of all runs under the folders, oldest first and without copies.

    Add a message to `unread` for each run that cannot be read.
    """
    found: dict[object, PastFinding] = {}
    for root in folders:
        if not root.is_dir():
            raise UsageError(f"{root} is not a folder")
        for folder, inner, names in os.walk(root):
            if HUNT_FILE in names:  # only its bugs are runs
                inner[:] = [name for name in inner if name == BUGS]
                continue
            is_run = journal.NAME in names or "result.json" in names
            inner[:] = [] if is_run else sorted(name for name in inner if not name.startswith("."))
            try:
                for record in _run_findings(Path(folder), names) if is_run else _never_ran(Path(folder), names):
                    found.setdefault((record.started, record.subject, record.hardware, record.seconds), record)
            except (OSError, ValueError, KeyError, TypeError, RecursionError, UsageError) as error:
                unread.append(f"{folder} could not be read: {str(error).splitlines()[0]}")
    return sorted(found.values(), key=lambda record: record.started)


def latest(records: Iterable[PastFinding], scenario: str, hardware: str) -> list[Finding]:
    """Return the last conclusive finding of each variant of a scenario, preferring those from this hardware."""
    own = sorted((record for record in records if record.scenario == scenario), key=lambda r: r.hardware == hardware)
    last: dict[object, Finding] = {}
    for record in own:
        if is_an_answer(record.finding, last.get(record.subject)):
            last[record.subject] = record.finding
    return list(last.values())


def _run_findings(folder: Path, names: list[str]) -> Iterator[PastFinding]:
    """Yield the findings of the run in a folder that holds the files `names`. A verification has none."""
    if "verify.json" in names or ("result.json" not in names and not (folder / journal.NAME).stat().st_size):
        return
    try:
        require_text(data := json.loads(file_text(str(folder / "result.json"), "a result", _LARGEST_MIB)))
    except (FileNotFoundError, ValueError):  # it was killed before it could write one
        data = load_result(folder).model_dump(mode="json")
    if data["format"] > FORMAT:
        raise UsageError(f"it has format {data['format']}; upgrade crashladder")
    hardware = Hardware.model_validate(data.get("hardware") or {}).label
    for finding in map(Finding.model_validate, data["findings"]):
        yield PastFinding(
            data["started"], data["scenario"], hardware, finding, data["boots"], data["wall_seconds"], folder
        )


def _never_ran(folder: Path, names: list[str]) -> Iterator[PastFinding]:
    """Yield an untested finding for each scenario that never ran, if the folder is a suite's."""
    if SUITE_FILE not in names:
        return
    text = file_text(str(folder / SUITE_FILE), "a suite", _LARGEST_MIB)
    require_text(data := json.loads(text or '{"entries": []}'))  # it is empty as a suite begins
    for entry in data["entries"]:
        if entry["folder"] is None:
            finding = _UNTESTED.model_copy(update={"reason": str(entry["trouble"])})
            yield PastFinding(data["started"], entry["scenario"], "", finding, 0, 0, folder)
