"""Tries a known failure again with other settings.

Whatever the journal has already is not tried again. So a follow-up is written as a plain loop, and resumes by
being run from its start.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from harness import events
from harness.answers import Effect, Retrial
from harness.diagnosis.failure import Symptom
from harness.ledger import Attempt
from harness.probe.measures import total
from harness.probe.outcome import Outcome, Status
from harness.result import Case, Shot
from harness.scenario import axes
from harness.scenario.schema import Point
from harness.search.evidence import MOST_WASTED
from harness.search.model import Purpose
from harness.sitting import Sitting

Changes = Mapping[str, Any]


@dataclass
class Bench:
    sitting: Sitting
    case: Case

    def point(self, shot: Shot, changes: Changes) -> Point:
        scenario = self.sitting.job.scenario
        settings = axes.variants(scenario)[self.case.variant] | shot.settings(scenario.axis)
        return axes.point_at(axes.point_at(scenario, settings), changes)

    def retry(self, label: str, changes: Changes, trials: int | None = None, *, fresh: bool = True) -> Retrial:
        """Sends the failing request to a fresh server, until it fails or has been served `trials` times."""
        case, trials = self.case, trials or self.case.trials
        # A pass stands only once the server has served something after it.
        once = [*case.history, case.failing, case.failing]
        rounds = [once] * trials if case.needs_fresh else [once + [case.failing] * (trials - 1)]
        for number, shots in enumerate(rounds):
            attempts = self.send(label, shots, changes, fresh=fresh or case.needs_fresh, round_=number)
            if attempts[-1].outcome.status != Status.PASS:
                served = number if case.needs_fresh else max(len(attempts) - len(case.history) - 1, 0)
                return self.judge(attempts, served)
        return self.judge(attempts, trials)

    def judge(self, attempts: Sequence[Attempt], served: int) -> Retrial:
        attempt, counted = attempts[-1], total(each.outcome.counted for each in attempts)
        outcome, failure = attempt.outcome, attempt.outcome.failure
        if failure and failure.signature == self.case.signature:
            effect = Effect.SAME_FAILURE
        elif failure and (failure.symptom != Symptom.BOOT or self.case.at_boot):
            effect = Effect.OTHER_FAILURE
        else:
            effect = {Status.PASS: Effect.SERVED, Status.REJECTED: Effect.REFUSED}.get(outcome.status, Effect.UNTESTED)
        detail = f"the server died at boot: {failure.message}" if failure and effect == Effect.UNTESTED else ""
        return Retrial(
            effect=effect,
            served=served,
            failure=failure,
            detail=detail or outcome.detail,
            boot=attempt.boot,
            counted=counted,
        )

    def send(
        self, label: str, shots: Sequence[Shot], changes: Changes, *, fresh: bool, round_: int = 0
    ) -> list[Attempt]:
        """Sends probes to one server, up to the first that does not pass."""
        sitting, ledger = self.sitting, self.sitting.ledger
        points = [self.point(shot, changes) for shot in shots]
        identity = [[point.model_dump(mode="json") for point in points], [shot.seed for shot in shots], fresh, round_]
        trial = hashlib.sha256(json.dumps(sitting.redactor.data(identity), sort_keys=True).encode()).hexdigest()[:16]
        while True:
            tries = [list(group) for _, group in groupby(ledger.asides[trial], lambda attempt: attempt.boot)]
            if tries and (len(tries) >= MOST_WASTED or _is_over(tries[-1], len(shots))):
                return tries[-1] if _is_over(tries[-1], len(shots)) else [_lost(tries[-1][-1])]
            for index, (shot, point) in enumerate(zip(shots, points, strict=True)):
                step = events.Step(
                    variant=self.case.variant,
                    position=shot.position,
                    value=shot.value,
                    purpose=Purpose.REPEAT,
                    seed=shot.seed,
                    aside=label,
                    trial=trial,
                )
                if not sitting.serve(point.server, step, fresh=not index and (fresh or bool(tries))):
                    break
                sitting.boots.probe(point, step)
                if ledger.attempts[-1].outcome.status != Status.PASS:
                    break


def _is_over(attempts: Sequence[Attempt], wanted: int) -> bool:
    last = attempts[-1].outcome
    if last.status == Status.PASS:
        return len(attempts) == wanted
    return last.status != Status.UNTESTABLE or last.lasting


def _lost(last: Attempt) -> Attempt:
    return Attempt(last.step, Outcome.untestable(last.outcome.detail or "the server kept being lost"), last.boot)
