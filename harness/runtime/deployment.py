"""Starts, watches and stops the members of a deployment as one server.

Each member has a log of its own. One on this machine also has its own mark, to be found by after a `kill -9`.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from harness.records.deployment import Deployment, Member, log_file_of
from harness.runtime.protocol import (
    Boot,
    Handle,
    Instance,
    LocalRuntime,
    NodeNews,
    ProcessState,
    RunningMember,
    Runtime,
)
from harness.scenario.schema import Server

_OTHERS = "members"  # in a handle: the handles of the members on this machine beside the front one, by name


@dataclass(frozen=True)
class PlannedMember:
    """A member that is yet to be started."""

    name: str
    server: Server
    node: int = 0


StartElsewhere = Callable[[PlannedMember, Boot], RunningMember]


def described(plan: Sequence[PlannedMember], here: LocalRuntime) -> Deployment:
    """Return the deployment with which a person can start these members."""
    members = (Member(name=each.name, node=each.node, launch=here.describe(each.server).front) for each in plan)
    return Deployment(members=tuple(members))


def start(
    plan: Sequence[PlannedMember], shown: Deployment, boot: Boot, here: Runtime, elsewhere: StartElsewhere | None = None
) -> "RunningDeployment":
    """Start each member, the front one last. If one cannot be started, stop the others and raise its error.

    `here` starts the members on this machine, and `elsewhere` the others. `shown` is the deployment that reports show.
    """
    front, *behind = plan
    others: list[RunningMember] = []
    with ExitStack() as undo:
        for member in behind:
            own = replace(boot, log=boot.log.part(log_file_of(member.name)))
            if member.node:
                assert elsewhere is not None
                others.append(elsewhere(member, own))
            else:
                others.append(here.start(member.server, replace(own, mark=_mark_of(member.name, boot.mark))))
            undo.callback(others[-1].stop)
        first = here.start(front.server, replace(boot, log=boot.log.part(log_file_of(front.name))))
        undo.pop_all()
    return RunningDeployment(shown, first, others)


def clear(here: Runtime, mark: str, handle: Handle) -> bool:
    """Remove the members that a dead run's boot has left on this machine. Return True if there were any."""
    found = [here.clear(_mark_of(name, mark), its) for name, its in handle.get(_OTHERS, {}).items()]
    return here.clear(mark, handle) or any(found)


def _mark_of(name: str, mark: str) -> str:
    """Return a member's mark. Folders and containers are named by the start of a mark, so all of it must differ."""
    return hashlib.sha256(f"{name} {mark}".encode()).hexdigest()[: len(mark)]


class RunningDeployment(Instance):
    """The `Instance` for one boot of several members. It has ended once any of them has."""

    def __init__(self, deployment: Deployment, front: Instance, others: Sequence[RunningMember]) -> None:
        self.deployment, self._front = deployment, front
        self._others = list(zip(deployment.members[1:], others, strict=True))

    @property
    def url(self) -> str:
        return self._front.url

    def handle(self) -> Handle:
        """Return the handles of the members on this machine. Those on other nodes are found by the boot's mark."""
        here = {member.name: running.handle() for member, running in self._others if not member.node}
        return self._front.handle() | ({_OTHERS: here} if here else {})

    def is_listening(self) -> bool:
        return self._front.is_listening()

    def state(self) -> ProcessState:
        """Return the state of the member that most likely ended first, or the front's while all are running."""
        front = self._front.state()
        states = (replace(running.state(), member=member.title) for member, running in self._others)
        ended = [state for state in states if not state.running]
        for state in ended:
            if (state.exit_code or 0) < 0:  # a signal ended it, and it may have taken the front with it
                return state
        # vLLM exits with status 0 when it has lost its engine, so that says nothing of which member was first.
        front_has_no_fault = front.running or front.exit_code == 0
        return ended[0] if ended and front_has_no_fault else front

    def news(self, seconds: float, waiting: Callable[[str], None]) -> NodeNews:
        """Ask each member's node what has happened to it. Of each kind of news, the first is kept."""
        deadline, found = time.monotonic() + seconds, NodeNews()
        for _, running in self._others:
            its = running.news(max(deadline - time.monotonic(), 0), waiting)
            found = NodeNews(
                memory_guard=found.memory_guard or its.memory_guard,
                reset=found.reset or its.reset,
                lost=found.lost or its.lost,
                xids=found.xids + its.xids,
            )
        return found

    def stacks(self) -> str:
        """Return the front's stacks, and then those of each other member that gives any."""
        texts = [self._front.stacks()]
        for member, running in self._others:
            if text := running.stacks():
                texts.append(f"{member.title.capitalize()}:\n{text}")
        return "\n\n".join(texts)

    def read_file(self, path: str) -> str:
        """Return the text of a file that the front has written."""
        return self._front.read_file(path)

    def kill(self) -> None:
        self._front.kill()
        for _, running in self._others:
            running.kill()

    def stop(self) -> None:
        """End and remove every member, even if one of them cannot be reached."""
        with ExitStack() as stops:
            for _, running in self._others:
                running.kill()
                stops.callback(running.stop)
            self._front.stop()
