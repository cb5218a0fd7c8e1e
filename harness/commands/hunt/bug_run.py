"""Gives a reduced failure an ordinary run of its own, on stock servers, which bisects and confirms it."""

import shutil
from dataclasses import replace
from pathlib import Path

from harness.base.errors import ExitStatus
from harness.base.terms import Conclusion
from harness.commands.hunt.triggers import with_boundary
from harness.commands.run.command import run_with
from harness.commands.shared.derived import move_other_run_aside
from harness.records.hunt import BUGS, UNCONFIRMED, Fate, Find
from harness.records.result import Finding
from harness.runner.budget import SHARE_USED, Budget
from harness.runner.options import Job, Options
from harness.runner.progress import Show
from harness.scenario import axes
from harness.scenario.schema import Scenario
from harness.scenario.speculative import K


def run_bug(
    find: Find, hunted: Scenario, folder: Path, options: Options, share: Budget, show: Show | None
) -> Find | None:
    """Run a find's scenario inside the hunt's `folder`. Return the find with its new fate, or None if interrupted.

    If the run shows the failure, it is a bug. If its `share` of the budget ends first, the fate stays as it is, and the
    run is resumed later. Otherwise its folder moves to those that were not reproduced. A triage that took a shortcut
    is done again without one if the run disagrees.
    """
    # The journal has the scenario with its secrets masked, so the server comes from the hunt's own.
    server = axes.point_at(hunted, find.variant).server
    scenario = Scenario.model_validate((find.scenario or {}) | {"server": server})
    bug_folder = folder / BUGS / str(find.bug)
    hinted = replace(options, suspected=_suspected_boundary(find, scenario), earlier=(), nightly=False)
    if move_other_run_aside(bug_folder, Job(scenario, hinted).scenario):  # which has the shell's variables too
        find = _with_run_set_aside(find)
    result = run_with(
        scenario, hinted, bug_folder, resume=True, on_progress=show, reduction=find.reduction, budget=share
    )
    if result.exit_status == ExitStatus.INTERRUPTED:
        return None
    spent = {"boots": find.boots_before + result.boots, "seconds": find.seconds_before + result.wall_seconds}
    find = find.model_copy(update=spent)
    if result.stopped_because == SHARE_USED and not result.shows_reduced_bug:
        return find
    find = find.model_copy(update={"run_is_due": False})
    if result.shows_reduced_bug and _has_lost_its_passing_side(find, scenario, result.findings[0]):
        return find.model_copy(update={"fate": Fate.REOPENED, "trigger": None, "was_misled": True, "is_hint": False})
    if result.shows_reduced_bug:
        found = {
            "fate": Fate.BUG,
            "trigger": with_boundary(find.trigger, result.findings[0], scenario),
            "is_hint": False,
        }
        return find.model_copy(update=found | ({"scenario": None} if result.finished else {}))
    (folder / UNCONFIRMED).mkdir(exist_ok=True)
    tries = len(list((folder / UNCONFIRMED).glob(f"{find.number}-*")))
    shutil.move(bug_folder, folder / UNCONFIRMED / f"{find.number}-{find.bug}{f'-{tries + 1}' if tries else ''}")
    find = _with_run_set_aside(find).model_copy(update={"bug": None, "scenario": None, "reduction": None})
    if not result.finished:
        return find.model_copy(update={"fate": Fate.NOT_TRIED})
    fate = Fate.REOPENED if find.by_shortcut else Fate.NOT_REPRODUCED
    return find.model_copy(update={"fate": fate, "trigger": None, "was_misled": find.by_shortcut or find.was_misled})


def _has_lost_its_passing_side(find: Find, scenario: Scenario, finding: Finding) -> bool:
    """Return True if stock fails at the lowest rung too, which a shortcut had shown not to."""
    return find.by_shortcut and scenario.axis not in {None, K} and finding.conclusion == Conclusion.ALWAYS_FAILS


def _with_run_set_aside(find: Find) -> Find:
    return find.model_copy(update={"boots_before": find.boots, "seconds_before": find.seconds})


def _suspected_boundary(find: Find, scenario: Scenario) -> tuple[int, int] | None:
    """Return a hint for the bug's run: a value that should pass, and the next, which should fail.

    A shortcut has found that edge. Otherwise only a prompt's length gets such a hint: a hunt tries short prompts first,
    so the length that failed is likely the first that does. Over k, most bugs need any speculation, or none.
    """
    axis = scenario.axis
    if axis == K:
        return 0, 1
    if not axis or scenario.fresh or not (find.by_shortcut or axis == "prompt_tokens"):
        return None
    fails_at = scenario.ladder[axis][-1]
    return fails_at - 1, fails_at
