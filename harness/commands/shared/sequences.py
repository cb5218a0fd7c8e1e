"""Sends a follow-up's probes: a fixed sequence, to one boot. They are journalled, but are no evidence for a search.

A sequence whose outcome is in the journal is not sent again. So a follow-up is written as a plain loop, and resumes by
being run from its start.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.base.errors import UntestableError
from harness.journal.state import EndedProbe
from harness.logs.describe import one_line
from harness.probe import control
from harness.records import events
from harness.records.outcome import Outcome, Status
from harness.records.problem import Purpose
from harness.records.result import SavedProbe
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Point
from harness.search.probes import MOST_WASTED, by_boot


@dataclass(frozen=True)
class ProbeSequence:
    label: str  # what it is for, as progress lines and reports show it
    variant: int
    probes: Sequence[tuple[SavedProbe, Point]]
    fresh: bool  # the first probe needs a server that has served nothing
    repetition: int = 0  # tells apart sequences that are otherwise the same
    is_control: bool = False


def send(runner: Runner, sequence: ProbeSequence) -> list[EndedProbe]:
    """Send a sequence's probes to one server, up to the first that does not pass. Return how each ended.

    If the journal already has the whole sequence, nothing is sent. If the server is lost on the way, the sequence
    starts again on a new one. After a few such tries, one untestable probe is returned.
    """
    key = _key(runner, sequence)
    tries = by_boot(runner.state.sequences[key])  # for each boot so far, the sequence's probes that ended on it
    while not (tries and _is_complete(tries[-1], sequence)):
        if len(tries) >= MOST_WASTED:
            last = tries[-1][-1]
            return [EndedProbe(last.probe, Outcome.untestable(last.outcome.detail or "the server was lost"), last.boot)]
        tries.append(_send_once(runner, sequence, key, fresh=sequence.fresh or bool(tries)))
    return tries[-1]


def control_reference(runner: Runner, variant: int, saved: SavedProbe, point: Point) -> dict[str, Any] | None:
    """Send a probe to the control, which is the same server without speculation, and return what its output must match.

    Return None if the scenario has no `control` check, and an empty mapping if the control failed or rejected the
    probe. Raises UntestableError if the control cannot be run.
    """
    if not point.checks.control:
        return None
    probe = saved.model_copy(update={"seed": 0}), axes.point_at(point, {"speculative": None, "draft_config": {}})
    # It is sent twice, to see how far the control differs from itself.
    ended = send(runner, ProbeSequence("control", variant, [probe, probe], fresh=False, is_control=True))
    last = ended[-1].outcome
    if last.status == Status.PASS:
        return control.reference(ended[0].outcome.outputs, last.outputs, point.checks.tie_margin)
    if last.status == Status.UNTESTABLE or ended[-1].number is None:
        why = last.failure.message if last.failure else last.detail
        raise UntestableError(f"the control without speculation cannot be run: {why}")
    if last.failure:
        warning = f"the control without speculation failed: {one_line(last.failure)}"
        runner.record(events.Noted(text=warning, warning=True))
    return {}


def _send_once(runner: Runner, sequence: ProbeSequence, key: str, *, fresh: bool) -> list[EndedProbe]:
    """Send a sequence to one server, up to the first probe that does not pass. `key` names it in the journal."""
    # A control needs a server of its own, so all of them go before the first probe.
    references = [
        None if sequence.is_control else control_reference(runner, sequence.variant, saved, point)
        for saved, point in sequence.probes
    ]
    ended: list[EndedProbe] = []
    for (saved, point), reference in zip(sequence.probes, references, strict=True):
        probe = events.Probe(
            variant=sequence.variant,
            position=saved.position,
            value=_axis_value_sent(runner, saved, point),
            seed=saved.seed,
            purpose=Purpose.REPEAT,
            idle=saved.idle,
            followup=sequence.label,
            sequence=key,
        )
        ended.append(runner.send(point, probe, reference, fresh=fresh and not ended))
        if ended[-1].outcome.status != Status.PASS:
            break
    return ended


def _axis_value_sent(runner: Runner, saved: SavedProbe, point: Point) -> Any:
    """Return the value of the axis to journal for a probe.

    For a whole number it is read from the point, since `reduce` may have changed it from that of the saved probe.
    """
    axis = runner.state.started.axis
    sent = axes.lookup(point, axis) if axis and type(saved.value) is int else None
    return sent if type(sent) is int else saved.value


def _key(runner: Runner, sequence: ProbeSequence) -> str:
    """Return the hash under which a sequence is journalled. If it changed, resumed runs would repeat their boots."""
    probes = [[point.model_dump(mode="json", exclude_defaults=True), saved.seed] for saved, point in sequence.probes]
    masked = runner.redactor.data([probes, sequence.fresh, sequence.repetition, sequence.is_control])
    return hashlib.sha256(json.dumps(masked, sort_keys=True).encode()).hexdigest()[:16]


def _is_complete(ended: Sequence[EndedProbe], sequence: ProbeSequence) -> bool:
    """Return True if every probe passed, or the last one ended in a way that another try would not change."""
    last = ended[-1].outcome
    if last.status == Status.PASS:
        return len(ended) == len(sequence.probes)
    return last.status != Status.UNTESTABLE or last.lasting
