"""A ladder over `vllm`: the builds that it has, and the two between which its failure begins or ends."""

from datetime import datetime
from typing import Literal

from harness.base.terms import Conclusion
from harness.base.text import count_of
from harness.builds.catalog import BuildRange
from harness.commands.run.plan import point_at
from harness.journal.state import RunState
from harness.records import events
from harness.records.result import SearchResult, Turn
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes, versions
from harness.search.evidence.tally import read_evidence


def builds_of_ladder(runner: Runner, job: Job) -> BuildRange | None:
    """Return every release or commit of the scenario's ladder, or None if it varies something else."""
    if job.scenario.axis != versions.AXIS:
        return None
    job.catalog.compare_as_of(datetime.fromisoformat(runner.state.started.time))
    # The journal goes by positions in this list, so it must not follow a branch that has moved since.
    if saved_plan := next(iter(runner.state.plans.values()), None):
        return BuildRange(saved_plan.listed or [], saved_plan.problem.rungs)
    builds = job.catalog.between(job.scenario.ladder[versions.AXIS], axes.servers(job.scenario)[0], runner.say)
    if builds.note:
        runner.record(events.Noted(text=builds.note))
    first, last = (job.catalog.described(name).name for name in (builds.names[0], builds.names[-1]))
    runner.say(f"the ladder has {count_of(len(builds.names), 'build')}, from {first} to {last}")
    return builds


def turn_of(
    state: RunState, job: Job, planned: events.Planned, finding: SearchResult, *, is_doubted: bool
) -> Turn | None:
    """Return the two builds between which a ladder over `vllm` turns from passing to failing, or the other way.

    Return None on any other axis, or if the search found no such place. The turn is "unanswered" if no build passed, or
    if `is_doubted`, which says that the later build is not shown to have a fix.
    """
    if finding.axis != versions.AXIS or not (sides := _sides(state, planned, finding)):
        return None
    before, after = sorted(sides)
    builds = [job.catalog.described(planned.value(position)) for position in range(before, after + 1)]
    servers = (point_at(job.scenario, planned, position).server for position in (before, after))
    is_answered = finding.passes_at is not None and not is_doubted
    change: Literal["fixed", "broken"] = "fixed" if finding.small_values_fail else "broken"
    return Turn(
        kind=change if is_answered else "unanswered",
        before=builds[0],
        after=builds[-1],
        skipped=builds[1:-1],
        packages=job.catalog.other_differences(*servers),
    )


def _sides(state: RunState, planned: events.Planned, finding: SearchResult) -> tuple[int, int] | None:
    """Return the positions in the ladder of the failing build and of the nearest one that passes, in that order.

    If every build that ran fails, the second is the nearest later build that does not start. Return None if there is no
    such pair.
    """
    fails, passes = planned.position(finding.fails_at), planned.position(finding.passes_at)
    if fails is None or finding.conclusion not in {Conclusion.BOUNDARY, Conclusion.FLAKY, Conclusion.ALWAYS_FAILS}:
        return None
    if passes is None and finding.conclusion == Conclusion.ALWAYS_FAILS:
        evidence = read_evidence(planned.problem, state.scored_probes(planned.variant), live=False)
        passes = evidence.values.first_blocked_beyond(direction=1)
    return None if passes is None else (fails, passes)
