"""Sends a follow-up's probes: a fixed sequence, to one boot. They are journalled, but are no evidence for a search.

A sequence whose outcome is in the journal is not sent again. So a follow-up is written as a plain loop, and resumes by
being run from its start.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.journal.state import EndedProbe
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
    is_sample: bool = False
    explores: bool = False  # its outcome is only a hint, so it takes the live server even where it asks for a fresh one
    recovers: bool = False  # that server is one that goes on after an exception


def send(runner: Runner, sequence: ProbeSequence) -> list[EndedProbe]:
    """Send a sequence's probes to one server, up to the first that does not pass. Return how each ended.

    If the journal already has the whole sequence, nothing is sent. If the server is lost on the way, the sequence
    starts again on a new one. After a few such tries, one untestable probe is returned.
    """
    key = _key(runner, sequence)
    # For each boot so far, the sequence's probes that ended on it.
    tries = list(map(_up_to_a_failure, by_boot(runner.state.sequences[key])))
    while not (tries and _is_complete(tries[-1], sequence)):
        if len(tries) >= MOST_WASTED:
            last = tries[-1][-1]
            return [EndedProbe(last.probe, Outcome.untestable(last.outcome.detail or "the server was lost"), last.boot)]
        tries.append(send_once(runner, replace(sequence, fresh=sequence.fresh or bool(tries)), key))
    return tries[-1]


def _up_to_a_failure(ended: list[EndedProbe]) -> list[EndedProbe]:
    """Return probes up to the first that did not pass. More follow it if the control judged it only afterwards."""
    failed = (number for number, each in enumerate(ended, 1) if each.outcome.status != Status.PASS)
    return ended[: next(failed, len(ended))]


def send_once(runner: Runner, sequence: ProbeSequence, key: str = "") -> list[EndedProbe]:
    """Send a sequence to one server, up to the first probe that does not pass. With a `key`, `send` finds it again."""
    ended: list[EndedProbe] = []
    for saved, point in sequence.probes:
        probe = events.Probe(
            variant=sequence.variant,
            position=saved.position,
            value=_axis_value_sent(runner, saved, point),
            seed=saved.seed,
            purpose=Purpose.REPEAT,
            idle=saved.idle,
            followup=sequence.label,
            sequence=key,
            is_sample=sequence.is_sample,
            recovers=sequence.recovers,
        )
        ended.append(runner.send(point, probe, fresh=sequence.fresh and not (ended or sequence.explores)))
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
    way = ["explores"] if sequence.explores else []
    masked = runner.redactor.data([probes, sequence.fresh, sequence.repetition, sequence.is_sample, *way])
    return hashlib.sha256(json.dumps(masked, sort_keys=True).encode()).hexdigest()[:16]


def _is_complete(ended: Sequence[EndedProbe], sequence: ProbeSequence) -> bool:
    """Return True if every probe passed, or the last one ended in a way that another try would not change."""
    last = ended[-1].outcome
    if last.status == Status.PASS:
        return len(ended) == len(sequence.probes)
    return last.status != Status.UNTESTABLE or last.lasting
