"""Reads vLLM's history with git: from the user's checkout, which is never changed, or from a clone in the cache."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from harness.base.errors import OutOfReachError, UntestableError
from harness.base.files import cache_root, made_once, short_hash
from harness.base.terms import Say
from harness.builds.mirrors import Mirrors
from harness.scenario import versions

KIND = "clones"  # their folder in the cache
_CURE = "name a checkout with --checkout, or with vllm.checkout in the site file"
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


class Repository:
    def __init__(self, mirrors: Mirrors) -> None:
        self._checkout, self._remote = mirrors.checkout, mirrors.repository
        self._identity = [self._remote, os.geteuid()]  # git refuses a clone of another user's
        self._is_current = False

    @property
    def folder(self) -> Path:
        return Path(self._checkout) if self._checkout else cache_root() / KIND / short_hash(self._identity)

    def releases(self) -> list[str]:
        """Return each release that has a tag, without release candidates. Nothing is cloned for this."""
        try:
            listed = _git(None, "ls-remote", "--tags", "--refs", "--", self._checkout or self._remote).decode()
        except UntestableError as error:
            raise OutOfReachError(f"cannot list vLLM's releases: {error}", cure=_CURE) from None
        names = (line.rpartition("refs/tags/v")[2] for line in listed.splitlines())
        return [name for name in names if versions.is_release(name) and "rc" not in name]

    def commit(self, name: str, say: Say) -> str:
        """Return the full commit hash of a release, a short commit or a branch. Raises UntestableError.

        crashladder's own clone is fetched first, unless the name cannot move and is there already.
        """
        is_release = versions.is_release(name)
        revision = f"v{name}" if is_release else name
        cannot_move = is_release or versions.is_commit(name)
        if not (cannot_move and self.has(revision)):
            self._update(say)
        if full_hash := self.has(revision):
            return full_hash
        if self._checkout:
            self._read("rev-parse", "--git-dir")  # raises a better error if the folder is no repository
            raise UntestableError(
                f"{self.folder} has no commit {revision}", cure="correct it, or `git fetch --tags` there"
            )
        raise UntestableError(f"{self._remote} has no commit {revision}")

    def has(self, revision: str) -> str | None:
        """Return the full commit hash of a revision, or None if the local repository lacks it. Nothing is fetched."""
        with suppress(UntestableError):
            return self._read("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        return None

    def first_parents(self, old: str, new: str) -> list[str]:
        """Return the commits that lead to `new` along first parents, oldest first. Raises UntestableError.

        The list starts with the last of them that is in the history of `old` too, which is normally `old` itself. If
        `new` is in that history, it is the only one.
        """
        lines = self._read("rev-list", "--first-parent", "--parents", "--reverse", f"{old}..{new}").splitlines()
        if not lines:
            return [new]
        _oldest, *parents = lines[0].split()  # each line has a commit, and then its parents
        if not parents:
            raise UntestableError(
                f"{self.folder} has no history between them", cure="if it is shallow, `git fetch --unshallow`"
            )
        return [parents[0], *(line.split()[0] for line in lines)]

    def before(self, commit: str, count: int) -> list[str]:
        """Return so many commits before one, by first parent, the nearest first."""
        return self._read("rev-list", "--first-parent", "--skip=1", f"--max-count={count}", commit).split()

    def subject(self, commit: str) -> str | None:
        """Return a commit's subject, or None if the commit is not here."""
        with suppress(UntestableError):
            return self._read("log", "-1", "--no-show-signature", "--format=%s", commit, "--").strip()
        return None

    def changes(self, old: str, new: str) -> dict[str, str]:
        """Return each path that differs between two commits, with git's letter for how: A, D, M or T."""
        fields = self._read("diff-tree", "-r", "-z", "--no-renames", "--name-status", old, new).split("\0")
        return dict(zip(fields[1::2], fields[::2], strict=False))

    def content(self, commit: str, path: str) -> bytes:
        return _git(self.folder, "cat-file", "blob", f"{commit}:{path}")

    def _read(self, *words: str) -> str:
        return _git(self.folder, *words).decode(errors="replace")

    def _update(self, say: Say) -> None:
        """Clone vLLM into the cache, or fetch into that clone, at most once. The user's own checkout is never fetched.

        The clone has only the history, and git downloads a file when it is first read. Raises OutOfReachError.
        """
        if self._checkout or self._is_current:
            return

        def clone(folder: Path) -> None:
            _git(None, "clone", "--quiet", "--bare", "--filter=blob:none", "--", self._remote, str(folder))

        say(f"fetching the history of {self._remote}")
        try:
            clone_folder = made_once(KIND, self._identity, clone)  # clones only if the cache has no clone yet
            with FileLock(clone_folder / "crashladder.lock"):
                self._read("fetch", "--quiet", "--force", "--tags", "origin", "refs/heads/*:refs/heads/*")
        except UntestableError as error:
            raise OutOfReachError(f"cannot fetch {self._remote}: {error}", cure=_CURE) from None
        self.folder.touch()  # its time says when it was last used
        self._is_current = True


def _git(folder: Path | None, *words: str) -> bytes:
    """Run git, in the repository at `folder` if one is given, and return its output. Raises UntestableError."""
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    # A folder that is no repository must not be taken for the one that it lies in.
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_CEILING_DIRECTORIES": str(folder.resolve().parent) if folder else ""}
    command = ["git", *(["-C", str(folder)] if folder else []), *words]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError:
        raise UntestableError("this needs git, which is not installed") from None
    if done.returncode:
        first_error_line = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UntestableError(f"git{f' in {folder}' if folder else ''}: {first_error_line.removeprefix('fatal: ')}")
    return done.stdout
