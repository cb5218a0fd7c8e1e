"""Whether a change fixes one finding: the failing request before and after it, and then the rest of the ladder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.answers import Effect, Proof, Retrial, Ruling, Tried
from harness.followups import drafting
from harness.followups.bench import Bench
from harness.ledger import Attempt, Ledger
from harness.probe.measures import Counts, measures
from harness.probe.outcome import Status
from harness.report import wording
from harness.result import Finding, Shot
from harness.scenario import axes

_AFTER_A_FAILURE = {
    Effect.SAME_FAILURE: Ruling.STILL_FAILS,
    Effect.OTHER_FAILURE: Ruling.DIFFERENT_FAILURE,
    Effect.REFUSED: Ruling.REFUSED,
    Effect.UNTESTED: Ruling.NOT_TESTED,
}


@dataclass
class Verifier:
    bench: Bench
    run: Ledger  # the one that found the failure
    finding: Finding
    original: Mapping[str, Any]  # what makes the scenario the very server of that run
    changes: Mapping[str, Any]  # none, if vLLM was changed in place
    _note: str = ""
    _rows: list[Tried] = field(default_factory=list)

    def prove(self) -> Proof:
        ruling, reason = self._rule()
        return Proof(
            variant=self.finding.variant,
            axis=self.finding.axis,
            ruling=ruling,
            reason=reason,
            rows=self._rows,
            note=self._note,
        )

    def _rule(self) -> tuple[Ruling, str]:
        bench, case = self.bench, self.bench.case
        changed = {**self.original, **self.changes} if self.changes else {}
        if obstacle := bench.sitting.boots.obstacle(bench.point(case.failing, changed).server):
            return Ruling.NOT_TESTED, obstacle
        before, drafts_before = self._before()
        if before.effect != Effect.SAME_FAILURE:
            self._rows.append(Tried(value=case.failing.value, before=before, after=None))
            untested = before.effect == Effect.UNTESTED
            return (
                Ruling.NOT_TESTED if untested else Ruling.NOT_REPRODUCED,
                f"before the change, {wording.happened(before)}",
            )

        bench.gather_controls([case.failing, *self._rungs()], changed)
        after = bench.retry("after", changed)
        self._rows.append(Tried(value=case.failing.value, before=before, after=after, measures=measures(after.counted)))
        if after.effect != Effect.SERVED:
            return _AFTER_A_FAILURE[after.effect], f"after the change, {wording.happened(after)}"
        limit, was = (each.get("max_model_len") for each in (self._resolved(after), self.finding.resolved))
        if limit and was and limit < was:
            return (
                Ruling.REFUSED,
                f"the request is served, but the server now refuses any over {limit} tokens, not {was}",
            )
        return self._rest_of_ladder(changed, after.counted, drafts_before)

    def _before(self) -> tuple[Retrial, Counts]:
        bench, case, finding = self.bench, self.bench.case, self.finding
        passes = [a for a in self.run.evidence[case.variant] if a.outcome.status == Status.PASS]
        drafts = drafting.counts_of([a for a in passes if a.outcome.counted.get("drafts") is not None])
        if not self.changes:
            recorded = Retrial(effect=Effect.SAME_FAILURE, failure=finding.failure, detail="in the run itself")
            return recorded, drafts
        gauge = self._short_gauge(passes) if not drafting.can_tell(drafts) else None
        if gauge:
            drafts = drafting.counts_of(bench.send("drafting before", [gauge], self.original, fresh=True))
            # The server is up, and the run has shown that the failure needs no fresh one.
            if (found := bench.retry("before", self.original, fresh=False)).effect == Effect.SAME_FAILURE:
                return found, drafts
        return bench.retry("before", self.original), drafts

    def _short_gauge(self, passes: list[Attempt]) -> Shot | None:
        """A request that reaches no further than one that passed, and yet generates enough to show its drafts."""
        case = self.bench.case
        if (
            self.finding.axis != "prompt_tokens"
            or case.failing.reference
            or not passes
            or not self.bench.point(case.failing, {}).server.draft
        ):
            return None
        length = max(min(attempt.step.value for attempt in passes) - drafting.GAUGE_TOKENS, 1)
        return Shot(position=length, value=length, seed=0, max_tokens=drafting.GAUGE_TOKENS)

    def _rest_of_ladder(self, changed: Mapping[str, Any], counts: Counts, drafts_before: Counts) -> tuple[Ruling, str]:
        bench, case, axis = self.bench, self.bench.case, self.finding.axis
        served = {case.failing.position: (case.failing, counts)}
        for shot in self._rungs():
            attempts = bench.send("after", [shot] * (bench.sitting.job.scenario.repeats + 1), changed, fresh=False)
            after = bench.judge(attempts, len(attempts) - 1)
            self._rows.append(
                Tried(value=shot.value, before=self._in_run(shot), after=after, measures=measures(after.counted))
            )
            if after.effect != Effect.SERVED:
                ruling = Ruling.MOVED if after.effect == Effect.SAME_FAILURE else _AFTER_A_FAILURE[after.effect]
                return (
                    ruling,
                    f"the request is served, but at {axis} {wording.value(shot.value)} {wording.happened(after)}",
                )
            served[shot.position] = shot, after.counted

        # Just past the boundary, only the last few steps are beyond it. So the far end is gauged too.
        far = min(served) if self.finding.small_values_fail else max(served)
        for position in dict.fromkeys([far, far if axes.needs_boot(axis) else case.failing.position]):
            if bench.point(case.failing, {}).server.draft and (
                found := self._gauge(*served[position], changed, drafts_before)
            ):
                return found
        return Ruling.FIXED, ""

    def _gauge(
        self, shot: Shot, counts: Counts, changed: Mapping[str, Any], before: Counts
    ) -> tuple[Ruling, str] | None:
        bench, axis = self.bench, self.finding.axis
        where = f"at {axis} {wording.value(shot.value)}, " if axis else ""
        if counts and not drafting.can_tell(counts):
            longer = shot.model_copy(update={"max_tokens": drafting.GAUGE_TOKENS})
            attempts = bench.send("drafting after", [longer], changed, fresh=False)
            counts = (after := bench.judge(attempts, 0)).counted
            if after.effect == Effect.SAME_FAILURE:
                return Ruling.MOVED, f"{where}with {drafting.GAUGE_TOKENS} tokens generated, {wording.happened(after)}"
        why = drafting.collapse(before, counts, bench.point(bench.case.failing, {}).server)
        if not bench.point(shot, changed).server.draft:
            why = "speculation is off"
        elif not counts:
            self._note = "the server gave no counters, so it was not checked that it still drafts"
        return (Ruling.DRAFTING_COLLAPSED, f"every request is served, but {where}{why}") if why else None

    def _rungs(self) -> list[Shot]:
        """Those that the run's server could take, but for the failing one, which has been tried."""
        finding, plan = self.finding, self.run.plans[self.bench.case.variant]
        if finding.axis is None or finding.axis in self.changes:
            return []
        limit = finding.resolved.get("max_model_len") if finding.axis in axes.LENGTH_AXES else None
        shots = [Shot(position=rung, value=plan.value(rung), seed=rung) for rung in plan.problem.rungs]

        def was_too_long(shot: Shot) -> bool:
            request = self.bench.point(shot, {}).request
            return bool(limit and (request.length or 0) + request.max_tokens > limit)

        done = [self.bench.case.failing.value, *finding.untested]
        return [shot for shot in shots if shot.value not in done and not was_too_long(shot)]

    def _in_run(self, shot: Shot) -> Retrial | None:
        row = next((row for row in self.finding.tested if row.value == shot.value), None)
        if row is None:
            return None
        effect = Effect.SAME_FAILURE if row.failures else Effect.OTHER_FAILURE if row.other_failures else Effect.SERVED
        return Retrial(effect=effect, served=row.passes, detail="in the run itself")

    def _resolved(self, after: Retrial) -> dict[str, Any]:
        return self.bench.sitting.ledger.boots[after.boot or 0].resolved
