"""A saved launch taken apart, so that its model, its flags and its variables can be changed."""

import shlex
from dataclasses import dataclass
from itertools import takewhile

from harness.records.launch import ASSIGNMENT, Launch


@dataclass
class ServeLine:
    """The parts of a launch."""

    launch: Launch
    outer: list[str]  # a launcher's words up to its `env`, or a container's shell up to its `-c`
    env: dict[str, str | None]
    program: list[str]  # up to the model
    model: str
    flags: list[str]  # they end with the host and the port

    def value(self, flag: str) -> str | None:
        """Return the value of a flag, or None if the launch does not have it."""
        return self.flags[self.flags.index(flag) + 1] if flag in self.flags[:-1] else None

    def set(self, flag: str, value: str | None) -> None:
        """Give a flag this value, or remove the flag if the value is None."""
        start = self.flags.index(flag) if (present := flag in self.flags[:-1]) else 0
        self.flags[start : start + 2 * present] = [] if value is None else [flag, value]

    def joined(self) -> Launch:
        """Return the launch that these parts make."""
        words = [*self.program, self.model, *self.flags]
        if self.outer and self.launch.image is None:
            variables = [f"{name}={value}" for name, value in self.env.items()]
            return self.launch.model_copy(update={"command": (*self.outer, *variables, *words)})
        command = (*self.outer, shlex.join(words)) if self.outer else tuple(words)
        return self.launch.model_copy(update={"command": command, "env": self.env})


def taken_apart(launch: Launch, last_word: str, *, in_launcher: bool) -> ServeLine | None:
    """Return the parts of a launch, or None if its model is not found. `last_word` ends the scenario's command."""
    outer, env, words = [], dict(launch.env), list(launch.command)
    if launch.image is not None and words[-1].startswith("exec "):
        try:
            outer, words = words[:-1], shlex.split(words[-1])
        except ValueError:
            return None
    names = [word.rpartition("/")[2] for word in words[:-1]]
    before_model = next((name for name in ("--model", last_word.rpartition("/")[2], "serve") if name in names), None)
    if before_model is None:
        return None
    start, model = 0, names.index(before_model) + 1
    if in_launcher and "env" in words[:model]:
        start = model - words[:model][::-1].index("env")
        outer, variables = words[:start], list(takewhile(ASSIGNMENT.match, words[start:]))
        env, start = dict(word.partition("=")[::2] for word in variables), start + len(variables)
    return ServeLine(launch, outer, env, words[start:model], words[model], words[model + 1 :])
