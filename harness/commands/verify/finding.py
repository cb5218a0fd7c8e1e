"""Gathers what `verify` knows of one finding: its failing request before and after the change, then all around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.commands.shared.retest import Retester
from harness.commands.verify import around
from harness.commands.verify.shots import Shot, Shots
from harness.commands.verify.trial import Before, FixTrial, flaws_in
from harness.journal.state import EndedProbe, RunState, counts_of
from harness.records.followups import Effect, Proof, ProofRow, Reason, Retest, Role, Ruling, Why
from harness.records.outcome import Status
from harness.records.result import Finding, SavedProbe
from harness.report import reasons
from harness.rulings import drafting, fix
from harness.rulings.changes import Ran, differences
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Server
from harness.search.chance import Clearance

_RECORDED = "in the run itself"
_GAUGES = 2  # requests to the old server, where the run's own replies are too short to compare with


@dataclass
class Verifier:
    runner: Runner
    retester: Retester
    run: RunState  # the one that found the failure
    finding: Finding
    original: Mapping[str, Any]  # what makes the scenario the very server of that run
    changes: Mapping[str, Any]  # none, if vLLM was changed in place
    accept_rejection: bool = False

    def __post_init__(self) -> None:
        case = self.retester.case
        needed = Clearance(case.boots, case.trials, case.conclusive)
        self._evidence = fix.Evidence(needed, accept_rejection=self.accept_rejection)
        self._changed = {**self.original, **self.changes} if self.changes else {}
        self._limit = int(self.finding.resolved.get("max_model_len", 0))  # of the run's server; 0 if it is not known
        self._shots = Shots(self.retester, self.runner.gpus, self._changed, self._limit)
        self._by_boot = axes.needs_boot(self.finding.axis)
        self._differences: list[str] = []

    def prove_fixed(self) -> Proof:
        """Rule on a variant that failed in the run."""
        failing = Shot(self.retester.case.failing)
        if obstacle := self.runner.obstacle(self._shots.point(failing).server):
            return self._proof(Reason(why=Why.OBSTACLE, detail=obstacle))
        self._evidence.before, before = self._before()
        trial = FixTrial(self.runner, self._shots, self._evidence, before, "after")
        if trial.is_open:
            self._send_failing(trial, failing)
        else:
            row = ProofRow(value=failing.saved.value, before=None, after=None, role=Role.FAILING)
            self._evidence.rows.append(row.model_copy(update={"at": self._shots.at(failing)}))
        if trial.is_open:
            around.try_around(trial, self._edge(failing))
        if self._by_boot:
            self._other_servers(trial)
        return self._proof(fix.rule_on_fix(self._evidence))

    def prove_unharmed(self) -> Proof:
        """Rule on a variant that passed in the run, since a change may move the crash there."""
        trial, rungs = FixTrial(self.runner, self._shots, self._evidence, Before(), "after"), self._rungs()
        for place, shot in enumerate(rungs):
            self.runner.expect(self._servers_for(rungs[place + 1 :]))
            around.send_rung(trial, shot, may_be_rejected=False, wait=self._by_boot or shot is rungs[-1])
        return self._proof(fix.objection(self._evidence), Ruling.UNHARMED)

    def _before(self) -> tuple[Retest, Before]:
        """Reproduce the failure without the change. Also return how that server drafted and replied."""
        retester, case = self.retester, self.retester.case
        passes = [each for each in self.run.evidence[case.variant] if each.outcome.status == Status.PASS]
        if not self.changes:
            recorded = Retest(effect=Effect.SAME_FAILURE, failure=self.finding.failure, detail=_RECORDED)
            return recorded, self._as_it_served(passes)
        after = [retester.point(case.failing, self._changed).server] * case.boots
        then = [*after, *self._servers_for(self._rungs())]
        reproduce = partial(retester.retest, "before", self.original, then=then, should_fail=True)
        if gauges := self._gauges(passes):
            self.runner.expect(then)
            passes = retester.send("longer reply before", gauges, self.original, fresh=True)
            # The server is up, and the run has shown that the failure needs no fresh one.
            if (found := reproduce(fresh=False)).effect == Effect.SAME_FAILURE:
                return found, self._as_it_served(passes)
        return reproduce(), self._as_it_served(passes)

    def _as_it_served(self, passes: Sequence[EndedProbe]) -> Before:
        speculated = bool(self.retester.point(self.retester.case.failing, {}).server.draft)
        counts = counts_of([each for each in passes if "drafts" in each.outcome.counted])
        return Before(counts, flaws_in(reversed(passes)), speculated)

    def _gauges(self, passes: Sequence[EndedProbe]) -> list[SavedProbe]:
        """Return probes that reach no further than one that passed, yet generate enough to show drafting and text."""
        case = self.retester.case
        point, seen = self.retester.point(case.failing, {}), self._as_it_served(passes)
        lacks_drafting = seen.speculated and not drafting.can_tell(seen.counts)
        lacks_replies = 0 < point.request.generated < drafting.GAUGE_TOKENS and not seen.flaws and not case.needs_fresh
        if self.finding.axis != "prompt_tokens" or not passes or point.checks.control:
            return []
        length = max(min(attempt.step.value for attempt in passes) - drafting.GAUGE_TOKENS, 1)
        gauge = partial(SavedProbe, position=length, value=length, max_tokens=drafting.GAUGE_TOKENS)
        return [gauge(seed=seed) for seed in range(_GAUGES)] if lacks_drafting or lacks_replies else []

    def _send_failing(self, trial: FixTrial, failing: Shot) -> None:
        """Send the failing request after the change, and note what is known to differ on that server."""
        retester, runner, rungs = self.retester, self.runner, self._rungs()
        retester.run_controls([shot.saved for shot in (failing, *rungs)], self._changed)
        linger = retester.scenario.timeouts.linger
        after = retester.retest("after", self._changed, then=self._servers_for(rungs), linger=linger)
        trial.add(Role.FAILING, failing, after, may_be_rejected=True)
        if boot := runner.state.boots.get(after.boot or 0):
            self._evidence.limits = self._limit, boot.resolved.get("max_model_len", 0)
            changed = Ran(boot.environment, boot.resolved, self._shots.point(failing).server)
            self._differences = differences(self._old_server(), changed)
            self._evidence.differs = bool(self._differences)
        if fix.is_accepted_rejection(self._evidence.rows[0]):  # it must be rejected every time
            for _ in range(retester.case.trials - 1):
                trial.send(Role.OTHER_PROMPTS, [trial.new_prompt(failing)], may_be_rejected=True)

    def _old_server(self) -> Ran:
        """Return the server that failed before the change: the one just booted, or else the run's."""
        retester, before = self.retester, self._evidence.before
        old = self.runner.state.boots.get((before and before.boot) or 0) or self.finding
        settings = retester.point(retester.case.failing, self.original).server if self.changes else None
        return Ran(old.environment, old.resolved, settings)

    def _edge(self, failing: Shot) -> around.Edge:
        """Return what the server of the failing request can answer for."""
        direction = -1 if self.finding.small_values_fail else 1
        if self._by_boot:
            return around.Edge(failing)
        plan, passing = self.run.plans[self.retester.case.variant], self.retester.case.passing
        span = None if plan.listed else (plan.problem.rungs[0], plan.problem.rungs[-1])
        return around.Edge(failing, Shot(passing) if passing else None, self._rungs(), span, direction)

    def _other_servers(self, trial: FixTrial) -> None:
        """Send each rung of a server axis to its own server. Look at the drafting of the one farthest past the edge."""
        rungs, direction = self._rungs(), -1 if self.finding.small_values_fail else 1
        edge = self.retester.case.failing.position * direction
        past = [shot for shot in rungs if shot.saved.position * direction > edge]
        farthest = max(past, key=lambda shot: shot.saved.position * direction, default=None)
        for place, shot in enumerate(rungs):
            self.runner.expect(self._servers_for(rungs[place + 1 :]))
            around.send_rung(trial, shot, may_be_rejected=shot in past, wait=True)
            if shot is farthest and shot in trial.served and self.retester.point(shot.saved, {}).server.draft:
                around.look_at_drafting(trial, shot)

    def _rungs(self) -> list[Shot]:
        """Return the rungs that the run's server could take, except the failing value.

        Where they cost no boot, the passing side and the start of each failing range are among them.
        """
        finding, case = self.finding, self.retester.case
        if finding.axis in self.changes:
            return []
        plan = self.run.plans[case.variant]
        saved = {rung: SavedProbe(position=rung, value=plan.value(rung), seed=rung) for rung in plan.problem.rungs}
        if finding.failure and not self._by_boot:
            for value in (finding.fails_at, *(first for first, _ in finding.failing_ranges)):
                if (position := plan.position(value)) is not None:
                    saved[position] = SavedProbe(position=position, value=value, seed=position)
            saved |= {case.passing.position: case.passing} if case.passing else {}
        done = [*finding.untested, *([case.failing.value] if finding.failure else [])]
        wanted = (saved[position] for position in sorted(saved))
        return [Shot(each) for each in wanted if each.value not in done and not self._was_too_long(each)]

    def _servers_for(self, rungs: Sequence[Shot]) -> list[Server]:
        """Return the server that each rung needs after the change, or none if they all share the live one."""
        return [self._shots.point(shot).server for shot in rungs] if self._by_boot else []

    def _was_too_long(self, saved: SavedProbe) -> bool:
        request = self.retester.point(saved, {}).request
        by_length = self.finding.axis in axes.LENGTH_AXES and self._limit
        return bool(by_length and (request.longest or 0) + request.generated > self._limit)

    def _proof(self, objection: Reason | None, otherwise: Ruling = Ruling.FIXED) -> Proof:
        rows = [row.model_copy(update={"before": self._before_of(row)}) for row in self._evidence.rows]
        is_unchecked = any(not (each.after or each.switched_off) for each in self._evidence.drafting)
        return Proof(
            variant=self.finding.variant,
            axis=self.finding.axis,
            ruling=objection.ruling if objection else otherwise,
            reason=reasons.worded(objection) if objection else "",
            objection=objection,
            rows=rows,
            note=reasons.worded(Reason(why=Why.NO_COUNTERS)) if is_unchecked and not objection else "",
            differences=self._differences,
        )

    def _before_of(self, row: ProofRow) -> Retest | None:
        """Return what a row's request did before the change, or None if it was not tried."""
        if row.role == Role.FAILING:
            return self._evidence.before
        own = (each for each in self.finding.tested if row.at == {self.finding.axis: each.value})
        tested = next((each for each in own if each.passes or each.failures or each.other_failures), None)
        if tested is None or row.role not in {Role.LADDER, Role.NEAR}:
            return None
        effect = Effect.OTHER_FAILURE if tested.other_failures else Effect.SERVED
        effect = Effect.SAME_FAILURE if tested.failures else effect
        return Retest(effect=effect, served=tested.passes, boots=tested.passing_boots, detail=_RECORDED)
