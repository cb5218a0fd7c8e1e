"""One member of a server on another node. `member` in `node.sh` runs it there, and sends news of it."""

import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from harness.base.credentials import is_secret
from harness.base.errors import UntestableError
from harness.records.launch import Launch
from harness.runtime.cluster.roster import Facts, Node
from harness.runtime.log import Log
from harness.runtime.machine.gpus import visible_variables
from harness.runtime.protocol import Boot, NodeNews, ProcessState

_NEWS = "crashladder: "
_GPUS = "<gpus>"  # stands for those that the node chooses. A word that holds it is always quoted
_STOP_SECONDS = 75
_ASK_AGAIN_SECONDS = _BEAT_SECONDS = 5
_DOCKER_REFUSED = "125"
_DOCKER_SAYS = re.compile(r"(?m)^docker: (.*)")
_XID = re.compile(r"Xid \(PCI:(\w+:\w+:\w+)[^)]*\): (\d+)")


def mark_on_nodes(mark: str) -> str:
    """Return a boot's mark on other nodes. It differs from the head's, since two nodes may be one machine."""
    return f"node-{mark}"


def script(launch: Launch, variables: Mapping[str, str], boot: Boot) -> str:
    """Return the script that runs a member. `variables` are crashladder's own, beside those of the launch."""
    mark, gpus = mark_on_nodes(boot.mark), boot.gpus
    env = {name: value for name, value in launch.env.items() if value is not None} | dict(variables)
    hidden = {name: value for name, value in env.items() if is_secret(name, value)}  # from lists of processes
    allowed = f"CUDA_VISIBLE_DEVICES={shlex.quote(given)} " if (given := env.get("CUDA_VISIBLE_DEVICES")) else ""
    lines = [f"{allowed}take_gpus {len(gpus)} {'index' if gpus[0].isdecimal() else 'uuid'} || exit"] if gpus else []
    chosen = None if gpus is None else (_GPUS,) * bool(gpus)
    if launch.image is None:
        env, words = env | visible_variables(chosen), list(launch.command)
        words = ["env", *(f"{name}={value}" for name, value in env.items() if name not in hidden), *words]
    else:
        words = _in_docker(launch, {**env, **dict.fromkeys(hidden)}, mark, chosen)
    lines += [f"export {name}={shlex.quote(value)}" for name, value in hidden.items()]
    kind = "process" if launch.image is None else "docker"
    command = shlex.join(["member", mark, kind, str(boot.memory_floor >> 10), *words])
    return "\n".join([*lines, command.replace(_GPUS, "'\"$GPUS\"'")])


def _in_docker(launch: Launch, env: dict[str, str | None], mark: str, gpus: tuple[str, ...] | None) -> list[str]:
    """Return `docker run` for a member. It is not restarted, since the others would not take it back."""
    options = [each for each in launch.options if each[0] != "--restart" and (each[0] != "--gpus" or gpus is None)]
    options += [("--name", f"crashladder-{mark[:17]}"), ("--label", f"crashladder.boot={mark}")]
    if ("--ipc", "host") in options:  # as on the head: a killed vLLM would leave segments that only root can remove
        options.append(("--tmpfs", "/dev/shm:rw,exec,nosuid,nodev,mode=1777,size=50%"))
    if gpus is not None:
        env = {name: value for name, value in env.items() if not (gpus and name == "CUDA_VISIBLE_DEVICES")}
        env |= {"NVIDIA_VISIBLE_DEVICES": ",".join(gpus) or "void"}
        env |= visible_variables(gpus) if ("--privileged",) in options else {}
        options += [("--gpus", f'"device={each}"') for each in gpus]
    return launch.model_copy(update={"options": options, "env": env}).words()


