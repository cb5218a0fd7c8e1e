"""The source of one release of vLLM, as text. It is never imported or run."""

import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

from harness.base.errors import UsageError

_WANTED_PATHS = re.compile(r"vllm/.*\.py|tests/utils\.py|\.buildkite/(?:scripts/[^/]+|release-pipeline\.yaml)|PKG-INFO")


@dataclass(frozen=True)
class Source:
    release: str
    files: dict[str, str]  # by their path from the top folder

    @classmethod
    def at(cls, place: Path, release: str | None = None) -> "Source":
        """Read vLLM's source from an archive or a folder. Raise UsageError if it is not vLLM's, or of no known release.

        The version in its PKG-INFO wins over `release`, which is needed only for a checkout, since that has none.
        """
        files = _of_folder(place) if place.is_dir() else _of_archive(place)
        if "vllm/engine/arg_utils.py" not in files:
            raise UsageError(f"{place} does not hold vLLM's source")
        if stated := re.search(r"(?m)^Version: ([\d.]+(?:post\d+)?)(?:\+\w+)?$", files.get("PKG-INFO", "")):
            release = stated[1]
        if not release:
            raise UsageError(f"{place} does not say which release it is", cure="give that too")
        return cls(release, files)

    def matching(self, paths: str) -> list[str]:
        """Return the text of each file whose whole path matches a pattern."""
        return [text for path, text in sorted(self.files.items()) if re.fullmatch(paths, path)]

    def found(self, pattern: str, paths: str = r"vllm/.*") -> list[str]:
        """Return each match of a pattern, or of its group, in those files."""
        return [match for text in self.matching(paths) for match in re.findall(pattern, text)]


def _of_folder(folder: Path) -> dict[str, str]:
    paths = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return {path: (folder / path).read_text(errors="replace") for path in paths if _WANTED_PATHS.fullmatch(path)}


def _of_archive(archive: Path) -> dict[str, str]:
    """Return, by path, the text of each file in a source archive that facts are read from.

    Raise UsageError if it is damaged.
    """
    files = {}
    try:
        with tarfile.open(archive) as opened:
            for member in opened:
                path = member.name.partition("/")[2]  # without the archive's top folder
                if member.isfile() and _WANTED_PATHS.fullmatch(path) and (file := opened.extractfile(member)):
                    files[path] = file.read().decode(errors="replace")
    except (OSError, EOFError, tarfile.TarError) as error:
        raise UsageError(f"cannot read {archive}: {error}") from None
    return files
