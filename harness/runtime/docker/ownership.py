"""Hands the files that a container wrote to the user who started it, so that this user can change and delete them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

# Run as the container's own user, on that user's files alone. Root gives them away. Any other user cannot, and still
# needs them for the next boot, so it opens its folders to the group. $0 is the new owner, as USER:GROUP.
_SCRIPT = """
if [ "$(id -u)" = 0 ]; then find "$@" -xdev -user 0 -exec chown -h "$0" {} +
else find "$@" -xdev -type d -user "$(id -u)" -exec chgrp "${0#*:}" {} + -exec chmod g+rwx {} +
fi
"""


class Written(BaseModel, frozen=True):
    """The cache folders that a container may write to. It is kept in a label, so a later run can read it."""

    folders: tuple[Path, ...] = ()
    kept: frozenset[Path] = frozenset()  # what others owned in them before the container started

    @classmethod
    def before_start(cls, own: Sequence[Path], users: Sequence[Path]) -> "Written":
        """Record the folders that a container will be able to write to, so that its files can be handed over later.

        `own` are crashladder's folders, and `users` are the user's. What others own in the user's folders already is
        noted in `kept`, and stays theirs. If crashladder runs as root, nothing needs handing over.
        """
        if os.geteuid() == 0:
            return cls()
        return cls(
            folders=(*own, *users), kept=frozenset(path for folder in users for path in _owned_by_others(folder))
        )

    def options(self, image: str, user: str, *, rootless: bool) -> dict[str, Any] | None:
        """Return the Docker SDK's options for a container that lets this user change and delete what another one wrote.

        Return None if the folders have no new file of another owner. `user` is the container user that wrote them. In a
        `rootless` engine, this user is root inside a container, so the files are given to root there.
        """
        paths = [path for folder in self.folders for path in _owned_by_others(folder) if path not in self.kept]
        if not paths:
            return None
        owner, group = (0, 0) if rootless else (os.geteuid(), os.getegid())
        mounted = [folder for folder in self.folders if any(path.is_relative_to(folder) for path in paths)]
        # The folders are mounted under /handed. The script gets the new owner and the paths there. As root it gives the
        # files to that owner, and as any other user it opens their folders to the owner's group, which it must be in.
        return {
            "image": image,
            "user": user or "0",
            "group_add": [str(group)],
            "entrypoint": ["sh", "-c", _SCRIPT, f"{owner}:{group}"],
            "command": [f"/handed{path}" for path in paths],
            "volumes": [f"{folder}:/handed{folder}:rw" for folder in dict.fromkeys(mounted)],
            "environment": {"NVIDIA_VISIBLE_DEVICES": "void"},
            "network_mode": "none",
        }


def _owned_by_others(path: Path) -> Iterator[Path]:
    """Yield the files and folders of other users, at `path` or below it, that lie directly in a folder of this user's.

    What is inside another user's folder is not listed.
    """
    with suppress(OSError):
        if path.stat().st_uid == os.geteuid():
            yield from _owned_by_others_inside(path)
        elif path.parent.stat().st_uid == os.geteuid() and not path.is_symlink():
            yield path


def _owned_by_others_inside(folder: Path) -> Iterator[Path]:
    """Yield what other users own in a folder. Go down into this user's subfolders only, and follow no link."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # a live server has renamed it
                if entry.stat(follow_symlinks=False).st_uid != os.geteuid():
                    yield Path(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    yield from _owned_by_others_inside(Path(entry.path))
