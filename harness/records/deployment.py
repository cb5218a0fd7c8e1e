"""All that one boot starts: one server, or several members that serve at one address."""

from collections.abc import Callable
from typing import Self

from pydantic import BaseModel, Field

from harness.base.redact import Redactor
from harness.records.launch import Launch


def name_for_node(node: int) -> str:
    """Return the name of a member that differs from the others only by its node."""
    return f"node-{node}"


def log_file_of(name: str) -> str:
    """Return the name of a member's own log in the folder of its boot. `server.log` has the lines of all members."""
    return f"{name}.log"


class Member(BaseModel, frozen=True):
    """One process tree or container of a deployment."""

    name: str  # such as `server`, `node-1` or `decode`
    launch: Launch
    node: int = 0  # its host, by its place among the nodes. Node 0 is the machine on which crashladder runs

    @property
    def title(self) -> str:
        """The words that tell it from the others, as in "the member on node 1" or "the member decode"."""
        return f"on node {self.node}" if self.name == name_for_node(self.node) else self.name


class Deployment(BaseModel, frozen=True):
    members: tuple[Member, ...] = Field(min_length=1)  # requests go to the first

    @classmethod
    def of(cls, launch: Launch) -> Self:
        """Return the deployment of one server on this machine."""
        return cls(members=(Member(name="server", launch=launch),))

    @property
    def front(self) -> Launch:
        """The launch of the member that takes the requests."""
        return self.members[0].launch

    def with_launches(self, change: Callable[[Launch], Launch]) -> Self:
        """Return the deployment with each member's launch changed."""
        members = (member.model_copy(update={"launch": change(member.launch)}) for member in self.members)
        return self.model_copy(update={"members": tuple(members)})

    def masked(self, redactor: Redactor) -> Self:
        """Mask the secrets that only their flag or variable gives away."""
        return self.with_launches(lambda launch: launch.masked(redactor))

    def __str__(self) -> str:
        if len(self.members) == 1:
            return str(self.front)
        return "\n".join(f"{member.launch}  # {member.title}" for member in self.members)
