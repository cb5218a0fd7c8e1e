"""The files of a node: whether it has those of the head, and taking in those that crashladder made."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import tarfile
import tempfile
from pathlib import Path

_MIB = 2**20


def missing(paths: list[str]) -> list[str]:
    """Return those of the paths that do not exist, or that this user may not reach."""
    return [path for path in paths if not os.access(path, os.F_OK)]


def fingerprints(folder: str, names: list[str]) -> list[str | None]:
    """Return the size of each file in a folder with a hash of its middle MiB, or None for one that cannot be read."""
    return [_fingerprint(Path(folder, name)) for name in names]


def make_folders(paths: list[str]) -> None:
    """Make these folders, where they do not exist yet."""
    for path in paths:
        Path(path).mkdir(parents=True, exist_ok=True)


def pack(folder: Path) -> str:
    """Return a folder as text for `unpack`. Its links stay links."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(folder, ".")
    return base64.b64encode(archive.getvalue()).decode()


def unpack(path: str, packed: str) -> None:
    """Create the folder `path` from `packed`, a tar archive in base64 that `pack` made on another node.

    It is unpacked beside its place and then renamed, so that no other run sees it half made.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        made = Path(scratch, "made")
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(packed))) as tar:
            tar.extraction_filter = lambda member, _: member  # a newer Python would refuse links to absolute paths
            for member in tar:
                member.uid, member.gid = os.geteuid(), os.getegid()  # or root would give it to the head's user
            tar.extractall(made, numeric_owner=True)
        made.chmod(0o755)
        try:
            made.rename(target)
        except OSError:
            if not target.is_dir():  # if it is, another run was faster
                raise


def _fingerprint(file: Path) -> str | None:
    """Return a file's size and a hash of its middle MiB, which is all of a small one. Weights are too big to hash."""
    try:
        with file.open("rb") as opened:
            size = os.fstat(opened.fileno()).st_size
            opened.seek(size // (2 * _MIB) * _MIB)
            return f"{size} {hashlib.sha256(opened.read(_MIB)).hexdigest()}"
    except OSError:
        return None
