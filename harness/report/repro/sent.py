"""What a saved probe sent, worked out again from the scenario."""

from dataclasses import dataclass
from typing import Any

from harness.base.privacy import Mask
from harness.probe import spec
from harness.probe.traffic import Data
from harness.probe.traffic.prompts import FALLBACK_TOKENS
from harness.records.result import Case, Finding, SavedProbe
from harness.report.repro.single import Single, single_request
from harness.scenario import axes
from harness.scenario.schema import Point, Scenario


@dataclass(frozen=True)
class Sent:
    """The traffic of one probe."""

    saved: SavedProbe
    point: Point
    probe: Data  # as `harness.probe.traffic` takes it
    single: Single | None  # None unless it is one request that can be written out


def sent_by(saved: SavedProbe, scenario: Scenario, finding: Finding, case: Case, mask: Mask) -> Sent:
    """Return the traffic of one of a case's probes. A replay that was shrunk has its requests, and needs no file."""
    point = axes.point_at(scenario, finding.variant | saved.settings(finding.axis)).fitted(saved.max_model_len)
    probe = spec.probe_of(point, saved.seed, saved.reference)
    if finding.shrunk and saved.only and not finding.shrunk.masked:
        probe["part"]["captured"] = dict(zip(finding.shrunk.lines, finding.shrunk.requests, strict=True))
    probe |= {"part": _portable(probe["part"], mask), "tolerated": case.tolerated}
    return Sent(saved, point, probe, single_request(probe, saved, case.tokens or FALLBACK_TOKENS))


def _portable(part: Data, mask: Mask) -> Data:
    """Return a part of a workload with `~` for the home folder in the paths of the files that it reads."""

    def from_home(path: Any) -> Any:
        return mask.homes(path, only_own=True) if isinstance(path, str) and path.startswith("/") else path

    if "shape" not in part:
        return part | {key: [_portable(each, mask) for each in parts] for key, parts in part.items() if key != "idle"}
    return part | {
        "replay": None if part["captured"] else from_home(part["replay"]),
        "script": part["script"] and list(map(from_home, part["script"])),
        "path": [],
        "shape": part["shape"] | {"text": from_home(part["shape"]["text"])},
    }
