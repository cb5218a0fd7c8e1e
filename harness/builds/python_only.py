"""Says whether one commit's build can be made from another's, by changing Python files alone."""

import re

from harness.builds import wheels
from harness.builds.repository import Repository
from harness.builds.venvs import Venv

_PYTHON = re.compile(r"vllm/[^\n]+\.py")
_NOT_IN_A_WHEEL = re.compile(r"(?:docs|tests|examples|benchmarks|docker|\.buildkite|\.github)/.+|[^/]+\.md")
_MOST_FILES = 300  # a clone fetches each one by itself, so beyond this a wheel comes sooner


def changed_python(repository: Repository, base: str, commit: str) -> dict[str, str] | None:
    """Return how each Python file differs between two commits, or None if anything else of a build does."""
    changes = {
        path: how for path, how in repository.changes(base, commit).items() if not _NOT_IN_A_WHEEL.fullmatch(path)
    }
    is_python = all(_PYTHON.fullmatch(path) and how in "ADM" and "/../" not in path for path, how in changes.items())
    return changes if is_python and len(changes) <= _MOST_FILES else None


def files_to_lay(repository: Repository, base: Venv, commit: str) -> dict[str, bytes | None] | None:
    """Return the files that turn an installed build into that of a commit, or None if that cannot be done."""
    if (changes := changed_python(repository, base.build.key, commit)) is None:
        return None
    root = wheels.site_packages(base.folder)
    for path, how in changes.items():
        # Building a wheel replaces some Python files and leaves others out. Those are not as git has them.
        installed = (root / path).read_bytes() if (root / path).is_file() else None
        if installed != (None if how == "A" else repository.content(base.build.key, path)):
            return None
    return {path: None if how == "D" else repository.content(commit, path) for path, how in changes.items()}
