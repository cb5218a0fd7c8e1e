"""The order in which a search sent its probes, for `report.html`."""

from typing import NamedTuple

from harness.base.text import show_value
from harness.records.result import Finding, ProbeRow, Result
from harness.report.figures import DIFFERENT, FAILS, PASSES, STRAY, UNTESTED, Mark
from harness.report.stretches import scale_of

MOST_STEPS = 200  # of one variant; probes.csv has them all


class PlacedProbe(NamedTuple):
    """One probe, and where it lies along the axis."""

    probe: ProbeRow
    value: str
    percent: float
    mark: Mark


def search_order(result: Result) -> list[list[PlacedProbe]]:
    """Return the probes that count as evidence, in the order they were sent, in one list for each finding.

    Each comes with its position along the axis and its mark. The probes of follow-ups and of sweeps are left out.
    """
    scale = scale_of(result)

    def placed(probe: ProbeRow, finding: Finding) -> PlacedProbe:
        """Return a probe with its position on the axis, in percent, and the mark for its outcome."""
        percent = round(100 * scale.share(scale.place(probe.value)), 2)
        return PlacedProbe(probe, show_value(probe.value), percent, _mark(probe, finding))

    return [
        [placed(probe, finding) for probe in result.probe_log if probe.variant_index == index and not probe.aside]
        for index, finding in enumerate(result.findings)
    ]


def _mark(probe: ProbeRow, finding: Finding) -> Mark:
    """Return how one probe is drawn.

    It passed, gave no answer, or failed. A failure is another bug than the finding's, an isolated one at a value that
    passes, or the finding's own.
    """
    if probe.outcome != "failure":
        return PASSES if probe.outcome == "pass" else UNTESTED
    if not finding.failure or probe.signature != finding.failure.signature:
        return DIFFERENT
    return STRAY if probe.value in finding.stray_failures else FAILS
