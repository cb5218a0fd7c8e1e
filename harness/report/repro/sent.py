"""What a saved probe sent, worked out again from the scenario."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.base.credentials import REFERENCE
from harness.probe import spec
from harness.probe.traffic import Data
from harness.probe.traffic.prompts import FALLBACK_TOKENS
from harness.records.followups import Shrunk
from harness.records.result import Case, Finding, Result, SavedProbe
from harness.report.repro.shell import Names
from harness.report.repro.single import Single, single_request
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario

REQUESTS = "REQUESTS"  # the variable with the path of the private requests


@dataclass(frozen=True)
class Sent:
    """The traffic of one probe."""

    saved: SavedProbe
    point: Point
    probe: Data  # as `harness.probe.traffic` takes it
    single: Single | None  # None unless it is one request that can be written out

    @property
    def reads_captured_requests(self) -> bool:
        """True if it needs a file of captured requests."""
        return any(part["replay"] for part in _leaves(self.probe["part"]))

    def references(self, names: Names) -> set[str]:
        """Return the variables that must be set for the paths and the scripts of this probe."""
        words = [
            word
            for part in _leaves(self.probe["part"])
            for word in (part["replay"] or "", part["shape"]["text"], *(part["script"] or ()))
        ]
        return set(REFERENCE.findall(" ".join(words))) & {*names, REQUESTS}


def sent_by(saved: SavedProbe, scenario: Scenario, finding: Finding, case: Case) -> Sent:
    """Return the traffic of one of a case's probes."""
    point = axes.point_at(scenario, finding.variant | saved.settings(finding.axis)).fitted(saved.max_model_len)
    probe: Data = spec.probe_of(point, saved.seed, saved.reference) | {"tolerated": case.tolerated}
    if finding.shrunk and saved.only:
        probe = _as_shrunk(probe, finding.shrunk)
    probe["part"] = _portable(probe["part"])
    return Sent(saved, point, probe, single_request(probe, saved, case.tokens or FALLBACK_TOKENS))


def shrunk_file(result: Result, finding: Finding) -> str:
    """Return the name of the file in a run's folder that has the captured requests which a finding needs."""
    return "shrunk.jsonl" if len(result.findings) == 1 else f"shrunk-{result.findings.index(finding) + 1}.jsonl"


def _as_shrunk(probe: Data, shrunk: Shrunk) -> Data:
    """Return a probe that sends a shrunk replay: its generated requests, or else those in the private file."""
    part = probe["part"]
    if shrunk.requests:
        return probe | {"part": part | {"captured": dict(zip(shrunk.lines, shrunk.requests, strict=True))}}
    if shrunk.masked:  # only the original file has them as they were sent
        return probe
    numbers = {line: number for number, line in enumerate(shrunk.lines, 1)}
    tolerated = [f"line {number}" for line, number in numbers.items() if f"line {line}" in probe["tolerated"]]
    own = {"replay": f"${{{REQUESTS}}}", "only": list(numbers.values())}
    return probe | {"part": part | own, "tolerated": tolerated}


def _portable(part: Data) -> Data:
    """Return a part of a workload without the paths that only its author's machine needs."""
    if "shape" not in part:
        return part | {key: list(map(_portable, parts)) for key, parts in part.items() if key != "idle"}
    return part | {"replay": None if part["captured"] else part["replay"], "path": []}


def _leaves(part: Data) -> Iterator[Data]:
    """Yield the innermost parts of a workload."""
    for inner in part.get("steps") or part.get("mix") or ():
        yield from _leaves(inner)
    if "shape" in part:
        yield part
