"""The work of `crashladder reduce`: its first case, its passes in order, and the scenario that they end with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import median
from typing import Any

from harness.base.terms import Symptom
from harness.commands.reduce import replay, settings, traffic
from harness.commands.reduce.candidate import Candidate
from harness.commands.reduce.limits import LimitSteps
from harness.commands.reduce.model import ModelSteps, lower_k
from harness.commands.reduce.reducer import Reducer, free_tries
from harness.commands.reduce.size import size_of
from harness.commands.shared.retest import Retester
from harness.journal.state import RunState
from harness.logs.bug import Bug
from harness.records.followups import Reduction
from harness.records.result import Case, Finding
from harness.runner.budget import Share
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes, gpu_count
from harness.scenario.needs import Machine
from harness.scenario.schema import Point, Scenario

_MOST_BOOTS_FOR_A_STEP = 3  # where some boots do not have the fault


@dataclass(frozen=True)
class Stage:
    """The best case after so many trials."""

    case: Candidate
    trials: int


class Work:
    def __init__(
        self, runner: Runner, job: Job, run: RunState, finding: Finding, case: Case, pins: Mapping[str, Any]
    ) -> None:
        """`run` is the one that found the failure, and `pins` are settings that keep its build of vLLM."""
        self._runner, self._job = runner, job
        self._run, self._finding, self._case = run, finding, case
        retester = Retester(runner, job.scenario, case)
        first = settings.start_of(retester)
        if case.history:
            first = Candidate(_with_history(retester))
            retester = retester.with_case(history=(), accumulates=True, by_chance=False)
        self._first = replace(first, point=axes.point_at(first.point, pins))
        self._limits = LimitSteps(job.configs, finding.resolved)
        some_immune = finding.boot_rate.failures < finding.boot_rate.trials
        self._reducer = Reducer(
            runner,
            retester,
            self._first,
            proven=False,
            boots=min(case.boots, _MOST_BOOTS_FOR_A_STEP) if some_immune else 1,
            free_tries=self._free_tries(),
            adjust=self._limits.follow_edge,
        )
        self._stages, self._complete = [Stage(self._first, 0)], False
        self._needs_options, self._needs_settings = list[str](), list[str]()

    def reduce(self, share: Share) -> None:
        """Run the passes. The model goes first, since it makes every later boot cheaper."""
        self._complete = self._reducer.run([self._model, self._traffic, self._server], share)
        self._end_stage()

    def _model(self, reducer: Reducer) -> None:
        model = ModelSteps(self._job.configs, self._case.failure.symptom == Symptom.WRONG_OUTPUT, self._farthest())
        reducer.together([*model.steps(), self._limits.at_the_edge, self._limits.fit_length])
        self._end_stage()

    def _traffic(self, reducer: Reducer) -> None:
        if self._case.at_boot:
            return
        if not (self._finding.shrunk and self._finding.shrunk.smallest):
            replay.fewest_lines(reducer)
        replay.write_out(reducer, self._finding.shrunk)
        traffic.reduce_traffic(reducer, self._needs_options)

    def _server(self, reducer: Reducer) -> None:
        reducer.together([self._limits.further_off])
        settings.drop_settings(
            self._runner, self._job, reducer, self._first.point.server, self._limits.fit_length, self._needs_settings
        )
        reducer.together([lower_k])

    def _end_stage(self) -> None:
        stage = Stage(self._reducer.best, len(self._reducer.tried))
        self._stages = [*(each for each in self._stages if each.case != stage.case), stage]

    def stages(self) -> list[Stage]:
        """Return the best case, and then the larger ones to fall back on."""
        return self._stages[::-1]

    def scenario(self, stage: Stage) -> Scenario:
        """Return the scenario that sends a case: both its sides, and as often as its failure calls for."""
        old, case = self._job.scenario, stage.case
        ladder = {}
        if case.axis:
            rungs, sides = old.ladder[case.axis], [case.passes_at, case.fails_at]
            ladder = {case.axis: sides[::-1] if self._finding.small_values_fail else sides}
            if all(side in rungs for side in sides):
                ladder[case.axis].sort(key=rungs.index)
        kept = {name: getattr(old, name) for name in ("issue", "timeouts")}
        if old.look_for and Bug(self._reducer.failure_after(stage.trials)).fits(old.look_for):
            kept["look_for"] = old.look_for
        return Scenario(
            name=f"{old.name.removesuffix('-reduced')}-reduced",
            needs=self._needs(case.point),
            ladder=ladder,
            repeats=max(old.repeats, self._case.trials if self._case.by_chance else 0),
            **kept,
            **dict(case.point),
        )

    def reduction(self, stage: Stage) -> Reduction:
        """Return the record of how a case was reached."""
        configs, is_best = self._job.configs, stage == self._stages[-1]
        return Reduction(
            failure=self._case.failure,
            before=size_of(self._first, configs).model_copy(update={"boot_seconds": self._run.boot_seconds}),
            after=size_of(stage.case, configs),
            steps=self._reducer.steps()[: stage.trials],
            needs_options=self._needs_options if is_best else [],
            needs_settings=self._needs_settings if is_best else [],
            boots=len(self._runner.state.boots),
            complete=self._complete and is_best,
            hunted=bool(self._run.reduction and self._run.reduction.hunted),
        )

    def _needs(self, point: Point) -> Machine:
        """Return the hardware that a case needs. What the original asked for does not hold for a smaller server."""
        needs, first = self._job.scenario.needs, self._first.point.server
        if point.server.args.get("load-format") != first.args.get("load-format"):
            needs = needs.model_copy(update={"gpu": None, "gpu_memory": None, "host_memory": None})
        if needs.gpus and gpu_count.ranks(point.server) < gpu_count.ranks(first):
            needs = needs.model_copy(update={"gpus": gpu_count.ranks(point.server)})
        return needs

    def _farthest(self) -> int | None:
        """Return the ladder's last rung on the failing side, where the axis is a number in the traffic."""
        rungs = self._run.plans[self._case.variant].problem.rungs
        if not self._first.axis or axes.needs_boot(self._first.axis) or self._run.plans[self._case.variant].listed:
            return None
        return rungs[0] if self._finding.small_values_fail else rungs[-1]

    def _free_tries(self) -> int:
        attempts = self._run.evidence[self._case.variant]
        seconds = median(attempt.outcome.seconds for attempt in attempts) * (self._case.trials + 2)
        return free_tries(seconds, self._run.boot_seconds)


def _with_history(retester: Retester) -> Point:
    """Return one point that sends all the probes of a cumulative failure in order."""
    case = retester.case
    points = [retester.point(saved, {}) for saved in (*case.history, case.failing)]

    def parts() -> Iterator[dict[str, Any]]:
        for point, same in groupby(points):
            part = {
                name: it
                for block in (point.request, point.workload)
                for name, it in block.model_dump(mode="json", exclude_defaults=True).items()
            }
            times = len(list(same))
            yield from [part | {"requests": times}] if point.workload.is_one_request else [part] * times

    steps = list(parts())
    blocks: dict[str, Any] = {"request": {}, "workload": {"steps": steps}}
    if len(steps) == 1 and points[-1].workload.is_one_request:
        blocks = {"workload": {"requests": len(points)}}
    return Point.model_validate(points[-1].model_dump(mode="json") | blocks)
