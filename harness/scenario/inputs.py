"""The files whose content is part of a scenario."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.scenario.demand import servers
from harness.scenario.schema import Scenario


def files_of(scenario: Scenario) -> list[str]:
    return [file for server in servers(scenario) for file in server.patch]


def hashes(files: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each that can be read."""
    found = {}
    for file in dict.fromkeys(files):
        with suppress(OSError), Path(file).open("rb") as opened:
            found[file] = hashlib.file_digest(opened, "sha256").hexdigest()
    return found
