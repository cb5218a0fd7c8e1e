"""`crashladder hunt`: hunts until a failure is reduced, gives that an ordinary run of its own, and hunts on.

The hunt's journal is closed during such a run, so that only one of the two holds the GPUs.
"""

import os
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from harness.base import folders
from harness.base.errors import ExitStatus, UsageError
from harness.base.signals import uninterrupted
from harness.commands.hunt.bug_run import run_bug
from harness.commands.hunt.finds import is_late
from harness.commands.hunt.hunter import Hunter
from harness.commands.hunt.state import HuntState
from harness.journal import journal
from harness.public.files import save_hunt
from harness.records import events
from harness.records.doing import Hunting
from harness.records.hunt import BUGS, HUNT_FILE, Fate, Find, Hunt
from harness.rulings import known
from harness.rulings.status import exit_status, of_hunt
from harness.runner.budget import Budget, Share
from harness.runner.options import Job, Options
from harness.runner.progress import Show
from harness.runner.runner import Runner, open_runner
from harness.runs.past_runs import scenario_in
from harness.scenario import axes, versions
from harness.scenario.schema import FailurePattern, Scenario
from harness.scenario.workload import Workload

_FILES = (HUNT_FILE, "summary.md", "junit.xml", BUGS, "logs")
_TO_BISECT = Share(most_boots=8, part=2 / 3)  # for one bug. The rest is left to hunt on


def hunt_with(
    scenario: Scenario,
    options: Options,
    out: str | os.PathLike[str] | None,
    *,
    seed: int | None,
    resume: bool,
    on_progress: Show | None,
    earlier: Sequence[Hunt] | None = None,
) -> Hunt:
    """Hunt in the folder `out`, or in a new one, and return what was found.

    Each round of the loop hunts until a reduced failure needs its own run. The next round journals what that run has
    shown, and goes on from the hunt's journal.
    `earlier` are the hunts of the nights before, oldest first. If it is None, no bug counts as known.
    """
    hunted, notes = _without_own_traffic(scenario)
    Job(hunted, options)  # a mistake is reported before a folder is made
    folder = folders.for_run(f"hunt-{scenario.name}", out, resume, journal.NAME, _FILES)
    seed = _seed_for(folder, seed)
    budget = Budget(options.max_boots, options.max_time)
    request_keys = frozenset(scenario.request.model_fields_set)
    bisected = None  # the bug whose own run has just ended, which the hunt's journal does not have yet
    while True:
        job = Job(hunted, options, Hunting(seed=seed))
        hunt_state = HuntState(axes.variants(hunted))
        with open_runner(folder, job, on_progress, budget, hunt_state) as runner:
            hunter = Hunter(runner, job, hunt_state, seed, request_keys)
            for note in [*job.notes, *notes]:
                if note not in runner.state.notes:
                    runner.record(events.Noted(text=note))
            if bisected:
                hunter.finds.record(bisected)
            try:
                runner.execute(partial(hunter.hunt, is_resumed=resume and not bisected, has_run=bool(bisected)))
            finally:
                with uninterrupted():
                    result = save_hunt(_result(runner, folder, hunter, hunt_state, seed, scenario.known_bugs, earlier))
        if not hunt_state.reduced or result.stopped_because:
            return result
        if 0 in (budget.boots_left, budget.seconds_left):
            limit = "--max-boots" if budget.boots_left == 0 else "--max-time"
            return save_hunt(result.model_copy(update={"stopped_because": f"{limit} was reached"}))
        # Late in a hunt, its bugs share all that is left.
        part = 1 / len(hunt_state.reduced) if is_late(budget) else _TO_BISECT.part
        with budget.lend(replace(_TO_BISECT, part=part)) as share:
            bisected = run_bug(hunt_state.reduced[0], hunted, folder, options, share, on_progress)
        if bisected is None:
            stopped = {"stopped_because": "the hunt was interrupted", "exit_status": ExitStatus.INTERRUPTED}
            return save_hunt(result.model_copy(update=stopped))


def _without_own_traffic(scenario: Scenario) -> tuple[Scenario, list[str]]:
    """Return the scenario without its ladder, workload and expected results, since a hunt chooses its own traffic.

    Also return notes that tell the user what is ignored. If the ladder is over a setting of the server, the server
    keeps the ladder's last value.
    """
    _require_huntable(scenario)
    axis, server, notes = scenario.axis, scenario.server, []
    if axis and axes.needs_boot(axis):
        server = axes.point_at(scenario, axes.fixed_rungs(scenario)[-1]).server
        notes.append(f"a hunt has no ladder, so {axis} has the last value that the scenario lists")
    elif axis or scenario.workload != Workload():
        notes.append("a hunt chooses its own traffic, so the scenario's ladder and workload are not used")
    if request_keys := sorted(scenario.request.model_fields_set):
        notes.append(f"the scenario's request sets {', '.join(request_keys)}, so the hunt varies only the rest")
    resets = {"ladder": {}, "scan": False, "workload": Workload(), "expect": (), "look_for": None, "hunt": None}
    if scenario.known is True:  # `known: true` refers to `look_for`, which is removed here
        resets["known"] = scenario.known_bugs
    return scenario.model_copy(update={"server": server, **resets}), notes


