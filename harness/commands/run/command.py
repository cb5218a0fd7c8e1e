"""`crashladder run` for one scenario: bisects each variant, follows up what was found, and writes the run folder."""

import os
from collections.abc import Callable
from itertools import zip_longest

from harness.base import folders
from harness.base.errors import UsageError
from harness.base.files import write_file
from harness.base.signals import TimeIsUp, uninterrupted
from harness.commands.check import UNKNOWN_FLAG, check_scenario
from harness.commands.reduce.replay import shrink
from harness.commands.reduce.settings import Minimizer
from harness.commands.run.bisect import bisect
from harness.commands.run.builds import builds_of_ladder, with_turn
from harness.commands.run.diagnose import diagnose
from harness.commands.run.generated import try_generated
from harness.commands.run.model_baseline import against_model_baseline
from harness.commands.run.plan import plan, point_at
from harness.commands.shared.retest import Retester
from harness.commands.verify.gone import with_fix_tried
from harness.journal import journal
from harness.journal.cases import case_of
from harness.public.files import FILES, save_run
from harness.records import events
from harness.records.exactness import MASKED
from harness.records.followups import Reduction
from harness.records.result import Finding, Result
from harness.rulings.expectations import judged
from harness.runner.budget import Budget, LimitReachedError
from harness.runner.options import Job, Options
from harness.runner.progress import Show
from harness.runner.runner import Runner, open_runner
from harness.runs.summarize import summarize
from harness.scenario.load import to_yaml
from harness.scenario.schema import Scenario


def run_with(
    scenario: Scenario,
    options: Options,
    out: str | os.PathLike[str] | None,
    *,
    resume: bool,
    on_progress: Show | None,
    reduction: Reduction | None = None,
    budget: Budget | None = None,
) -> Result:
    """Run a scenario in the folder `out`, or in a new one, and return the result that was saved there.

    `reduction` says how the scenario was made from another run's case. A `budget` takes the place of the limits
    in the options.
    """
    if scenario.hunt:
        raise UsageError(f"{scenario.name} has a hunt block; give it to harness.hunt, or set hunt=false to run it")
    job = Job(scenario, options)
    folder = folders.for_run(scenario.name, out, resume, journal.NAME, FILES)
    with open_runner(folder, job, on_progress, budget) as runner:
        write_file(folder / "scenario.yaml", to_yaml(job.scenario, runner.redactor))
        if reduction:
            runner.record(events.Reduced(reduction=reduction))
        try:
            runner.execute(lambda: _run_all(runner, job))
        finally:
            with uninterrupted():
                result = save_run(summarize(runner.state, folder))
    return result


def _run_all(runner: Runner, job: Job) -> None:
    state = runner.state
    _record_warnings(runner, job)
    _bisect_all(runner, job)
    _follow_up_all(runner, job)
    for finding in state.findings.values():
        if finding.boot and not job.options.git_bisect:
            step = (boot := state.boots[finding.boot]).step
            runner.collect_environment(boot, point_at(job.scenario, state.plans[step.variant], step.position).server)


def _record_warnings(runner: Runner, job: Job) -> None:
    """Journal what `crashladder check` would say."""
    check = check_scenario(job.scenario, job.runtime, job.catalog, job.configs, runner.redactor)
    unread = [f"no hints from {model}, whose config could not be read: {why}" for model, why in check.unread.items()]
    masked = [MASKED] if runner.state.started.masked_request else []
    for note in job.notes + unread + masked:
        runner.record(events.Noted(text=note))
    for warning in check.warnings:
        if warning.code == UNKNOWN_FLAG:  # a report has the server's own answer
            runner.advise(str(warning))
        else:
            runner.record(events.Noted(text=str(warning), warning=True))