class Worker:
    """A member that has been started. It ends when its connection does, so it cannot outlive crashladder for long."""

    def __init__(self, node: Node, rank: int, script: str, log: Log, clear: Callable[[], object]) -> None:
        """`clear` removes the member over a new connection. Raises UntestableError if it cannot be started."""
        self._node, self._rank, self._log, self._clear = node, rank, log, clear
        self._before = Facts.of(node.shell)
        self._said: dict[str, str] = {}  # the first of each kind of news
        self._noise = ""  # the last thing that ssh or the shell said
        self._answered = threading.Event()
        self._process = node.shell.start(script)
        assert self._process.stdout is not None
        log.follow(iter(partial(os.read, self._process.stdout.fileno(), 65536), b""))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._ending = threading.Event()
        threading.Thread(target=self._keep_alive, daemon=True).start()
        self._answered.wait(_STOP_SECONDS)
        if "started" not in self._said:
            self.kill()
            self._process.kill()
            raise UntestableError(f"cannot start on {node.shell.name}: {self._said.get('refused') or self._noise}")

    def _keep_alive(self) -> None:
        """Send a line now and then, until the member is to end. Then close its input."""
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as lines:
            while not self._ending.wait(_BEAT_SECONDS):
                os.write(lines.fileno(), b"\n")

    def _listen(self) -> None:
        for raw in self._process.stderr or ():
            line = raw.decode(errors="replace").strip()
            if line.startswith(_NEWS):
                self._said.setdefault(*line.removeprefix(_NEWS).partition(" ")[::2])
            else:
                self._noise = line or self._noise
            if "started" in self._said:
                self._answered.set()
        self._answered.set()

    @property
    def _is_connected(self) -> bool:
        return self._process.poll() is None and self._listener.is_alive()

    def state(self) -> ProcessState:
        """Return how the member stands. It has ended once any of its ranks has, though its own process may go on."""
        status = int(self._said["exit"]) if "exit" in self._said else None
        if status is None and self._is_connected and self._said.keys().isdisjoint({"rank-ended", "memory"}):
            return ProcessState(running=True)
        code = 128 - status if status and 128 < status < 160 else status
        return ProcessState(running=False, exit_code=code, node=self._rank)

    def news(self, seconds: float, waiting: Callable[[str], None]) -> NodeNews:
        """Ask the node what has happened to it. If it does not answer, wait so long for it to come back."""
        name, deadline, lost = f"node {self._rank}", time.monotonic() + seconds, None
        if "memory" in self._said:
            left = int(self._said["memory"]) / 2**20
            return NodeNews(memory_guard=f"the memory guard stopped the server with {left:.1f} GiB left on {name}")
        if self._said.get("exit") == _DOCKER_REFUSED and (
            why := _DOCKER_SAYS.search(self._log.path.read_text("utf-8"))
        ):
            return NodeNews(lost=f"Docker on {name} did not start the server: {why[1]}")
        while True:
            try:
                now = Facts.of(self._node.shell)
                break
            except UntestableError as error:
                lost = f"the connection to {name} was lost: {error}"
            if time.monotonic() > deadline:
                return NodeNews(lost=lost)
            waiting(f"waiting for {name} to answer")
            time.sleep(min(_ASK_AGAIN_SECONDS, seconds))
        if now.boot != self._before.boot:
            return NodeNews(reset=f"{name} rebooted meanwhile")
        if lost or not self._is_connected:
            return NodeNews(lost=lost or f"the connection to {name} was lost: {self._noise or 'it was closed'}")
        new = [line for line in now.xids or () if line not in (self._before.xids or ())]
        return NodeNews(xids=_xids_on(self._said.get("buses", "").split(), new))

    def stacks(self, mark: str) -> str:
        """Return the stacks of the member's processes, if the node has py-spy."""
        with suppress(UntestableError):
            return self._node.shell.run("stacks_of", mark_on_nodes(mark)).strip()
        return ""

    def kill(self) -> None:
        """Tell the node to end the member."""
        self._ending.set()

    def stop(self) -> None:
        """End the member, and wait until it is gone. Raises UntestableError if that is not certain."""
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        self._listener.join(1)
        self._log.drain(1)
        if "cleared" not in self._said:
            self._clear()
            self._said["cleared"] = ""


def _xids_on(buses: Sequence[str], lines: Sequence[str]) -> tuple[int, ...]:
    """Return the Xids of some GPUs. The kernel writes 0000:3b:00 where nvidia-smi writes 00000000:3B:00.0."""
    found = (match for line in lines if (match := _XID.search(line)))
    return tuple(int(match[2]) for match in found if any(match[1].lower() in bus.lower() for bus in buses))
