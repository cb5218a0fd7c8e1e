"""The images and containers of a node, through its `docker` program. Each function may raise SupervisorError."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from typing import Any

from .errors import SupervisorError, output_of
from .member import RELEASE_SECONDS

LABEL = "crashladder.boot"  # holds a boot's mark
_INSPECT_SECONDS = 5  # the member's watch waits for this


def describe_image(names: list[str]) -> dict[str, Any]:
    """Return what Docker says of an image. If it is here under none of these names, pull it by the last."""
    for name in names:
        with suppress(SupervisorError):
            return _inspect_image(name)
    output_of(["docker", "pull", "--quiet", "--", names[-1]])
    return _inspect_image(names[-1])


def main_pid(container: str) -> int | None:
    """Return the pid on this host of a container's first process, or None unless it is running."""
    with suppress(SupervisorError, ValueError):
        return int(output_of(["docker", "inspect", "--format", "{{.State.Pid}}", container], _INSPECT_SECONDS)) or None
    return None


def remove(mark: str) -> bool:
    """Remove the containers of a boot, and wait until they are gone. Return True if there were any."""
    deadline = time.monotonic() + RELEASE_SECONDS
    left = found = _labelled(mark)
    while left:
        if time.monotonic() > deadline:
            raise SupervisorError(f"the container {left[0]} cannot be removed")
        try:
            output_of(["docker", "rm", "--force", *left])
        except SupervisorError:  # something else may be removing it
            time.sleep(0.2)
        left = _labelled(mark)
    return bool(found)


def _labelled(mark: str) -> list[str]:
    """Return the ids of the containers that carry a boot's mark."""
    return output_of(["docker", "ps", "--all", "--quiet", "--filter", f"label={LABEL}={mark}"]).split()


def _inspect_image(name: str) -> dict[str, Any]:
    printed = output_of(["docker", "image", "inspect", "--", name])
    try:
        return dict(json.loads(printed)[0])
    except (ValueError, LookupError):
        raise SupervisorError("its docker did not describe the image") from None
