"""Chooses the scenario files of a suite, by path, tag and shard."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.base.errors import UsageError
from harness.base.folders import slug
from harness.base.text import unknown
from harness.commands.suite.ending import Ending
from harness.journal import journal
from harness.scenario import examples, extends
from harness.scenario.load import default_variables, load_scenario
from harness.scenario.schema import Scenario


@dataclass(frozen=True)
class SuiteFile:
    """One scenario file of a suite."""

    name: str  # the scenario's, or the file's if it could not be loaded
    folder: str  # its run folder's name
    scenario: Scenario | None
    error: str = ""  # why it could not be loaded

    @property
    def hunts(self) -> bool:
        return bool(self.scenario and self.scenario.hunt)


def parse_shard(text: str) -> tuple[int, int]:
    """Parse `I/N` into (I, N). Raises ValueError."""
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(match[1]), int(match[2])


def select(
    paths: Sequence[Path], settings: Mapping[str, Any], tags: Sequence[str], skip: Sequence[str], shard: tuple[int, int]
) -> list[SuiteFile]:
    """Return this shard's files that have one of `tags` and none of `skip`.

    A file that cannot be loaded has no known tags. It is always kept, so that its error is reported.
    """
    found = {os.path.realpath(file): file for path in paths for file in _yaml_files(path)}
    if not found:
        raise UsageError(f"there is no .yaml or .yml file in {', '.join(map(str, paths))}")
    bases = {
        os.path.realpath(base) for file in found.values() for base in extends.mere_bases(file, default_variables())
    }
    files: list[SuiteFile] = []
    for path in (file for real, file in found.items() if real not in bases or file in paths):
        files.append(_load(path, settings, taken={file.folder.lower() for file in files}))

    known = {tag for file in files if file.scenario for tag in file.scenario.tags}
    if (misspelt := [tag for tag in tags if tag not in known]) and all(file.scenario for file in files):
        raise UsageError(unknown("tag", misspelt[0], sorted(known)) if known else "no scenario here has tags")

    def is_wanted(file: SuiteFile) -> bool:
        if file.scenario is None:
            return True
        own = set(file.scenario.tags)
        return own.isdisjoint(skip) and not (tags and own.isdisjoint(tags))

    if not any(map(is_wanted, files)):
        raise UsageError("those tags leave no scenario to run")
    # Shards go by a file's position, so that machines agree even if one of them cannot load it.
    return list(filter(is_wanted, files[shard[0] - 1 :: shard[1]]))


def _load(path: Path, settings: Mapping[str, Any], taken: set[str]) -> SuiteFile:
    """Load a scenario file, and give it a run folder whose name is not in `taken`."""
    try:
        scenario, error = load_scenario(path, settings), ""
    except Exception as refusal:  # even a bug of ours that one file meets must not stop the others
        scenario, error = None, Ending.of(refusal).trouble
    stem = slug(scenario.name if scenario else path.stem)
    suffix = next(each for each in ("", *(f"-{n + 2}" for n in range(len(taken)))) if stem.lower() + each not in taken)
    if scenario and suffix:  # history is kept by name, so two scenarios must not share one
        scenario = scenario.model_copy(update={"name": scenario.name + suffix})
    return SuiteFile(scenario.name if scenario else path.stem, stem + suffix, scenario, error)


def _yaml_files(path: Path) -> Iterator[Path]:
    """Yield the scenario files at or under a path, without hidden files and run folders."""
    if not os.path.isdir(path):  # noqa: PTH112 (no error where it may not be looked at)
        yield path if os.path.lexists(path) else examples.shipped().get(str(path), path)
        return
    for folder, inner, names in os.walk(path):
        is_run = journal.NAME in names  # its scenario.yaml is a saved copy, not a scenario to run
        inner[:] = [] if is_run else sorted(name for name in inner if not name.startswith("."))
        for name in [] if is_run else sorted(names):
            is_pipe = stat.S_ISFIFO(os.lstat(Path(folder, name)).st_mode)  # opening one would wait for a writer
            if name.lower().endswith((".yaml", ".yml")) and not name.startswith(".") and not is_pipe:
                yield Path(folder, name)
