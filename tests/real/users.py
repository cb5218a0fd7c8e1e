"""Runs commands as a user who is not root, without changing who may read what on this machine.

Python, the tests' folder and the engine's socket may lie in folders that only root can enter. In a mount namespace
of the command's own, an empty folder covers each of those, and only the paths that the command needs are put back.
"""

import os
import shlex
import stat
from pathlib import Path

USER = 54321  # and its group; it needs no account


def as_user(paths, stage):
    """Return the words that run a command as USER, who can reach `paths`. `stage` is an empty folder to work in."""
    paths = {Path(form) for path in paths for form in (path, os.path.realpath(path))}
    covered = {path: closed for path in paths if (closed := _outermost_closed(path))}
    needed = sorted(path for path in covered if not any(parent in covered for parent in path.parents))
    lines = [["mount", "-t", "tmpfs", "-o", "mode=755", "stage", stage]]
    for number, closed in enumerate(sorted(set(covered.values()))):
        cover = Path(stage, str(number))
        for path in (path for path in needed if covered[path] == closed):
            place = cover / path.relative_to(closed)
            lines += [["mkdir", "-p", place.parent], ["mkdir" if path.is_dir() else "touch", place]]
            lines.append(["mount", "--bind", path, place])
        lines.append(["mount", "--rbind", cover, closed])
    script = "; ".join(
        ["set -e", "umask 022", *(shlex.join(map(str, line)) for line in lines), 'cd "$PWD"', 'exec "$@"']
    )
    drop = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--inh-caps=-all"]
    return ["unshare", "--mount", "--propagation=private", "sh", "-c", script, "sh", *drop]


def _outermost_closed(path):
    return next((folder for folder in reversed(path.parents) if not folder.stat().st_mode & stat.S_IXOTH), None)
