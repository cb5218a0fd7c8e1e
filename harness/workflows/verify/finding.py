"""Checks a fix for one finding: the failing request before and after the change, then the rest of the ladder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.base.text import show_value
from harness.probe.measures import Counts, measures
from harness.probe.outcome import Status
from harness.records.followups import Effect, Proof, ProofRow, Retest, Ruling
from harness.records.result import Finding, SavedProbe
from harness.records.state import Attempt, RunState, counts_of
from harness.report import wording
from harness.scenario import axes
from harness.scenario.schema import Server
from harness.workflows.retest import Retester
from harness.workflows.verify import drafting

Objection = tuple[Ruling, str]

_OF_THE_REQUEST = {
    Effect.SAME_FAILURE: Ruling.STILL_FAILS,
    Effect.OTHER_FAILURE: Ruling.DIFFERENT_FAILURE,
    Effect.REFUSED: Ruling.REFUSED,
    Effect.UNTESTED: Ruling.NOT_TESTED,
}
_OF_ANOTHER = _OF_THE_REQUEST | {Effect.SAME_FAILURE: Ruling.MOVED}
_RECORDED = "in the run itself"


def _ruling_on(after: Retest, by_effect: Mapping[Effect, Ruling]) -> Ruling:
    """Return the ruling on a request that was not served after the change."""
    return Ruling.REFUSED_AT_BOOT if after.refused_at_boot else by_effect[after.effect]


@dataclass
class Verifier:
    """Looks for an objection to calling a change a fix. Each check returns the first that it finds, or None."""

    retester: Retester
    run: RunState  # the one that found the failure
    finding: Finding
    original: Mapping[str, Any]  # what makes the scenario the very server of that run
    changes: Mapping[str, Any]  # none, if vLLM was changed in place
    _rows: list[ProofRow] = field(default_factory=list)
    _served: dict[int, tuple[SavedProbe, Counts]] = field(default_factory=dict)  # after the change, by position
    _note: str = ""

    def prove_fixed(self) -> Proof:
        """Rule on a variant that failed in the run."""
        return self._proof(self._objection() or (Ruling.FIXED, ""))

    def prove_unharmed(self) -> Proof:
        """Rule on a variant that passed in the run, since a change may move the crash there."""
        return self._proof(self._rest_of_ladder() or (Ruling.UNHARMED, ""))

    @property
    def _changed(self) -> Mapping[str, Any]:
        return {**self.original, **self.changes} if self.changes else {}

    def _proof(self, ruled: Objection) -> Proof:
        about = {"variant": self.finding.variant, "axis": self.finding.axis}
        return Proof(**about, ruling=ruled[0], reason=ruled[1], rows=self._rows, note=self._note)

    def _objection(self) -> Objection | None:
        """Check that the request fails before the change and is served after it, and then all else."""
        retester, failing = self.retester, self.retester.case.failing
        if obstacle := retester.runner.obstacle(retester.point(failing, self._changed).server):
            return Ruling.NOT_TESTED, obstacle
        before, drafts_before = self._before()
        if before.effect != Effect.SAME_FAILURE:
            self._rows.append(ProofRow(value=failing.value, before=before, after=None))
            ruling = Ruling.NOT_TESTED if before.effect == Effect.UNTESTED else Ruling.NOT_REPRODUCED
            return ruling, f"before the change, {wording.happened(before)}"

        retester.run_controls([failing, *self._rungs()], self._changed)
        then = self._servers_for(self._rungs())
        after = self._record(failing, before, retester.retest("after", self._changed, then=then))
        if after.effect != Effect.SERVED:
            return _ruling_on(after, _OF_THE_REQUEST), f"after the change, {wording.happened(after)}"
        limit = retester.runner.state.boots[after.boot or 0].resolved.get("max_model_len")
        if limit and self._limit and limit < self._limit:
            return (
                Ruling.REFUSED,
                f"it is served, but the server now refuses any over {limit} tokens, not {self._limit}",
            )
        return self._rest_of_ladder() or self._drafting(drafts_before)

    def _before(self) -> tuple[Retest, Counts]:
        """Reproduce the failure without the change. Also return the draft counters of passing requests."""
        retester = self.retester
        passes = [a for a in self.run.evidence[retester.case.variant] if a.outcome.status == Status.PASS]
        drafts = counts_of([a for a in passes if "drafts" in a.outcome.counted])
        if not self.changes:
            return Retest(effect=Effect.SAME_FAILURE, failure=self.finding.failure, detail=_RECORDED), drafts
        after = [retester.point(retester.case.failing, self._changed).server] * retester.case.boots
        then = [*after, *self._servers_for(self._rungs())]
        before = partial(retester.retest, "before", self.original, then=then, should_fail=True)
        if not drafting.can_tell(drafts) and (gauge := self._drafting_probe(passes)):
            retester.runner.expect(then)
            drafts = counts_of(retester.send("drafting before", [gauge], self.original, fresh=True))
            # The server is up, and the run has shown that the failure needs no fresh one.
            if (found := before(fresh=False)).effect == Effect.SAME_FAILURE:
                return found, drafts
        return before(), drafts

    def _drafting_probe(self, passes: list[Attempt]) -> SavedProbe | None:
        """Return a probe that reaches no further than one that passed, yet generates enough to measure drafting."""
        point = self.retester.point(self.retester.case.failing, {})
        if self.finding.axis != "prompt_tokens" or not passes or not point.server.draft or point.checks.control:
            return None
        length = max(min(attempt.step.value for attempt in passes) - drafting.GAUGE_TOKENS, 1)
        return SavedProbe(position=length, value=length, seed=0, max_tokens=drafting.GAUGE_TOKENS)

    def _rest_of_ladder(self) -> Objection | None:
        """Check that every other rung is served after the change."""
        retester = self.retester
        for place, saved in enumerate(rungs := self._rungs()):
            retester.runner.expect(self._servers_for(rungs[place + 1 :]))
            shots = [saved] * (retester.runner.job.scenario.repeats + 1)
            attempts = retester.send("after", shots, self._changed, fresh=False)
            after = self._record(saved, self._in_run(saved), retester.judge(attempts, len(attempts) - 1))
            if after.effect != Effect.SERVED:
                return _ruling_on(after, _OF_ANOTHER), f"{self._at(saved)}{wording.happened(after)}"
        return None

    def _drafting(self, before: Counts) -> Objection | None:
        """Check that the server still drafts, at the failing value and at the rung farthest beyond it."""
        failing, served = self.retester.case.failing, self._served
        if not self.retester.point(failing, {}).server.draft:
            return None
        far = min(served) if self.finding.small_values_fail else max(served)
        # On a server axis the failing value's server is gone, and another boot would tell little.
        places = [far] if axes.needs_boot(self.finding.axis) else dict.fromkeys([far, failing.position])
        return next(filter(None, (self._drafting_at(*served[place], before) for place in places)), None)

    def _drafting_at(self, saved: SavedProbe, counts: Counts, before: Counts) -> Objection | None:
        """Check the drafting at one value, with a longer probe if `counts` are too few."""
        retester = self.retester
        if not retester.point(saved, self._changed).server.draft:
            return Ruling.DRAFTING_COLLAPSED, f"every request is served, but {drafting.SWITCHED_OFF}"
        if not counts:
            self._note = drafting.NO_COUNTERS
            return (Ruling.NOT_TESTED, f"every request is served, but {self._note}") if before else None
        if not drafting.can_tell(counts):
            saved = drafting.longer(saved, self.finding)
            after = retester.judge(retester.send("drafting after", [saved], self._changed, fresh=False), 1)
            if after.effect != Effect.SERVED:
                how = f"{self._at(saved)}with {drafting.GAUGE_TOKENS} tokens generated, "
                return _ruling_on(after, _OF_ANOTHER), how + wording.happened(after)
            counts = after.counted
        why = drafting.collapse(before, counts, retester.point(retester.case.failing, {}).server)
        return (Ruling.DRAFTING_COLLAPSED, f"every request is served, but {self._at(saved)}{why}") if why else None

    def _rungs(self) -> list[SavedProbe]:
        """Return the rungs that the run's server could take, except the failing value."""
        finding, case = self.finding, self.retester.case
        if finding.axis in self.changes:
            return []
        plan = self.run.plans[case.variant]
        done = [*finding.untested, *([case.failing.value] if finding.failure else [])]
        shots = (SavedProbe(position=rung, value=plan.value(rung), seed=rung) for rung in plan.problem.rungs)
        return [saved for saved in shots if saved.value not in done and not self._was_too_long(saved)]

    def _servers_for(self, rungs: Sequence[SavedProbe]) -> list[Server]:
        """Return the server that each rung needs after the change, or none if they all share the live one."""
        own = rungs if axes.needs_boot(self.finding.axis) else ()
        return [self.retester.point(saved, self._changed).server for saved in own]

    def _was_too_long(self, saved: SavedProbe) -> bool:
        request = self.retester.point(saved, {}).request
        by_length = self.finding.axis in axes.LENGTH_AXES and self._limit
        return bool(by_length and (request.longest or 0) + request.generated > self._limit)

    @property
    def _limit(self) -> int:
        """The max_model_len of the run's server, or 0 if it is not known."""
        return int(self.finding.resolved.get("max_model_len", 0))

    def _at(self, saved: SavedProbe) -> str:
        return f"at {self.finding.axis} {show_value(saved.value)} " if self.finding.axis else ""

    def _record(self, saved: SavedProbe, before: Retest | None, after: Retest) -> Retest:
        """Add a row to the table, and return `after`."""
        self._rows.append(ProofRow(value=saved.value, before=before, after=after, measures=measures(after.counted)))
        self._served[saved.position] = saved, after.counted
        return after

    def _in_run(self, saved: SavedProbe) -> Retest | None:
        """Return what a value did in the run itself, or None if it was not tried there."""
        row = next((row for row in self.finding.tested if row.value == saved.value), None)
        if row is None:
            return None
        effect = Effect.SAME_FAILURE if row.failures else Effect.OTHER_FAILURE if row.other_failures else Effect.SERVED
        return Retest(effect=effect, served=row.passes, boots=row.passing_boots, detail=_RECORDED)
