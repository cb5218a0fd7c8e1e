"""The one loop: ask the search for a trial, get a server for it, probe, record. Then what follows a finding."""

import os
from collections.abc import Callable
from pathlib import Path

from harness.base import folders
from harness.base.errors import UntestableError
from harness.base.files import write_file
from harness.base.signals import uninterrupted
from harness.records import events, journal
from harness.records.cases import case_of
from harness.records.expectations import judged
from harness.records.findings import finding, unfinished
from harness.records.result import Finding, Result, SavedProbe
from harness.records.summarize import summarize
from harness.report.folder import FILES, save
from harness.runner import resume
from harness.runner.options import Options
from harness.runner.progress import Progress
from harness.runner.runner import Job, Runner, sitting_in
from harness.runner.sequences import Asides
from harness.runtime.builds import collect_env
from harness.scenario import axes
from harness.scenario.load import to_yaml
from harness.scenario.schema import Scenario
from harness.search import shape
from harness.search.evidence import Evidence
from harness.search.model import Verdict
from harness.search.strategy import decide
from harness.workflows import plan
from harness.workflows.check import examine
from harness.workflows.diagnose import diagnose
from harness.workflows.model_baseline import weighed
from harness.workflows.reduce.requests import shrink
from harness.workflows.reduce.settings import minimize
from harness.workflows.retest import Retester

_CONTROL_DEPTH = 5  # steps of bisection for each boot of the control, which answers for 31 values


def run_in(folder: Path, job: Job, show: Callable[[Progress], None] | None) -> Result:
    with sitting_in(folder, job, show) as runner:
        write_file(folder / "scenario.yaml", to_yaml(job.scenario, runner.redactor))
        try:
            runner.carry_out(_Run(runner).to_the_end)
        finally:
            with uninterrupted():
                result = save(summarize(runner.state, folder))
    return result