def _require_huntable(scenario: Scenario) -> None:
    """Raise UsageError if a scenario asks for something that a hunt can neither do nor leave out."""
    if scenario.checks.control or scenario.checks.script:
        raise UsageError(
            "a hunt has no script and no control; checks.consistent compares every probe without one",
            cure="remove that check",
        )
    for name in axes.varied(scenario):
        if name != scenario.axis and not axes.needs_boot(name):
            raise UsageError(f"a hunt's matrix varies the server, and {name} is a setting of the traffic")
    if scenario.axis == versions.AXIS and versions.is_range(scenario.ladder[versions.AXIS][0]):
        raise UsageError(
            "a hunt runs one build, and this ladder has a range of them", cure="name one with --set vllm=COMMIT"
        )


def _seed_for(folder: Path, seed: int | None) -> int:
    """Return the hunt's seed: that of the hunt already in `folder`, or else `seed`, or else a random one.

    Raises UsageError if the folder holds an ordinary run, or a hunt with a seed other than the one asked for.
    """
    first_event = next(journal.each_event(folder), None)
    if isinstance(first_event, events.Started):
        if not isinstance(first_event.doing, Hunting):
            raise UsageError(f"{folder} holds a run, and no hunt", cure="change --out")
        if seed not in {None, first_event.doing.seed}:
            raise UsageError(
                f"the hunt in {folder} has the seed {first_event.doing.seed}, and cannot go on with another"
            )
        return first_event.doing.seed
    return random.SystemRandom().randrange(10**6) if seed is None else seed


def _compared_with_history(
    finds: Sequence[Find], scenario: dict[str, Any], known_patterns: Sequence[FailurePattern], earlier: Sequence[Hunt]
) -> list[Find]:
    """Return the finds with `known` and `met_before` filled in.

    A find is known if it is the bug that one of the scenario's `known_patterns` stands for. It was met before if one of
    the `earlier` hunts, which are oldest first, found the same bug.
    """

    def has_same_known(hunt: Hunt) -> bool:
        return (scenario_in(hunt.folder) or scenario).get("known") == scenario.get("known")

    # The nights since the scenario's `known` was last edited, oldest first.
    since_written = list(takewhile(has_same_known, reversed(earlier)))[::-1]
    known_numbers = known.known_finds(finds, known_patterns, since_written)
    earlier_finds = [find for hunt in earlier for find in hunt.finds if find.fate != Fate.REPEAT]
    met_before_numbers = {find.number for find in finds if any(known.is_one_bug(each, find) for each in earlier_finds)}
    return [
        each.model_copy(update={"known": each.number in known_numbers, "met_before": each.number in met_before_numbers})
        for each in finds
    ]


def _result(
    runner: Runner,
    folder: Path,
    hunter: Hunter,
    hunt_state: HuntState,
    seed: int,
    known_patterns: Sequence[FailurePattern],
    earlier: Sequence[Hunt] | None,
) -> Hunt:
    """Return the hunt as it stands, with its secrets masked. Its boots and time include those of its bugs' runs."""
    state, ended = runner.state, runner.state.ended or events.Ended()
    finds = list(hunt_state.finds.values())
    if earlier is not None:
        finds = _compared_with_history(finds, state.started.scenario, known_patterns, earlier)
    coverage = [hunter.coverage(variant) for variant in range(len(hunt_state.variants))]
    verdicts = of_hunt(finds, coverage, gave_up=bool(ended.reason and not ended.at_limit))
    hunt = Hunt(
        scenario=state.started.scenario["name"],
        seed=seed,
        started=state.started.time,
        requests=hunt_state.requests,
        boots=len(state.boots) + sum(find.boots for find in finds),
        wall_seconds=round(state.elapsed + sum(find.seconds for find in finds), 1),
        vllm=next((boot.resolved["vllm"] for boot in state.boots.values() if "vllm" in boot.resolved), None),
        # A find's scenario and reduction serve only to start the bug's own run.
        finds=[find.model_copy(update={"scenario": None, "reduction": None}) for find in finds],
        coverage=coverage,
        notes=state.notes,
        stopped_because=ended.reason,
        skipped=ended.skipped,
        exit_status=exit_status(verdicts, interrupted=ended.interrupted),
        folder=folder,
    )
    return Hunt.model_validate(runner.redactor.data(hunt.model_dump(mode="json")) | {"folder": folder})
