"""Makes a new scenario out of one point of another, as for a smaller case or a hunt's bug, and room for its run."""

import shutil
from pathlib import Path
from typing import Any

from harness.base import folders
from harness.journal import journal
from harness.public.files import FILES
from harness.records.followups import TRIALS
from harness.runner.runner import redactor_for
from harness.scenario.load import to_yaml
from harness.scenario.schema import Point, Scenario


def scenario_for(point: Point, old: Scenario, name: str, *, least_repeats: int, **fields: Any) -> Scenario:
    """Return a scenario that sends one point.

    It keeps the old scenario's issue, needs, timeouts, `fresh` and `look_for`, unless `fields` gives others.
    """
    kept = {key: getattr(old, key) for key in ("issue", "needs", "timeouts", "fresh", "look_for")}
    return Scenario(name=name, repeats=max(old.repeats, least_repeats), **(kept | fields), **dict(point))


def move_other_run_aside(folder: Path, scenario: Scenario) -> bool:
    """Make `folder` ready for a run of `scenario`. If it holds a run of another one, move that into `trials`.

    Return True if a run was moved.
    """
    saved_journal, saved = folder / journal.NAME, folder / "scenario.yaml"
    if not (saved_journal.is_file() and saved_journal.stat().st_size):
        return False
    if saved.is_file() and saved.read_bytes() == to_yaml(scenario, redactor_for(scenario)).encode():
        return False
    new_home = folders.new("run", folder / TRIALS)
    for name in (journal.NAME, *FILES, "shrunk.jsonl"):
        if (folder / name).exists():
            shutil.move(folder / name, new_home)
    return True
