"""Checks that the events of a journal fit together, as those of an edited or a stranger's journal may not."""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from harness.records import events
from harness.records.outcome import Outcome
from harness.records.result import SearchResult
from harness.records.sample import SAMPLE_KEYS
from harness.scenario import axes
from harness.scenario.schema import Scenario
from harness.scenario.section import first_cause

_OTHER_SCENARIO = "it is of another scenario"
_MEASURED = {"at", "seconds", "outcome", "problem", "resolved", "tested", "confidence", "lag", "failure_rate"}
_LARGEST = 2**64


def require_time(text: Any) -> None:
    """Raise ValueError unless this is a time as runs save it."""
    is_time = isinstance(text, str) and re.fullmatch(r"2[01]\d\d-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)", text)
    # The pattern checks only the shape. `fromisoformat` raises ValueError for an impossible date.
    if not (is_time and datetime.fromisoformat(text)):
        raise ValueError("the time of its start is not a time")


@lru_cache(maxsize=64)
def _scenario_of(text: str) -> Scenario:
    """Return the scenario that a journal has saved as this JSON. It is cached, since a year of nights has few."""
    return Scenario.model_validate(json.loads(text))


class Consistency:
    """What the events so far have introduced, and later ones may therefore refer to."""

    def __init__(self) -> None:
        self._boots: set[int] = set()
        self._spares: set[int] = set()
        self._planned: set[int] = set()
        self._in_flight: dict[int, events.Probe] = {}
        self._failures: set[tuple[int, str]] = set()  # the variant and the signature of each that a search has met

    def admit(self, event: events.Event) -> None:
        """Take the next event. Raise ValueError, with the cause, if it does not fit the earlier ones."""
        try:
            self._introduce(event)
            self._check_references(event)
            self._check_and_remember(event)
        except (ValueError, IndexError) as error:
            raise ValueError(first_cause(error)) from None

    def _check_references(self, event: events.Event) -> None:
        """Raise ValueError unless earlier events have introduced the boot, the variant and the search that this names.

        The numbers that it has measured must also be in range.
        """
        boots = {None, *self._boots}
        if isinstance(event, events.Booting | events.Launched | events.Stopped):  # nothing else happens to a spare
            boots |= self._spares
        _require(getattr(event, "boot", None) in boots, "its boot never began")
        probe = getattr(event, "probe", None)
        _require(0 <= getattr(probe or event, "variant", 0) < len(self._variants), "there is no such variant")
        if probe and not probe.followup:
            _require(probe.variant in self._planned, "its search was never planned")
        _require(_has_sane_numbers(event.model_dump(include=_MEASURED)), "a number in it is out of range")

    def _introduce(self, event: events.Event) -> None:
        """Remember the scenario that an event starts, the boot that it begins, or the spare that it puts to use."""
        match event:
            case events.Started():
                self._start(event)
            case events.Booting(spare=True):
                self._spares.add(event.boot)
            case events.Booting():
                self._boots.add(event.boot)
            case events.Taken():
                _require(event.boot in self._spares, "its boot is no spare")
                self._spares.remove(event.boot)
                self._boots.add(event.boot)

    def _check_and_remember(self, event: events.Event) -> None:
        """Check what is particular to this kind of event, and remember what later events may refer to.

        That is each planned search, each probe in flight and each failure. Raise ValueError if the event does not fit.
        """
        match event:
            case events.Planned():
                self._planned.add(event.variant)
                self._check_settings(event.variant, None, event.added)
            case events.Ready():
                _check_resolved(event.resolved)
            case events.ProbeSent():
                self._in_flight[event.number] = event.probe
            case events.ProbeEnded():
                _require(event.number in self._in_flight, "its probe was never sent")
                self._note_outcome(self._in_flight.pop(event.number), event.outcome)
            case events.NotReady() | events.Settled():
                self._note_outcome(event.probe, event.outcome)
            case events.Concluded():
                self._check_finding(event.variant, event.result)

    def _start(self, event: events.Started) -> None:
        """Take the scenario from a journal's first event. Raise ValueError if its other fields disagree with that."""
        self._scenario, self._variants = _scenario_of(json.dumps(event.scenario)), event.variants
        require_time(event.time)
        _require({"server", "request"} <= event.scenario.keys(), _OTHER_SCENARIO)
        recorded = event.scenario["name"], event.axis, event.variants
        _require(recorded == (self._scenario.name, self._scenario.axis, axes.variants(self._scenario)), _OTHER_SCENARIO)

    def _note_outcome(self, probe: events.Probe, outcome: Outcome) -> None:
        if outcome.failure and not probe.followup:
            self._failures.add((probe.variant, outcome.failure.signature))
            self._check_settings(probe.variant, probe.value, {})

    def _check_finding(self, variant: int, finding: SearchResult) -> None:
        """Raise ValueError unless a finding fits its scenario and its probes, and its numbers and values are valid."""
        _require((finding.axis, finding.variant) == (self._scenario.axis, self._variants[variant]), _OTHER_SCENARIO)
        _require(not finding.failure or (variant, finding.failure.signature) in self._failures, "no probe failed so")
        _require(_has_sane_numbers(finding.model_dump(include=_MEASURED)), "a number in it is out of range")
        _check_resolved(finding.resolved)
        for value in (finding.passes_at, finding.fails_at):
            self._check_settings(variant, value, finding.added)

    def _check_settings(self, variant: int, value: Any, added: dict[str, Any]) -> None:
        """Raise ValueError if the scenario cannot take this variant with this value on its axis, and `added`.

        What a sample adds never changes the server or runs a program.
        """
        axis = self._scenario.axis
        _require(all(axes.path_of(name)[-1] in SAMPLE_KEYS for name in added), "it adds a setting that no sample does")
        varied = {axis: value} if axis and value is not None else {}
        axes.point_at(self._scenario, self._variants[variant] | added | varied)


def _check_resolved(resolved: dict[str, Any]) -> None:
    sizes = (value for name, value in resolved.items() if name.endswith(("_len", "_size", "_tokens")))
    _require(all(type(size) is int for size in sizes), "a size of its server is not a number")


def _has_sane_numbers(data: Any) -> bool:
    """Return False if the data holds NaN, or a number that no run can have measured."""
    if isinstance(data, dict | list | tuple):
        return all(map(_has_sane_numbers, data.values() if isinstance(data, dict) else data))
    return not isinstance(data, int | float) or abs(data) < _LARGEST


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
