"""Which scenarios a suite holds."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.base.errors import UsageError
from harness.base.folders import slug
from harness.base.text import unknown
from harness.records import journal
from harness.scenario import examples
from harness.scenario.load import load_scenario
from harness.scenario.schema import Scenario


@dataclass(frozen=True)
class SuiteFile:
    file: Path
    folder: str  # its run folder's name
    scenario: Scenario | None
    mistake: str = ""  # why it could not be loaded

    @property
    def name(self) -> str:
        return self.scenario.name if self.scenario else self.file.stem


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(match[1]), int(match[2])


def select(
    paths: Sequence[Path], settings: Mapping[str, Any], tags: Sequence[str], skip: Sequence[str], shard: tuple[int, int]
) -> list[SuiteFile]:
    """A file that cannot be loaded has no tags to go by, and stays in so that it is reported."""
    files = list({file.resolve(): file for path in paths for file in _files(path)}.values())
    if not files:
        raise UsageError(f"there is no .yaml or .yml file in {', '.join(map(str, paths))}")
    members: list[SuiteFile] = []
    for file in files:
        try:
            scenario, mistake = load_scenario(file, settings), ""
        except UsageError as error:
            scenario, mistake = None, str(error)
        stem, taken = slug(scenario.name if scenario else file.stem), {member.folder.lower() for member in members}
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(files) + 1))
        folder = next(name for name in names if name.lower() not in taken)
        if scenario and folder != stem:  # history goes by the name, and must not mix two of them up
            scenario = scenario.model_copy(update={"name": scenario.name + folder.removeprefix(stem)})
        members.append(SuiteFile(file, folder, scenario, mistake))

    known = {tag for member in members if member.scenario for tag in member.scenario.tags}
    if (strange := [tag for tag in tags if tag not in known]) and all(member.scenario for member in members):
        raise UsageError(unknown("tag", strange[0], sorted(known)) if known else "no scenario here has tags")

    def is_wanted(scenario: Scenario | None) -> bool:
        return not scenario or (
            not set(skip) & set(scenario.tags) and (not tags or bool(set(tags) & set(scenario.tags)))
        )

    if not any(is_wanted(member.scenario) for member in members):
        raise UsageError("those tags leave no scenario to run")
    # By the place of each file, so that machines agree even where one of them cannot load it.
    return [member for member in members[shard[0] - 1 :: shard[1]] if is_wanted(member.scenario)]


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path if path.exists() else examples.shipped().get(str(path), path)
        return
    for folder, inner, names in os.walk(path):
        is_run = journal.NAME in names  # its scenario.yaml is a record
        inner[:] = [] if is_run else sorted(name for name in inner if not name.startswith("."))
        for name in [] if is_run else sorted(names):
            if name.lower().endswith((".yaml", ".yml")) and not name.startswith("."):
                yield Path(folder, name)
