"""Tries a known failure again with other settings. Diagnosing, reducing and verifying are built on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.base.terms import Symptom
from harness.probe.outcome import Status
from harness.records.followups import Effect, Retest
from harness.records.result import Case, SavedProbe
from harness.records.state import Attempt, counts_of
from harness.runner import sequences
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Point

Changes = Mapping[str, Any]  # settings, named as for --set


@dataclass
class Retester:
    runner: Runner
    case: Case

    def point(self, saved: SavedProbe, changes: Changes) -> Point:
        """Return the point of a saved probe, with some settings changed."""
        scenario = self.runner.job.scenario
        settings = axes.variants(scenario)[self.case.variant] | saved.settings(scenario.axis)
        return axes.point_at(axes.point_at(scenario, settings), changes)

    def retest(self, label: str, changes: Changes, trials: int | None = None, *, fresh: bool = True) -> Retest:
        """Send the failing probe until it fails, or has been served so often that it cannot be luck."""
        case, trials = self.case, trials or self.case.trials
        # A pass stands only once the server has served something after it.
        once = [*case.history, *[case.failing] * (1 if case.accumulates else 2)]
        boots = [once] * trials if case.needs_fresh else [once + [case.failing] * (trials - 1)]
        for number, probes in enumerate(boots):
            attempts = self.send(label, probes, changes, fresh=fresh or case.needs_fresh, repetition=number)
            if attempts[-1].outcome.status != Status.PASS:
                served = number if case.needs_fresh else max(len(attempts) - len(case.history) - 1, 0)
                return self.judge(attempts, served)
        return self.judge(attempts, trials)

    def send(
        self, label: str, probes: Sequence[SavedProbe], changes: Changes, *, fresh: bool, repetition: int = 0
    ) -> list[Attempt]:
        """Send saved probes to one server with changed settings, up to the first that does not pass."""
        points = [(saved, self.point(saved, changes)) for saved in probes]
        return sequences.send(self.runner, sequences.ProbeSequence(label, self.case.variant, points, fresh, repetition))

    def judge(self, attempts: Sequence[Attempt], served: int) -> Retest:
        """Compare how the last of the attempts ended with the case's own failure."""
        last = attempts[-1]
        failure, detail = last.failure, last.outcome.detail
        if failure and failure.signature == self.case.signature:
            effect = Effect.SAME_FAILURE
        elif failure and (failure.symptom != Symptom.BOOT or self.case.at_boot):
            effect = Effect.OTHER_FAILURE
        elif failure:
            effect, detail = Effect.UNTESTED, f"the server died at boot: {failure.message}"
        elif last.outcome.status != Status.PASS:
            effect = Effect.REFUSED if last.outcome.status == Status.REJECTED else Effect.UNTESTED
        elif rejected := set(last.outcome.rejected) - set(self.case.tolerated):
            effect, detail = Effect.REFUSED, f"the server rejected {min(rejected)} of the replay"
        else:
            effect = Effect.SERVED
        counted = counts_of(attempts)
        return Retest(effect=effect, served=served, failure=failure, detail=detail, boot=last.boot, counted=counted)

    def run_controls(self, probes: Sequence[SavedProbe], changes: Changes) -> None:
        """Run the control for all the probes now, so that they share one boot of it."""
        for saved in probes:
            sequences.control_reference(self.runner, self.case.variant, saved, self.point(saved, changes))