class _Run:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._job, self._scenario = runner, runner.job, runner.job.scenario
        self._state, self._boots, self._record = runner.state, runner.boots, runner.record

    def to_the_end(self) -> None:
        self._warn()
        self._search_all()
        for variant in list(self._state.findings):
            self._follow_up(variant)
        self._boots.stop()
        if not self._job.options.git_bisect:
            self._survey()

    def _warn(self) -> None:
        job = self._job
        check = examine(job.scenario, job.runtime, job.configs, self._runner.redactor, job.notes)
        unread = [
            f"no hints from {model}, whose config could not be read: {why}" for model, why in check.unread.items()
        ]
        for note in check.notes + unread:
            self._record(events.Noted(text=note))
        for warning in check.warnings:
            self._record(events.Noted(text=str(warning), warning=True))

    def _search_all(self) -> None:
        scenario, state = self._scenario, self._state
        # A bracket that was closed to a wider tolerance can be narrowed.
        todo = [
            variant
            for variant in range(len(state.started.variants))
            if not state.is_settled(variant) or state.findings[variant]["tolerance"] > _method(self._job).tolerance
        ]
        plans = [plan.plan(scenario, variant, _method(self._job)) for variant in todo]
        # Every download happens now, so that none is found missing hours in.
        for planned in plans:
            rungs = planned.problem.rungs
            # Of a list of images, most are never needed.
            every = planned.listed and planned.problem.needs_boot and not planned.problem.versions
            for rung in rungs if every else rungs[-1:]:
                self._boots.obstacle(plan.point(scenario, planned, rung).server)
        for planned in plans:
            found = self._search(planned)
            if found.failure and (case := case_of(state, planned.variant, found)):
                found = weighed(Retester(self._runner, case), found, found.failure)
            self._conclude(planned.variant, judged(found, scenario.expect))
            if found.failure and planned.problem.first_failure:
                break

    def _conclude(self, variant: int, found: Finding) -> None:
        self._record(events.Concluded(variant=variant, finding=found.model_dump(mode="json")))

    def _search(self, planned: events.Planned) -> Finding:
        scenario, state, boots, variant = self._scenario, self._state, self._boots, planned.variant
        if resume.has_reset_host(state, variant) and not self._job.options.risk_host_reset:
            reason = "the host rebooted during a trial, and going on may reboot it again; --resume --yes goes on"
            return unfinished(state, variant, reason)
        # A resumed search goes on with the rungs that it had, whatever else it is now asked to do.
        if planned.provisional and (served := [a for a in state.evidence[variant] if a.boot and a.probe]):
            limit = state.boots[served[0].boot or 0].resolved.get("max_model_len", 0)
            planned = plan.plan(scenario, variant, _method(self._job), limit)
        self._record(planned)
        while True:
            seen = state.observations(variant)
            trial = decide(planned.problem, seen, live=bool(seen) and seen[-1].boot == boots.number)
            if isinstance(trial, Verdict):
                return finding(state, variant, trial)
            point = plan.point(scenario, planned, trial.value, trial.span)
            step = events.Step(
                variant=variant,
                position=trial.value,
                value=planned.value(trial.value),
                purpose=trial.purpose,
                seed=len(state.attempts) if trial.seed is None else trial.seed,
                replay=trial.replay,
                span=trial.span,
            )
            known = (variant, trial.value) in state.references
            if point.checks.control and not known and not planned.provisional:
                self._ask_control(planned, trial.value)
                continue  # the server has changed, and with it perhaps the best trial
            if not self._runner.serve(point.server, step, fresh=trial.fresh):
                continue
            if planned.provisional:
                planned = self._plan_with_limit(variant)
            else:
                boots.probe(point, step, state.references.get((variant, trial.value)))

    def _ask_control(self, planned: events.Planned, needed: int) -> None:
        """For this value, and while the control is up, for those that the search may want next."""
        state, problem, asides = self._state, planned.problem, Asides(self._runner, planned.variant)
        edges = shape.edges(shape.runs(Evidence(problem, state.observations(planned.variant), live=False)))
        ends = [sorted((edge.passes_at, edge.fails_at)) for edge in edges]
        ahead = [value for low, high in ends for value in shape.midpoints(low, high, _CONTROL_DEPTH)] or problem.rungs
        for position in dict.fromkeys([needed, *([] if problem.needs_boot else ahead)]):
            if (planned.variant, position) not in state.references:
                saved = SavedProbe(position=position, value=planned.value(position), seed=0)
                reference = asides.reference(saved, plan.point(self._scenario, planned, position)) or {}
                self._record(events.Compared(variant=planned.variant, position=position, reference=reference))

    def _plan_with_limit(self, variant: int) -> events.Planned:
        limit = (self._boots.served.max_model_len if self._boots.served else None) or 0
        if not limit and axes.LONGEST in self._scenario.ladder[self._scenario.axis or ""]:
            raise UntestableError("the rung `max` needs the server to report its max_model_len, and it does not")
        self._record(planned := plan.plan(self._scenario, variant, _method(self._job), limit))
        return planned

    def _follow_up(self, variant: int) -> None:
        found = Finding.model_validate(self._state.findings[variant])
        case = case_of(self._state, variant, found)
        if (
            case is None
            or found.failure is None
            or (resume.has_reset_host(self._state, variant) and not self._job.options.risk_host_reset)
        ):
            return
        retester, failure = Retester(self._runner, case), found.failure
        workload = retester.point(case.failing, {}).workload
        if workload.replay and not (found.shrunk or case.at_boot or self._job.options.git_bisect):
            self._conclude(variant, found := found.model_copy(update={"shrunk": shrink(retester, failure)}))
            retester = Retester(self._runner, case_of(self._state, variant, found) or case)
        if self._job.options.diagnose:
            self._conclude(variant, found := found.model_copy(update={"diagnosis": diagnose(retester, failure)}))
        if self._job.options.minimize:
            self._conclude(variant, found.model_copy(update={"minimized": minimize(retester, found)}))

    def _survey(self) -> None:
        runner, state = self._runner, self._state
        for number in {found.get("boot") for found in state.findings.values()}:
            boot = state.boots.get(number or 0)
            if boot and boot.environment and not boot.surveyed:
                server = plan.point(self._scenario, state.plans[boot.step.variant], boot.step.position).server
                if self._boots.obstacle(server) is None:
                    runtime, gpus = self._job.runtime, self._boots.gpu_ids(server)
                    found = collect_env.asked(
                        runtime, self._boots.altered(server), gpus, boot.environment, runner.redactor, runner.say
                    )
                    self._record(events.Surveyed(boot=boot.number, environment=found))


def run_with(
    scenario: Scenario,
    options: Options,
    out: str | os.PathLike[str] | None,
    *,
    resume: bool,
    on_progress: Callable[[Progress], None] | None,
) -> Result:
    job = Job.of(scenario, options)
    return run_in(folders.for_run(scenario.name, out, resume, journal.NAME, FILES), job, on_progress)


def _method(job: Job) -> plan.Method:
    options = job.options
    configs = job.configs if options.config_hints else None
    midpoint = options.strategy == "midpoint"
    return plan.Method(
        job.runtime.can_restart, midpoint, options.tolerance, configs, options.earlier, options.git_bisect
    )
