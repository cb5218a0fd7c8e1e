"""Says whether one commit's build can be made from another's, by changing Python files alone."""

import re

from harness.builds import wheels
from harness.builds.repository import Repository
from harness.builds.venvs import Venv

_PYTHON = re.compile(r"vllm/[^\n]+\.py")
_NOT_IN_A_WHEEL = re.compile(r"(?:docs|tests|examples|benchmarks|docker|\.buildkite|\.github)/.+|[^/]+\.md")
_MOST_FILES = 300  # a clone fetches each one by itself, so beyond this a wheel comes sooner


def changed_python(repository: Repository, base: str, commit: str) -> dict[str, str] | None:
    """Return the Python files of vLLM that differ between two commits, each with "A"dded, "D"eleted or "M"odified.

    Return None if the second commit needs a wheel of its own: something else that goes into a wheel differs, or too
    many files do. Docs, tests and the like are ignored.
    """
    changes = {
        path: how for path, how in repository.changes(base, commit).items() if not _NOT_IN_A_WHEEL.fullmatch(path)
    }
    # A path with ".." could lead out of the package when its file is written.
    only_python = all(_PYTHON.fullmatch(path) and how in "ADM" and "/../" not in path for path, how in changes.items())
    return changes if only_python and len(changes) <= _MOST_FILES else None


def files_to_lay(repository: Repository, base: Venv, commit: str) -> dict[str, bytes | None] | None:
    """Return the files that turn the installed build `base` into that of `commit`, or None if that cannot be done.

    Each path maps to its new content, or to None if it is to be deleted.
    """
    if (changes := changed_python(repository, base.build.key, commit)) is None:
        return None
    root = wheels.site_packages(base.folder)
    for path, how in changes.items():
        # Building a wheel replaces some Python files and leaves others out. Git's version will not do for those.
        installed = (root / path).read_bytes() if (root / path).is_file() else None
        in_git = None if how == "A" else repository.content(base.build.key, path)  # "A" is added, and "D" deleted
        if installed != in_git:
            return None
    return {path: None if how == "D" else repository.content(commit, path) for path, how in changes.items()}
