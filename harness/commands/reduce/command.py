"""`crashladder reduce`: makes a run's case as small as it can, and confirms the result in an ordinary run.

The smaller cases that it tries have a journal of their own, in the folder `trials` inside that run's.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.base import folders
from harness.base.errors import UntestableError, UsageError
from harness.commands.reduce.work import Stage, Work
from harness.commands.run.command import run_with
from harness.commands.shared import source_run
from harness.commands.shared.derived import move_other_run_aside
from harness.commands.shared.source_run import MASKED
from harness.journal import journal
from harness.public.files import FILES
from harness.records.doing import Reducing
from harness.records.events import Ended
from harness.records.followups import TRIALS
from harness.records.result import Case, Finding, Result
from harness.report.wording import main_finding
from harness.runner.budget import Budget, Share
from harness.runner.options import Job, Options
from harness.runner.progress import Progress
from harness.runner.runner import open_runner
from harness.runs.summarize import load_run
from harness.scenario import axes
from harness.scenario.load import default_variables, load_with
from harness.scenario.schema import Scenario

MOST_BOOTS = 30


def reduce(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    max_boots: int | None = None,
    launcher: str | None = None,
    gpus: str | None = None,
    resume: bool = False,
    risk_host_reset: bool = False,
    servers: int = 1,
    on_progress: Callable[[Progress], None] | None = None,
    confirm: Callable[[str], None] | None = None,
) -> Result:
    """Reduce the failure in a run folder, and return the run of the smallest case that fails the same way.

    Smaller cases are tried first, and the smallest is then confirmed in an ordinary run. `max_boots` is for both. If
    the run folder is from another machine, `confirm` is shown what is about to start, and may raise to refuse it.
    """
    source = Path(run)
    budget = Budget(MOST_BOOTS if max_boots is None else max_boots)
    state, result = load_run(source)
    finding, case = _failure_to_reduce(source, result)
    if state.started.masked_request:
        raise UntestableError(MASKED)
    boots_to_confirm = _boots_to_confirm(finding, case)
    least_boots = 1 if resume else boots_to_confirm + 1
    if not budget.has_boots(least_boots):
        raise UsageError(f"--max-boots must be at least {least_boots}, to try one smaller case and confirm it")
    source_run.require_as_it_ran(source, state)
    source_run.require_repeatable(result, state, risk_host_reset=risk_host_reset)
    scenario = load_with(source / "scenario.yaml", None, default_variables())
    runtime = source_run.same_runtime(result, launcher)
    options = Options(runtime=runtime, launcher=launcher, gpus=gpus, risk_host_reset=risk_host_reset, servers=servers)
    options = source_run.with_its_variables(options, state)
    job = Job(scenario, options, Reducing(run=result.started, variant=case.variant))
    if confirm and (preview := source_run.preview(source, state, job)):
        confirm(preview)
    folder = _folder(scenario, out, resume)
    with open_runner(folder / TRIALS, job, on_progress, budget) as runner:
        work = Work(runner, job, state, finding, case, source_run.pinned_build(finding, result))
        runner.execute(partial(work.reduce, Share(boots_kept=boots_to_confirm)))
    _require_finished(runner.state.ended, folder)
    # The smallest case may have failed only by luck, or through earlier traffic. Then the next larger one is run.
    for stage in work.stages():
        smaller = work.scenario(stage)
        move_other_run_aside(folder, smaller)
        hint = (_hint_from(finding, stage),)
        # With this tolerance nothing between the two sides is bisected. No variable of this shell joins the launch.
        confirming = replace(options, tolerance=_gap(stage), earlier=hint, inherits=False)
        confirmed = run_with(
            smaller,
            confirming,
            folder,
            resume=True,
            on_progress=on_progress,
            reduction=work.reduction(stage),
            budget=budget,
        )
        if confirmed.shows_reduced_bug or not confirmed.finished or not budget.has_boots(boots_to_confirm):
            break
    return confirmed


def _failure_to_reduce(source: Path, result: Result) -> tuple[Finding, Case]:
    """Return the finding that a run's report leads with, and its case. Raises UsageError if it has no failure."""
    finding = main_finding(result)
    case = result.cases[result.findings.index(finding)] if finding else None
    if not (finding and case):
        raise UsageError(f"the run in {source} has no failure to reduce")
    return finding, case


def _require_finished(ended: Ended | None, folder: Path) -> None:
    """Raise an error if the trying of smaller cases was interrupted, or stopped early. `ended` says how it ended."""
    if ended and ended.interrupted:
        raise KeyboardInterrupt
    if ended and ended.reason:
        raise UntestableError(f"{ended.reason}. To go on, repeat the command with: --resume --out {folder}")


def _folder(scenario: Scenario, out: str | os.PathLike[str] | None, resume: bool) -> Path:
    """Make or reopen the folder for the reduced run, and return it.

    Inside it is the folder `trials`, which has the journal of the smaller cases that are tried.
    """
    folder = folders.for_run(f"{scenario.name}-reduced", out, resume, journal.NAME, (*FILES, TRIALS))
    if (folder / journal.NAME).stat().st_size and not (folder / TRIALS).is_dir():
        raise UsageError(f"{folder} holds a run that reduce did not make", cure="change --out")
    folders.for_run(TRIALS, folder / TRIALS, resume, journal.NAME, ())  # makes or reopens `trials`
    return folder


def _boots_to_confirm(finding: Finding, case: Case) -> int:
    """Return how many boots to keep back for the run that confirms the smallest case.

    It takes two to see the failure twice, and more in each of the cases below.
    """
    boots = 2
    if case.passing and (case.needs_fresh or axes.needs_boot(finding.axis)):
        boots += 2  # the passing side cannot share a boot with the failing side
    if case.boots > 1:  # some boots may not have the fault
        boots += 2
    if finding.shrunk and not (finding.shrunk.generated and finding.shrunk.generated.fails_alike):
        boots += 1  # the case still replays captured requests, and the confirming run shrinks those again
    return boots


def _gap(stage: Stage) -> int:
    """Return how far apart the two sides of a case are. The last run confirms them, and does not bisect between."""
    passes, fails = stage.case.passes_at, stage.case.fails_at
    return abs(passes - fails) if type(passes) is int and type(fails) is int else 1


def _hint_from(finding: Finding, stage: Stage) -> Finding:
    """Return the original finding with the axis and the values of a smaller case.

    The confirming run takes it as an earlier finding, which tells its search where to look, and how often.
    """
    case = stage.case
    sides = {"axis": case.axis, "passes_at": case.passes_at, "fails_at": case.fails_at, "always_fails_from": None}
    return finding.model_copy(update={"variant": {}, **sides})
