"""Whether a run folder still holds what was sent. If it does not, repeating it proves nothing."""

import json
from collections.abc import Iterator
from typing import Any

from harness.records.events import Started

MASKED = "a secret in the scenario's request was masked when the run was saved, so that request cannot be sent again"


def has_masked_request(started: Started) -> bool:
    """Return True if a saved run's request is not the one that it sent."""
    return started.masked_request


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Describe each setting that differs between two scenarios, given as data."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old is not None and new is None:
        yield f"{name} was removed"
    elif old is None and new is not None:
        yield f"{name} was added, as {json.dumps(new)}"
    elif old != new:
        yield f"{name}: {json.dumps(old)} is now {json.dumps(new)}"
