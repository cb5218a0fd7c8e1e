"""Follows up each failure of a run: shrinks its replay, tries that with generated text, diagnoses and minimizes."""

from collections.abc import Callable

from harness.base.signals import TimeIsUp
from harness.commands.reduce.replay import shrink
from harness.commands.run.diagnose import diagnose
from harness.commands.run.generated import try_generated
from harness.commands.run.minimize import Minimizer
from harness.commands.shared.retest import Retester
from harness.journal.cases import case_of
from harness.records import events
from harness.records.result import FollowUps
from harness.runner.budget import LimitReachedError
from harness.runner.options import Job
from harness.runner.runner import Runner


def follow_up_all(runner: Runner, job: Job) -> None:
    """Follow up each variant. If a limit ends the run first, journal what was dropped."""
    state = runner.state
    failed = [variant for variant, parts in state.findings.items() if parts.result.failure]
    left = [variant for variant in failed if job.options.risk_host_reset or not state.has_reset_host(variant)]
    try:
        while left:
            _follow_up(runner, job, left[0])
            if state.findings[left[0]].dropped:
                runner.record(events.Dropped(variant=left[0], what=None))
            left.pop(0)
    except (LimitReachedError, TimeIsUp) as error:
        limit = str(error) or "--max-time was reached"
        for variant in left:
            if undone := _not_done(job, state.findings[variant].follow_ups):
                runner.record(events.Dropped(variant=variant, what=f"{' and '.join(undone)}, since {limit}"))
        raise


def _not_done(job: Job, done: FollowUps) -> list[str]:
    """Name the follow-ups that a failure is to have, and lacks."""
    is_left = {
        "shrinking the replay": job.scenario.workload.replay and not done.shrunk,
        "trying generated text": done.shrunk and not done.shrunk.generated,
        "--diagnose": job.options.diagnose and not done.diagnosis,
        "--minimize": job.options.minimize and not (done.minimized and done.minimized.complete),
    }
    return [name for name, left in is_left.items() if left]


def _follow_up(runner: Runner, job: Job, variant: int) -> None:
    """Do the follow-ups of a variant that failed."""
    options, parts = job.options, runner.state.findings[variant]

    def record(results: FollowUps) -> None:
        runner.record(events.FollowedUp(variant=variant, results=results))

    def retester() -> Retester:
        """Return a retester of the case as it is now. Shrinking its replay changes it."""
        case = case_of(runner.state, variant, parts.result)
        assert case is not None
        return Retester(runner, job.scenario, case)

    def redo(follow_up: Callable[[], FollowUps], *, is_saved: bool) -> None:
        """Run a follow-up. A result that is saved already stands, unless it was cut short or new probes were sent."""
        sent = len(runner.state.ended_probes)
        results = follow_up()
        if not is_saved or parts.dropped or len(runner.state.ended_probes) > sent:
            record(results)

    whole = retester()
    is_replay = whole.point(whole.case.failing, {}).workload.replay
    if is_replay and not (parts.follow_ups.shrunk or whole.case.at_boot or options.git_bisect):
        record(FollowUps(shrunk=shrink(runner, whole)))
    small = retester()
    if (shrunk := parts.follow_ups.shrunk) and not shrunk.generated:
        record(FollowUps(shrunk=shrunk.model_copy(update={"generated": try_generated(runner, small)})))
    if options.diagnose:
        is_saved = parts.follow_ups.diagnosis is not None
        redo(lambda: FollowUps(diagnosis=diagnose(small, small.case.failure)), is_saved=is_saved)
    if options.minimize:
        minimizer = Minimizer(runner, job, small, parts.result)
        try:
            redo(lambda: FollowUps(minimized=minimizer.run()), is_saved=parts.follow_ups.minimized is not None)
        except (LimitReachedError, TimeIsUp):  # its boots have been paid for
            record(FollowUps(minimized=minimizer.so_far()))
            raise
