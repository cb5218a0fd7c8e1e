"""Chooses the scenario files of a suite, by path, tag and shard."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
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
    tags: Sequence[str] | None = None  # if they are known

    @property
    def hunts(self) -> bool:
        return bool(self.scenario and self.scenario.hunt)


def parse_shard(text: str) -> tuple[int, int]:
    """Parse `I/N` into (I, N). Raises ValueError."""
    match = re.fullmatch(r"(?P<number>\d+)/(?P<shards>\d+)", text.strip())
    if not match or not 1 <= int(match["number"]) <= int(match["shards"]):
        raise ValueError(f"expected I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(match["number"]), int(match["shards"])


def select(
    paths: Sequence[Path], settings: Mapping[str, Any], tags: Sequence[str], skip: Sequence[str], shard: tuple[int, int]
) -> list[SuiteFile]:
    """Load the scenario files under `paths`, and return those of this shard that have one of `tags` and none of `skip`.

    With no `tags`, any will do. `shard` is (I, N): every N-th file, starting with the I-th. A file that cannot be
    loaded even without the `settings` has no known tags. It is always kept, so that its error is reported.
    """
    files: list[SuiteFile] = []
    for path in _scenario_paths(paths):
        files.append(_load(path, settings, taken={file.folder.lower() for file in files}))
    _require_known_tags(files, tags)

    def is_wanted(file: SuiteFile) -> bool:
        if file.tags is None:
            return True
        its_tags = set(file.tags)
        return its_tags.isdisjoint(skip) and not (tags and its_tags.isdisjoint(tags))

    if not any(map(is_wanted, files)):
        raise UsageError("those tags leave no scenario to run")
    # Shards go by a file's position, so that machines agree even if one of them cannot load it.
    number, shards = shard
    return list(filter(is_wanted, files[number - 1 :: shards]))


def _scenario_paths(paths: Sequence[Path]) -> list[Path]:
    """Return each YAML file at or under the paths, once.

    A file that other files extend, and that tests nothing by itself, is left out unless it is one of `paths`.
    """
    by_real_path = {os.path.realpath(file): file for path in paths for file in _yaml_files(path)}
    if not by_real_path:
        raise UsageError(f"there is no .yaml or .yml file in {', '.join(map(str, paths))}")
    bases: set[str] = set()
    for file in by_real_path.values():
        bases.update(map(os.path.realpath, extends.mere_bases(file, default_variables())))
    return [file for real_path, file in by_real_path.items() if real_path not in bases or file in paths]


def _require_known_tags(files: Sequence[SuiteFile], tags: Sequence[str]) -> None:
    """Raise UsageError for a tag that no scenario has, unless a file that could not be loaded may have it."""
    known: set[str] = set()
    for file in files:
        if file.tags is None:
            return
        known.update(file.tags)
    for tag in tags:
        if tag not in known:
            raise UsageError(unknown("tag", tag, sorted(known)) if known else "no scenario here has tags")


def _load(path: Path, settings: Mapping[str, Any], taken: set[str]) -> SuiteFile:
    """Load a scenario file, and give it a run folder whose name is not in `taken`, by adding -2, -3 and so on.

    If it cannot be loaded, the result has the error in place of a scenario.
    """
    try:
        scenario, error = load_scenario(path, settings), ""
    except Exception as refusal:  # even a bug of ours that one file meets must not stop the others
        scenario, error = None, Ending.of(refusal).trouble
    stem = slug(scenario.name if scenario else path.stem)
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    suffix = next(candidate for candidate in suffixes if stem.lower() + candidate not in taken)
    if scenario and suffix:  # history is kept by name, so two scenarios must not share one
        scenario = scenario.model_copy(update={"name": scenario.name + suffix})
    tags = scenario.tags if scenario else _own_tags(path, settings)
    return SuiteFile(scenario.name if scenario else path.stem, stem + suffix, scenario, error, tags)


def _own_tags(path: Path, settings: Mapping[str, Any]) -> Sequence[str] | None:
    """Return the tags of a file that only the suite's `settings` spoil, since those may be meant for other files."""
    with suppress(Exception):  # its error has been kept already
        return load_scenario(path, {name: value for name, value in settings.items() if name == "tags"}).tags
    return None


def _yaml_files(path: Path) -> Iterator[Path]:
    """Yield the scenario files at or under a path, without hidden files and run folders.

    A path that does not exist may be the name of a shipped example, whose file is then yielded.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (no error where it may not be looked at)
        yield path if os.path.lexists(path) else examples.shipped().get(str(path), path)
        return
    for folder, subfolders, names in os.walk(path):
        if journal.NAME in names:  # a run's scenario.yaml is a saved copy, not a scenario to run
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            is_pipe = stat.S_ISFIFO(os.lstat(Path(folder, name)).st_mode)  # opening one would wait for a writer
            if name.lower().endswith((".yaml", ".yml")) and not name.startswith(".") and not is_pipe:
                yield Path(folder, name)
