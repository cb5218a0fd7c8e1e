"""The files whose content is part of a scenario."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness.errors import ScenarioError
from harness.scenario import axes
from harness.scenario.demand import servers
from harness.scenario.schema import Scenario
from harness.scenario.traffic import BUILT_IN_TEXTS, Request, Workload, leaves
from harness.traffic.captured import read_captured
from harness.traffic.texts import source


def files_of(scenario: Scenario) -> list[str]:
    patches = [file for server in servers(scenario) for file in server.patch]
    sending = list(_leaves(scenario))
    read = (file for request, workload in sending for file in (request.text, workload.replay))
    words = (word for _, workload in sending for word in workload.script or ())
    scripts = [word for word in words if word.startswith("/") and "/bin/" not in word]  # not its interpreter
    return patches + [file for file in read if file and file not in BUILT_IN_TEXTS] + scripts


def require_readable(scenario: Scenario) -> None:
    """Raises ScenarioError, so that no boot is spent on a file that is missing or wrong."""
    sending = list(_leaves(scenario))
    try:
        for file in {request.text for request, _ in sending} - {None, *BUILT_IN_TEXTS}:
            if not source(str(file), 0).strip():
                raise ValueError(f"{file} has no text")
        for file, only in {(workload.replay, workload.only) for _, workload in sending if workload.replay}:
            if missing := set(only) - set(read_captured(file)):
                raise ValueError(f"{file} has no request on line {min(missing)}")
    except OSError as error:
        advice = "; text is synthetic, natural or a file" * any(
            request.text == error.filename for request, _ in sending
        )
        raise ScenarioError(f"{error.filename}: {error.strerror}{advice}") from None
    except ValueError as error:
        raise ScenarioError(str(error)) from None


def _leaves(scenario: Scenario) -> Iterator[tuple[Request, Workload]]:
    rungs = [{name: rung} for name, rungs in scenario.ladder.items() for rung in rungs if not isinstance(rung, int)]
    for variant in axes.variants(scenario):
        for rung in [each for each in rungs if axes.LONGEST not in each.values()] or [{}]:
            point = axes.point_at(scenario, variant | rung)
            yield from leaves(point.request, point.workload)


def hashes(files: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each that can be read."""
    found = {}
    for file in dict.fromkeys(files):
        with suppress(OSError), Path(file).open("rb") as opened:
            found[file] = hashlib.file_digest(opened, "sha256").hexdigest()
    return found
