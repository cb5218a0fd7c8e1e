"""Tries a known failure again with other settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.base.terms import Symptom
from harness.probe.outcome import Status
from harness.records.followups import Effect, Retest
from harness.records.result import Case, SavedProbe
from harness.records.state import Attempt, counts_of
from harness.runner.runner import Runner
from harness.runner.sequences import Asides
from harness.scenario import axes
from harness.scenario.schema import Point

Changes = Mapping[str, Any]


@dataclass
class Retester:
    runner: Runner
    case: Case

    def point(self, saved: SavedProbe, changes: Changes) -> Point:
        scenario = self.runner.job.scenario
        settings = axes.variants(scenario)[self.case.variant] | saved.settings(scenario.axis)
        return axes.point_at(axes.point_at(scenario, settings), changes)

    def retry(self, label: str, changes: Changes, trials: int | None = None, *, fresh: bool = True) -> Retest:
        """Sends the failing request to a fresh server, until it fails or has been served `trials` times."""
        case, trials = self.case, trials or self.case.trials
        # A pass stands only once the server has served something after it.
        once = [*case.history, *[case.failing] * (1 if case.accumulates else 2)]
        rounds = [once] * trials if case.needs_fresh else [once + [case.failing] * (trials - 1)]
        for number, shots in enumerate(rounds):
            attempts = self.send(label, shots, changes, fresh=fresh or case.needs_fresh, round_=number)
            if attempts[-1].outcome.status != Status.PASS:
                served = number if case.needs_fresh else max(len(attempts) - len(case.history) - 1, 0)
                return self.judge(attempts, served)
        return self.judge(attempts, trials)

    def judge(self, attempts: Sequence[Attempt], served: int) -> Retest:
        attempt, counted = attempts[-1], counts_of(attempts)
        outcome, failure = attempt.outcome, attempt.outcome.failure
        if failure and failure.signature == self.case.signature:
            effect = Effect.SAME_FAILURE
        elif failure and (failure.symptom != Symptom.BOOT or self.case.at_boot):
            effect = Effect.OTHER_FAILURE
        else:
            effect = {Status.PASS: Effect.SERVED, Status.REJECTED: Effect.REFUSED}.get(outcome.status, Effect.UNTESTED)
        detail = f"the server died at boot: {failure.message}" if failure and effect == Effect.UNTESTED else ""
        if effect == Effect.SERVED and (rejected := set(outcome.rejected) - set(self.case.tolerated)):
            effect, detail = Effect.REFUSED, f"the server rejected {min(rejected)} of the replay"
        return Retest(
            effect=effect,
            served=served,
            failure=failure,
            detail=detail or outcome.detail,
            boot=attempt.boot,
            counted=counted,
        )

    def send(
        self, label: str, shots: Sequence[SavedProbe], changes: Changes, *, fresh: bool, round_: int = 0
    ) -> list[Attempt]:
        return self._asides.send(
            label, [(saved, self.point(saved, changes)) for saved in shots], fresh=fresh, round_=round_
        )

    def gather_controls(self, shots: Sequence[SavedProbe], changes: Changes) -> None:
        self._asides.gather_controls((saved, self.point(saved, changes)) for saved in shots)

    @property
    def _asides(self) -> Asides:
        return Asides(self.runner, self.case.variant)
