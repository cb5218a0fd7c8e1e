"""Asks stock servers for what a triage has seen only on a changed one, and that the bug's own run does not test."""

from harness.commands.hunt import triggers
from harness.commands.hunt.triage import fails_up_to
from harness.commands.reduce import traffic
from harness.commands.reduce.candidate import Candidate
from harness.commands.reduce.reducer import Reducer
from harness.commands.reduce.tester import Tester
from harness.commands.shared.retest import Retester
from harness.journal.cases import single_case
from harness.records.hunt import Find
from harness.records.result import SavedProbe
from harness.runner.budget import Share
from harness.runner.options import Job
from harness.runner.runner import Runner
from harness.scenario import axes
from harness.scenario.schema import Scenario


def on_stock(runner: Runner, job: Job, find: Find, variant: int, share: Share) -> Find:
    """Return a reduced find with only those of its hints that stock servers bear out, within a `share` of the budget.

    It needs an option if its case is served without. Its trigger keeps out larger values only if the largest fails.
    """
    assert find.reduction is not None
    scenario = Scenario.model_validate(find.scenario)
    point = axes.point_at(scenario, {axis: rungs[-1] for axis, rungs in scenario.ladder.items()})
    # The journal has the scenario with its secrets masked, so the server comes from the hunt's own.
    failing = Candidate(point.model_copy(update={"server": axes.point_at(job.scenario, find.variant).server}))
    case = single_case(variant, find.failure, SavedProbe(position=0, value=None, seed=find.number), trials=2, boots=1)
    tester = Tester(runner, Retester(runner, job.scenario, case), failing)
    needed: list[str] = []
    unproven = set(find.hinted_largest)

    def ask() -> None:
        needed.extend(traffic.still_needed(Reducer(tester), find.hinted_options))  # first: passes leave the server up
        for name, largest in find.hinted_largest.items():
            if fails_up_to(tester, name, largest):
                unproven.remove(name)

    runner.budget.finishes_within(share, ask)
    checked = {
        "reduction": find.reduction.model_copy(update={"needs_options": needed}),
        "trigger": find.trigger and triggers.closed(find.trigger, unproven, point.request.generated),
    }
    return find.model_copy(update=checked | {"hinted_options": [], "hinted_largest": {}})
