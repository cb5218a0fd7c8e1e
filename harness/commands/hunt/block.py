"""Runs a scenario that has a `hunt` block, within the block's limits and those of the command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from harness.base.errors import UsageError
from harness.commands.hunt.command import hunt_with
from harness.records.hunt import Hunt
from harness.runner.options import Options
from harness.runner.progress import Show
from harness.runs.past_runs import load_hunt
from harness.scenario.schema import Hunting, Scenario

_Amount = TypeVar("_Amount", int, float)
# A saved hunt's time leaves out the moments before its journal was opened. So one that ran out of time seems to have a
# little left, which is too little for a boot.
_UNCOUNTED_SECONDS = 3.0


def hunt_as_written(
    scenario: Scenario,
    options: Options,
    out: Path | None,
    *,
    resume: bool,
    on_progress: Show | None,
    earlier: Sequence[Hunt] | None = None,
) -> Hunt:
    """Run a hunt with the seed and the limits in the scenario's `hunt` block. The limits in `options` hold too.

    The block's limits are for the whole hunt in `out`, so what it has already spent is taken off them. That way a
    resumed suite does not repeat a finished hunt. `earlier` are the hunts of the nights before, oldest first.
    """
    block = scenario.hunt or Hunting()
    seconds_spent, boots_spent = _spent(out)
    if seconds_spent and block.max_time is not None and block.max_time - seconds_spent < _UNCOUNTED_SECONDS:
        seconds_spent = block.max_time  # what is left is too little for a boot
    limited = replace(
        options,
        max_time=_limit(options.max_time, block.max_time, seconds_spent),
        max_boots=_limit(options.max_boots, block.max_boots, boots_spent),
    )
    return hunt_with(scenario, limited, out, seed=block.seed, resume=resume, on_progress=on_progress, earlier=earlier)


def _spent(folder: Path | None) -> tuple[float, int]:
    """Return the seconds and the boots that the hunt in a folder has taken so far."""
    try:
        saved = folder and load_hunt(folder)
    except UsageError:
        saved = None
    return (saved.wall_seconds, saved.boots) if saved else (0.0, 0)


def _limit(command_limit: _Amount | None, block_limit: _Amount | None, spent: _Amount) -> _Amount | None:
    """Return the command line's limit, or what is left of the `hunt` block's, whichever is less. None is no limit."""
    if block_limit is None:
        return command_limit
    left = max(block_limit - spent, 0)
    return left if command_limit is None else min(left, command_limit)