def _bisect_all(runner: Runner, job: Job) -> None:
    """Bisect each variant that has no answer yet, or less of one than is now asked for."""
    state = runner.state
    builds = builds_of_ladder(runner, job)
    plans = [
        plan(job, variant, builds=builds)
        for variant in range(len(state.started.variants))
        if not state.is_settled(variant) or _asks_for_more(job.options, state.findings[variant])
    ]
    # Download everything now, so that nothing is found missing hours in. Of a list of versions, most are never needed.
    for planned in plans:
        problem = planned.problem
        for rung in (
            problem.rungs if planned.listed and problem.needs_boot and not problem.versions else problem.rungs[-1:]
        ):
            runner.obstacle(point_at(job.scenario, planned, rung).server)
    for planned, then in zip_longest(plans, plans[1:]):
        finding = with_turn(state, job, planned, bisect(runner, job, planned, then))
        if case := case_of(state, planned.variant, finding):
            finding = against_model_baseline(job, Retester(runner, job.scenario, case), finding)
        _record(
            runner, planned.variant, judged(with_fix_tried(runner, job, planned.variant, finding), job.scenario.expect)
        )
        if finding.failure and job.options.git_bisect:
            break


def _asks_for_more(options: Options, finding: Finding) -> bool:
    return finding.tolerance > options.tolerance or (options.every_rung and bool(finding.not_tried))


def _follow_up_all(runner: Runner, job: Job) -> None:
    """Follow up each variant. If a limit ends the run first, each finding says what was dropped."""
    state = runner.state
    left = [each for each in state.findings if job.options.risk_host_reset or not state.has_reset_host(each)]
    try:
        while left:
            _follow_up(runner, job, left[0])
            if (finding := state.findings[left[0]]).dropped:
                _record(runner, left[0], finding, dropped=None)
            left.pop(0)
    except (LimitReachedError, TimeIsUp) as error:
        limit = str(error) or "--max-time was reached"
        for variant in left:
            if undone := _follow_ups_left(job, state.findings[variant]):
                _record(runner, variant, state.findings[variant], dropped=f"{' and '.join(undone)}, since {limit}")
        raise


def _follow_ups_left(job: Job, finding: Finding) -> list[str]:
    """Name the follow-ups that a finding is to have, and lacks."""
    options, replays = job.options, job.scenario.workload.replay
    is_left = {
        "shrinking the replay": replays and not finding.shrunk,
        "trying generated text": finding.shrunk and not finding.shrunk.generated,
        "--diagnose": options.diagnose and not finding.diagnosis,
        "--minimize": options.minimize and not (finding.minimized and finding.minimized.complete),
    }
    return [name for name, left in is_left.items() if left and finding.failure]


def _follow_up(runner: Runner, job: Job, variant: int) -> None:
    """Shrink the replay of a variant that failed and try it with generated text, then do --diagnose and --minimize."""
    options, finding = job.options, runner.state.findings[variant]
    case, failure = case_of(runner.state, variant, finding), finding.failure
    if case is None or failure is None:
        return
    retester = Retester(runner, job.scenario, case)
    if retester.point(case.failing, {}).workload.replay and not (finding.shrunk or case.at_boot or options.git_bisect):
        finding = _record(runner, variant, finding, shrunk=shrink(runner, retester))
        retester = Retester(runner, job.scenario, case_of(runner.state, variant, finding) or case)
    if (shrunk := finding.shrunk) and not shrunk.generated:
        shrunk = shrunk.model_copy(update={"generated": try_generated(runner, retester)})
        finding = _record(runner, variant, finding, shrunk=shrunk)
    if options.diagnose:
        _add(runner, variant, "diagnosis", lambda: diagnose(retester, failure))
    if options.minimize:
        minimizer = Minimizer(runner, job, retester, finding)
        try:
            _add(runner, variant, "minimized", minimizer.run)
        except (LimitReachedError, TimeIsUp):  # its boots have been paid for
            _record(runner, variant, runner.state.findings[variant], minimized=minimizer.so_far())
            raise


def _add(runner: Runner, variant: int, field: str, follow_up: Callable[[], object]) -> None:
    """Run a follow-up and journal its answer. An answer that is saved already stands, unless new probes were sent."""
    sent, finding = len(runner.state.attempts), runner.state.findings[variant]
    answer = follow_up()
    if getattr(finding, field) is None or finding.dropped or len(runner.state.attempts) > sent:
        _record(runner, variant, finding, **{field: answer})


def _record(runner: Runner, variant: int, finding: Finding, **added: object) -> Finding:
    """Journal a finding with some fields added, and return it."""
    finding = finding.model_copy(update=added)
    runner.record(events.Concluded(variant=variant, finding=finding.model_dump(mode="json")))
    return finding
