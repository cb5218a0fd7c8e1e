"""The command that starts a server, as data. Reports and `repro.sh` are rendered from it."""

import re
import shlex
from typing import Self

from pydantic import BaseModel

from harness.base.redact import Redactor

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# In the saved launch of a member on several nodes, these variables stand for what differs between sites.
HEAD_ADDRESS, NODE_ADDRESS, NODE_INTERFACE = PLACES = ("HEAD_ADDRESS", "NODE_ADDRESS", "NODE_INTERFACE")


class Launch(BaseModel, frozen=True):
    command: tuple[str, ...]  # the program and its arguments; the last one ends with the port
    port: str
    env: dict[str, str | None] = {}  # None passes on the caller's own value
    image: str | None = None  # set only if Docker runs the command
    options: tuple[tuple[str, ...], ...] = ()  # of `docker run`: each flag, with its value if it takes one
    workers: tuple["Launch", ...] = ()  # of a server on several nodes, whose head this is: one for each other node

    def words(self) -> list[str]:
        """Return the whole shell command, word by word."""
        variables = [name if value is None else f"{name}={value}" for name, value in self.env.items()]
        if self.image is None:
            return [*variables, *self.command]
        options = [*self.options, *(("-e", each) for each in variables), ("--entrypoint", self.command[0])]
        return ["docker", "run", *(word for option in options for word in option), self.image, *self.command[1:]]

    def __str__(self) -> str:
        if self.workers:
            each = (self.model_copy(update={"workers": ()}), *self.workers)
            return "\n".join(f"{launch}  # on node {rank}" for rank, launch in enumerate(each))
        if self.image is not None:
            return shlex.join(self.words())
        variables = [f"{name}={shlex.quote(value or '')}" for name, value in self.env.items()]
        return " ".join([*variables, shlex.join(self.command)])

    def on_port(self, port: str) -> Self:
        """Return the same launch with another port."""
        command = (*self.command[:-1], self.command[-1].removesuffix(self.port) + port)
        options = tuple(
            ("-p", each[1].replace(f":{self.port}", f":{port}")) if each[0] == "-p" else each for each in self.options
        )
        return self.model_copy(update={"command": command, "options": options, "port": port})

    def masked(self, redactor: Redactor) -> Self:
        """Mask the secrets that only their flag or variable gives away, such as a short `--api-key`."""
        own = {"command": tuple(redactor.data(self.command)), "env": redactor.data(self.env)}
        return self.model_copy(update=own | {"workers": tuple(each.masked(redactor) for each in self.workers)})
