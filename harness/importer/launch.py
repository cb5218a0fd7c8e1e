"""The data that the readers of a paste fill in, and the marker for a value that the paste does not give."""

import re
from dataclasses import dataclass, field
from typing import Any

from harness.base.errors import UsageError

# These private-use characters are removed from every paste, so that its text cannot imitate a marker.
OPEN, CLOSE, DOLLAR = "\ue000", "\ue001", "\ue002"
UNRESOLVED = re.compile(rf"{OPEN}(\w*){CLOSE}")


def unresolved(name: str = "") -> str:
    """Return the marker for a variable that the paste does not set or, without a name, for a command's output."""
    return f"{OPEN}{name}{CLOSE}"


@dataclass
class PastedLaunch:
    """One launch of vLLM as found in a paste, with the notes for the user that were made while reading it."""

    line: int
    words: list[str] = field(default_factory=list)  # what follows `vllm serve`
    flags: dict[str, Any] = field(default_factory=dict)  # from a config file or a log; `words` override them
    env: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    container: dict[str, Any] = field(default_factory=dict)
    venv: str | None = None
    command: list[str] | None = None
    folder: str | None = None  # the working folder, after `cd`
    name: str | None = None  # of the container
    interactive: bool = False  # what is typed next goes to the container
    doubtful: bool = False  # it was found in a sentence or a comment
    untaken: bool = False  # it is in a branch that the script's defaults do not take
    logged: bool = False  # it was read from vLLM's log
    nodes: int = 1
    one_gpu_each: bool = False  # its launcher puts each GPU on a node of its own, as on the DGX Spark
    left_out: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


@dataclass
class Paste:
    """Everything that has been found in one paste so far."""

    launches: list[PastedLaunch] = field(default_factory=list)
    configs: list[PastedLaunch] = field(default_factory=list)
    fragments: list[PastedLaunch] = field(default_factory=list)  # `env` blocks that were cut from their manifest
    idle: list[PastedLaunch] = field(default_factory=list)  # containers that wait for a command
    problems: list[str] = field(default_factory=list)  # what looked like a launch and could not be read
    named: list[tuple[str, str]] = field(default_factory=list)  # every variable, for finding secrets
    undecided: set[str] = field(default_factory=set)  # variables that depend on a branch which may be taken
    undone: dict[str, str] = field(default_factory=dict)  # by variable, the note on a branch's change to it
    left_out: list[str] = field(default_factory=list)  # notes that belong to no single launch
    text: str = ""  # all of the paste
    budget: int = 500_000  # characters parsed or expanded; a long real launch takes a hundredth of it

    def may_call(self, function: str) -> bool:
        """Return True if the paste may call a shell function: False if its name occurs only once, in its definition."""
        self.count_toward_work_limit(len(self.text) // 2000)
        return len(re.findall(rf"{re.escape(function)}\b(?<!\w{re.escape(function)})", self.text)) != 1

    def use(self, name: str) -> None:
        """Record that a variable is used. If a branch's change to it was undone, that now matters and is noted."""
        if note := self.undone.pop(name, None):
            self.left_out.append(note)

    def count_toward_work_limit(self, characters: int) -> None:
        """Charge work, counted in characters, to the paste's budget. Raise UsageError when the budget runs out.

        The readers call this as they go, so that no paste can take too long to import. A constant or a divisor in a
        call is a rough weight for work that is slower or faster than reading a character.
        """
        self.budget -= characters
        if self.budget < 0:
            raise UsageError(
                "this holds too many commands, or its variables expand too far", cure="paste only the launch"
            )
