"""What every reader of a paste produces."""

import re
from dataclasses import dataclass, field
from typing import Any

from harness.base.errors import UsageError

# Private-use characters, which are removed from a paste, so that no text in it can pass for an unknown value.
OPEN, CLOSE, DOLLAR = "\ue000", "\ue001", "\ue002"
UNRESOLVED = re.compile(rf"{OPEN}(\w*){CLOSE}")


def unresolved(name: str = "") -> str:
    """Stands for a variable that the paste does not set or, without a name, for the output of a command."""
    return f"{OPEN}{name}{CLOSE}"


@dataclass
class PastedLaunch:
    line: int
    words: list[str] = field(default_factory=list)  # what follows `vllm serve`
    flags: dict[str, Any] = field(default_factory=dict)  # those that came as data; `words` win over them
    env: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    container: dict[str, Any] = field(default_factory=dict)
    venv: str | None = None
    command: list[str] | None = None
    folder: str | None = None  # where `cd` led
    name: str | None = None  # of the container
    interactive: bool = False  # what is typed next goes to the container
    doubtful: bool = False  # it stands in a sentence or a comment
    left_out: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


@dataclass
class Paste:
    """What has been found so far."""

    launches: list[PastedLaunch] = field(default_factory=list)
    configs: list[PastedLaunch] = field(default_factory=list)
    idle: list[PastedLaunch] = field(default_factory=list)  # containers that wait for a command
    problems: list[str] = field(default_factory=list)  # what looked like a launch and could not be read
    named: list[tuple[str, str]] = field(default_factory=list)  # every variable, for finding secrets
    budget: int = 500_000  # characters parsed or expanded; a long real launch takes a hundredth of it

    def spend(self, characters: int) -> None:
        self.budget -= characters
        if self.budget < 0:
            raise UsageError("this holds too many commands, or its variables expand too far; paste only the launch")
