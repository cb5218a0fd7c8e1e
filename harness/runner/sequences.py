"""Probes that are no part of a search.

Whatever the journal has already is not tried again. So a follow-up is written as a plain loop, and resumes by
being run from its start.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from harness.base.errors import UntestableError
from harness.probe.control import reference
from harness.probe.failure import one_line
from harness.probe.outcome import Outcome, Status
from harness.records import events
from harness.records.result import SavedProbe
from harness.records.state import Attempt
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Point
from harness.search.evidence import MOST_WASTED
from harness.search.model import Purpose

Probes = Sequence[tuple[SavedProbe, Point]]

_CONTROL = "control"


@dataclass
class Asides:
    runner: Runner
    variant: int

    def send(self, label: str, probes: Probes, *, fresh: bool, round_: int = 0) -> list[Attempt]:
        """Sends probes to one server, up to the first that does not pass."""
        runner, state, trial = (
            self.runner,
            self.runner.state,
            self._trial(probes, fresh, round_, label == _CONTROL),
        )
        while True:
            tries = self._tries(trial)
            if tries and _is_over(tries[-1], len(probes)):
                return tries[-1]
            if len(tries) >= MOST_WASTED:
                return [_lost(tries[-1][-1], "the server kept being lost")]
            references = [None if label == _CONTROL else self.reference(*probe) for probe in probes]
            for index, (saved, point) in enumerate(probes):
                place = {"variant": self.variant, "position": saved.position, "value": saved.value, "seed": saved.seed}
                step = events.Step(**place, purpose=Purpose.REPEAT, aside=label, trial=trial)
                if not runner.serve(point.server, step, fresh=not index and (fresh or bool(tries))):
                    break
                runner.boots.probe(point, step, references[index])
                if state.attempts[-1].outcome.status != Status.PASS:
                    break

    def reference(self, saved: SavedProbe, point: Point) -> dict[str, Any] | None:
        """What a point's output is set against, if anything. It is empty where the control gave none."""
        if not point.checks.control:
            return None
        runs = self.send(_CONTROL, _control_of(saved, point), fresh=False)
        last = runs[-1].outcome
        if last.status == Status.PASS:
            return reference(runs[0].outcome.outputs, last.outputs, point.checks.tie_margin)
        if last.status == Status.UNTESTABLE or runs[-1].probe is None:
            why = last.failure.message if last.failure else last.detail
            raise UntestableError(f"the control without speculation cannot be run: {why}")
        if last.failure:
            said = f"the control without speculation failed: {one_line(last.failure)}"
            self.runner.record(events.Noted(text=said, warning=True))
        return {}

    def gather_controls(self, probes: Iterable[tuple[SavedProbe, Point]]) -> None:
        """In one boot of the control, where they share a server."""
        for probe in probes:
            self.reference(*probe)

    def _trial(self, probes: Probes, *how: object) -> str:
        identity = [[point.model_dump(mode="json", exclude_defaults=True), saved.seed] for saved, point in probes]
        masked = self.runner.redactor.data([identity, *how])
        return hashlib.sha256(json.dumps(masked, sort_keys=True).encode()).hexdigest()[:16]

    def _tries(self, trial: str) -> list[list[Attempt]]:
        return [list(group) for _, group in groupby(self.runner.state.asides[trial], lambda attempt: attempt.boot)]


def _control_of(saved: SavedProbe, point: Point) -> Probes:
    """Twice, to see how far it differs from itself."""
    without = axes.point_at(point, {"speculative": None, "draft_config": {}})
    return [(saved.model_copy(update={"seed": 0}), without)] * 2


def _is_over(attempts: Sequence[Attempt], wanted: int) -> bool:
    last = attempts[-1].outcome
    if last.status == Status.PASS:
        return len(attempts) == wanted
    return last.status != Status.UNTESTABLE or last.lasting


def _lost(last: Attempt, otherwise: str) -> Attempt:
    return Attempt(last.step, Outcome.untestable(last.outcome.detail or otherwise), last.boot)
