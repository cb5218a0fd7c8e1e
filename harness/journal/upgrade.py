"""Turns a line of an old journal into today's format, so that no other code knows an old one.

Each line says its format, because a resumed run has old lines and then new ones. A line that does not is of format 1.

To change what is saved, change the type in `records/`, and add a step here that changes an old line to match. A new
field with a default needs no step. `tests/released/test_upgrade.py` shows that the steps lose nothing.
"""

import re
import shlex
from collections.abc import Callable
from itertools import pairwise, takewhile
from typing import Any

from harness.records.events import FORMAT

Line = dict[str, Any]  # a line of a journal as JSON, before it is checked
Step = Callable[[Line, Line], None]  # changes a line in place. It is also given the journal's first line, upgraded

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class NewerFormatError(Exception):
    """A later release of crashladder wrote this line."""


def upgrade(line: Line, first: Line) -> None:
    """Bring a line to today's format, in place. `first` is the first line of its journal.

    Raises NewerFormatError. A damaged line may raise ValueError, LookupError, TypeError or AttributeError.
    """
    saved = line.get("format", 1)
    if saved > FORMAT:
        raise NewerFormatError(f"has format {saved}; upgrade crashladder to read it")
    for older in range(saved, FORMAT):
        for step in _STEPS[older]:
            step(line, first)
    line["format"] = FORMAT


def _name_the_follow_up(line: Line, _first: Line) -> None:
    """A probe's follow-up was called `aside`, and its sequence `trial`."""
    if probe := line.get("step"):
        _rename(probe, "aside", "followup")
        _rename(probe, "trial", "sequence")


def _read_the_shell_line(line: Line, first: Line) -> None:
    """The first release saved a launch only as a shell line."""
    if line["event"] != "launched" or line.get("launch_data") or first["runtime"] == "attached":
        return
    words = shlex.split(line["launch"])
    launch = _docker_launch(words) if first["runtime"] == "docker" else _plain_launch(words)
    line["launch_data"] = launch | {"port": words[-1].rpartition(" ")[2]}


def _plain_launch(words: list[str]) -> dict[str, Any]:
    variables = list(takewhile(_ASSIGNMENT.match, words))
    return {"command": words[len(variables) :], "env": _variables(variables)}


def _docker_launch(words: list[str]) -> dict[str, Any]:
    """Read `docker run OPTIONS --entrypoint PROGRAM IMAGE ARGUMENTS`."""
    end = words.index("--entrypoint")
    starts = [place for place in range(2, end + 1) if words[place].startswith("-")]
    options = [words[start:after] for start, after in pairwise(starts)]
    program, image, *arguments = words[end + 1 :]
    return {
        "command": [program, *arguments],
        "env": _variables([option[1] for option in options if option[0] == "-e"]),
        "image": image,
        "options": [option for option in options if option[0] != "-e"],
    }


def _variables(words: list[str]) -> dict[str, str | None]:
    """Read words such as `NAME=value`. A name alone passes on the caller's value, and is saved as None."""
    return {name: value if equals else None for name, equals, value in (word.partition("=") for word in words)}


def _rename(fields: dict[str, Any], old: str, new: str) -> None:
    if old in fields:
        fields[new] = fields.pop(old)


# For each old format, the steps that lead to the next one, in order.
_STEPS: dict[int, list[Step]] = {
    1: [
        _name_the_follow_up,
        _read_the_shell_line,
    ],
}
