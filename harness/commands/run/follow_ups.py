"""Follows up each failure: shrinks its replay, tests its sum, tries it on stock vLLM, diagnoses and minimizes."""

from collections.abc import Callable

from harness.base.signals import TimeIsUp
from harness.commands.reduce.replay import shrink
from harness.commands.run.diagnose import diagnose
from harness.commands.run.generated import try_generated
from harness.commands.run.minimize import Minimizer
from harness.commands.run.sums import Sums
from harness.commands.shared.retest import Retester
from harness.journal.cases import case_of
from harness.records import events
from harness.records.result import FollowUps, SearchResult
from harness.runner.budget import LimitReachedError
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario.speculative import K


def follow_up_all(runner: Runner, job: Job) -> None:
    """Do the follow-ups of each variant that failed, such as --diagnose and --minimize.

    A failure that reset the host is skipped, unless the user accepts that risk. If a limit ends the run first, journal
    for each remaining variant what was not done, and raise the error again.
    """
    state = runner.state
    failed = [variant for variant, finding in state.findings.items() if finding.result.failure]
    waiting = [variant for variant in failed if job.options.risk_host_reset or not state.has_reset_host(variant)]
    try:
        while waiting:
            _follow_up(runner, job, waiting[0])
            if state.findings[waiting[0]].dropped:  # an earlier try had to drop some, and they are done now
                runner.record(events.Dropped(variant=waiting[0], what=None))
            waiting.pop(0)
    except (LimitReachedError, TimeIsUp) as error:
        limit = str(error) or "--max-time was reached"
        for variant in waiting:
            if undone := _not_done(runner, job, variant):
                runner.record(events.Dropped(variant=variant, what=f"{' and '.join(undone)}, since {limit}"))
        raise


def _retester(runner: Runner, job: Job, variant: int) -> Retester:
    """Return a retester of a failed variant's case as it is now. Shrinking its replay changes the case."""
    case = case_of(runner.state, variant, runner.state.findings[variant].result)
    assert case is not None
    return Retester(runner, job.scenario, case)


def _is_worth_shrinking(job: Job, retester: Retester) -> bool:
    """Return True if a failure needs a replayed file. One at boot does not, and --git-bisect wants only a status."""
    is_replay = bool(retester.point(retester.case.failing, {}).workload.replay)
    return is_replay and not (retester.case.at_boot or job.options.git_bisect)


def _was_sanitized(job: Job, retester: Retester) -> bool:
    """Return True if a failure came under the sanitizer, and more than a status is wanted."""
    return retester.point(retester.case.failing, {}).server.sanitize and not job.options.git_bisect


def _has_sum_of_k(job: Job, result: SearchResult) -> bool:
    """Return True if a boundary in k matches a sum, and more than a status is wanted."""
    return bool(result.axis == K and result.matches and result.passes_at) and not job.options.git_bisect


def _not_done(runner: Runner, job: Job, variant: int) -> list[str]:
    """Name the follow-ups that a failed variant should get in this job, and has not had."""
    done = runner.state.findings[variant].follow_ups
    is_missing = {
        "shrinking the replay": not done.shrunk and _is_worth_shrinking(job, _retester(runner, job, variant)),
        "trying generated text": done.shrunk and not done.shrunk.generated,
        "testing the sum": not done.moved and _has_sum_of_k(job, runner.state.findings[variant].result),
        "trying stock vLLM": not done.stock and _was_sanitized(job, _retester(runner, job, variant)),
        "--diagnose": job.options.diagnose and not done.diagnosis,
        "--minimize": job.options.minimize and not (done.minimized and done.minimized.complete),
    }
    return [name for name, missing in is_missing.items() if missing]


def _follow_up(runner: Runner, job: Job, variant: int) -> None:
    """Do the follow-ups of a variant that failed, and journal each result.

    A replayed file is shrunk to the fewest requests that fail, and those are tried with generated text. A failure under
    the sanitizer is tried without it. Then come --diagnose and --minimize, if they were asked for.
    """
    options, finding = job.options, runner.state.findings[variant]

    def record(results: FollowUps) -> None:
        runner.record(events.FollowedUp(variant=variant, results=results))

    def redo(follow_up: Callable[[], FollowUps], *, is_saved: bool) -> None:
        """Run a follow-up, and journal its result if that may be new.

        If one `is_saved` already, it is replaced only if a limit had cut it short, or if new probes were sent.
        """
        probes_before = len(runner.state.ended_probes)
        results = follow_up()
        if not is_saved or finding.dropped or len(runner.state.ended_probes) > probes_before:
            record(results)

    before_shrinking = _retester(runner, job, variant)
    if not finding.follow_ups.shrunk and _is_worth_shrinking(job, before_shrinking):
        record(FollowUps(shrunk=shrink(runner, before_shrinking)))
    after_shrinking = _retester(runner, job, variant)
    if (shrunk := finding.follow_ups.shrunk) and not shrunk.generated:
        record(FollowUps(shrunk=shrunk.model_copy(update={"generated": try_generated(runner, after_shrinking)})))
    if not finding.follow_ups.moved and _has_sum_of_k(job, result := finding.result):
        sums = Sums(runner, job, runner.state.plans[variant])
        if moved := sums.try_moved(result.passes_at, result.fails_at, after_shrinking.case.failure, may_boot=True):
            record(FollowUps(moved=moved))
    if not finding.follow_ups.stock and _was_sanitized(job, after_shrinking):
        by_reply = Retester(runner, job.scenario, after_shrinking.case.for_replies_alone())
        record(FollowUps(stock=by_reply.retest("stock vLLM", {"sanitize": False}, boots=1)))
    if options.diagnose:
        is_saved = finding.follow_ups.diagnosis is not None
        redo(lambda: FollowUps(diagnosis=diagnose(after_shrinking, after_shrinking.case.failure)), is_saved=is_saved)
    if options.minimize:
        minimizer = Minimizer(runner, job, after_shrinking, finding.result)
        try:
            redo(lambda: FollowUps(minimized=minimizer.run()), is_saved=finding.follow_ups.minimized is not None)
        except (LimitReachedError, TimeIsUp):  # keep what its boots have shown so far
            record(FollowUps(minimized=minimizer.so_far()))
            raise
