"""One member of a server on another node. `standalone/supervisor/remote.py` runs it there, and sends news of it."""

import json
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from harness.base.credentials import is_secret
from harness.base.errors import UntestableError
from harness.records.launch import Launch
from harness.records.wrappers import DockerRun
from harness.runtime.cluster.host import Host
from harness.runtime.cluster.roster import Facts
from harness.runtime.log import Log
from harness.runtime.machine.gpus import visible_variables
from harness.runtime.protocol import Boot, NodeNews, ProcessState, RunningMember, as_exit_code
from harness.standalone.supervisor import containers, remote
from harness.standalone.supervisor.gpus import xids_on
from harness.standalone.supervisor.receiver import ANSWER
from harness.standalone.supervisor.stacks import NO_STACKS

_ANSWER_SECONDS = 75  # to start or to clear a member. The node itself waits a minute for its processes to end
_ASK_AGAIN_SECONDS = _BEAT_SECONDS = 5
_DOCKER_REFUSED = 125
_DOCKER_SAYS = re.compile(r"(?m)^docker: (.*)")


def clear_on(host: Host, mark: str, *, in_docker: bool) -> bool:
    """End what a boot has left on another node. Return True if there was anything. Raises UntestableError."""
    return host.call(remote.clear, _mark_on_nodes(mark), in_docker)


def order_for(launch: Launch, variables: Mapping[str, str], boot: Boot) -> remote.Order:
    """Return what a node must run for a launch. `variables` are crashladder's own, beside those of the launch."""
    mark = _mark_on_nodes(boot.mark)
    env = {name: value for name, value in launch.env.items() if value is not None} | dict(variables)
    visible_gpus = env.get("CUDA_VISIBLE_DEVICES")
    # The node chooses as many GPUs as the head has. None leaves them to the server's own settings.
    gpus = (remote.CHOSEN_GPUS,) if boot.gpus else boot.gpus
    if not isinstance(launch.wrapper, DockerRun):
        words, env = launch.command, env | visible_variables(gpus)
    else:
        # A secret goes to `docker run` as a variable, since a list of processes shows its words.
        secrets = {name: value for name, value in env.items() if is_secret(name, value)}
        words, env = _in_docker(launch.command, launch.wrapper, {**env, **dict.fromkeys(secrets)}, mark, gpus), secrets
    return remote.Order(
        mark=mark,
        words=words,
        env=env,
        in_docker=isinstance(launch.wrapper, DockerRun),
        memory_floor=boot.memory_floor,
        gpu_count=len(boot.gpus or ()),
        gpus_by_index=any(gpu.isdecimal() for gpu in boot.gpus or ()),
        visible_gpus=visible_gpus,
    )


def _mark_on_nodes(mark: str) -> str:
    """Return a boot's mark on other nodes. It differs from the head's, since two nodes may be one machine."""
    return f"node-{mark}"


def _in_docker(
    command: list[str], docker_run: DockerRun, env: dict[str, str | None], mark: str, gpus: tuple[str, ...] | None
) -> list[str]:
    """Return `docker run` for a member. It is not restarted, since the others would not take it back."""
    dropped = {"--restart"} if gpus is None else {"--restart", "--gpus"}
    options = [each for each in docker_run.options if each[0] not in dropped]
    options += [("--name", remote.short_name(mark)), ("--label", f"{containers.LABEL}={mark}")]
    if ("--ipc", "host") in options and not any(map(_mounts_shared_memory, options)):
        # As on the head: in the host's /dev/shm, a killed vLLM would leave segments that only root can remove.
        options.append(("--tmpfs", "/dev/shm:rw,exec,nosuid,nodev,mode=1777,size=50%"))
    options += [("--gpus", f'"device={each}"') for each in gpus or ()]
    if gpus is not None:
        env = _limited_to(gpus, env, is_privileged=("--privileged",) in options)
    return docker_run.model_copy(update={"options": options}).words(command, env)


def _mounts_shared_memory(option: tuple[str, ...]) -> bool:
    """Return True if an option of `docker run` mounts a volume at /dev/shm. Docker refuses a second mount there."""
    return option[0] == "-v" and option[1].split(":")[1].rstrip("/") == "/dev/shm"


def _limited_to(gpus: tuple[str, ...], env: dict[str, str | None], *, is_privileged: bool) -> dict[str, str | None]:
    """Return a container's variables, changed so that it uses these GPUs and no others."""
    env = env | {"NVIDIA_VISIBLE_DEVICES": ",".join(gpus) or "void"}  # NVIDIA's runtime would give it every GPU
    if gpus:  # the container numbers its GPUs from 0, so the scenario's own choice would be wrong
        env.pop("CUDA_VISIBLE_DEVICES", None)
    if is_privileged:  # it can open every GPU, whatever it is given
        env |= visible_variables(gpus)
    return env


class Worker(RunningMember):
    """A member that has been started. It ends when its connection does, so it cannot outlive crashladder for long."""

    def __init__(self, host: Host, rank: int, order: remote.Order, log: Log, clear: Callable[[], object]) -> None:
        """`clear` removes the member over a new connection. Raises UntestableError if it cannot be started."""
        self._host, self._mark, self._log, self._clear = host, order["mark"], log, clear
        self._name = f"node {rank}"
        self._before = Facts.of(host)
        self._said: remote.News = {}
        self._noise = ""  # the last thing that ssh or the shell said
        self._answered = threading.Event()
        self._ending = threading.Event()
        self._process = host.begin(remote.supervise, order)
        assert self._process.stdout is not None
        log.follow(iter(partial(os.read, self._process.stdout.fileno(), 65536), b""))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._keep_alive, daemon=True).start()
        self._answered.wait(_ANSWER_SECONDS)
        if "started" not in self._said:
            self.kill()
            self._process.kill()
            raise UntestableError(f"cannot start on {host.name}: {self._said.get('refused') or self._noise}")

    def state(self) -> ProcessState:
        """Return how the member stands. It has ended once any of its ranks has, though its own process may go on."""
        if self._is_connected and not any(kind in self._said for kind in ("exit", "rank_ended", "memory_left")):
            return ProcessState(running=True)
        code = as_exit_code(self._said["exit"]) if "exit" in self._said else None
        return ProcessState(running=False, exit_code=code)

    def news(self, seconds: float, waiting: Callable[[str], None]) -> NodeNews:
        """Ask the node what has happened to it. If it does not answer, wait so long for it to come back."""
        if "memory_left" in self._said:
            left = f"{self._said['memory_left'] / 2**30:.1f} GiB left on {self._name}"
            return NodeNews(memory_guard=f"the memory guard stopped the server with {left}")
        if refusal := self._dockers_refusal():
            return NodeNews(lost=f"Docker on {self._name} did not start the server: {refusal}")
        now, why_lost = self._ask_until_it_answers(seconds, waiting)
        if now and now.boot != self._before.boot:
            return NodeNews(reset=f"{self._name} rebooted meanwhile")
        if now is None or why_lost or not self._is_connected:
            why = why_lost or self._noise or "it was closed"
            return NodeNews(lost=f"the connection to {self._name} was lost: {why}")
        return NodeNews(xids=self._new_xids(now))

    def stacks(self) -> str:
        """Return the stacks of the member's processes, or "" if the node cannot get them."""
        with suppress(UntestableError):
            found = self._host.call(remote.stacks, self._mark)
            return "" if found.startswith(NO_STACKS) else found
        return ""

    def kill(self) -> None:
        """Tell the node to end the member."""
        self._ending.set()

    def stop(self) -> None:
        """End the member, and wait until it is gone. Raises UntestableError if that is not certain."""
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_ANSWER_SECONDS)
        self._process.kill()
        self._process.wait()
        self._listener.join(1)
        self._log.drain(1)
        if "cleared" not in self._said:
            self._clear()
            self._said["cleared"] = True

    @property
    def _is_connected(self) -> bool:
        return self._process.poll() is None and self._listener.is_alive()

    def _keep_alive(self) -> None:
        """Send a line now and then, until the member is to end. Then close its input."""
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as lines:
            while not self._ending.wait(_BEAT_SECONDS):
                os.write(lines.fileno(), b"\n")

    def _listen(self) -> None:
        """Collect the node's news, until the connection ends."""
        for raw in self._process.stderr or ():
            line = raw.decode(errors="replace").strip()
            if line.startswith(remote.NEWS):
                with suppress(ValueError):  # the connection broke in the middle of the line
                    self._said.update(json.loads(line.removeprefix(remote.NEWS)))
            elif line and not line.startswith(ANSWER):
                self._noise = line
            if "started" in self._said:
                self._answered.set()
        self._answered.set()

    def _new_xids(self, now: Facts) -> tuple[int, ...]:
        """Return the Xids that the node's kernel has logged for the member's GPUs since it started."""
        new_lines = [line for line in now.xids or () if line not in (self._before.xids or ())]
        return xids_on(self._said.get("buses", []), new_lines)

    def _dockers_refusal(self) -> str | None:
        """Return Docker's own words if it refused to run the member."""
        if self._said.get("exit") != _DOCKER_REFUSED:
            return None
        said = _DOCKER_SAYS.search(self._log.path.read_text("utf-8"))
        return said[1] if said else None

    def _ask_until_it_answers(self, seconds: float, waiting: Callable[[str], None]) -> tuple[Facts | None, str | None]:
        """Return the node's facts, or None after so many seconds. Also return why a try failed, if one did."""
        deadline, why_lost = time.monotonic() + seconds, None
        while True:
            try:
                return Facts.of(self._host), why_lost
            except UntestableError as error:
                why_lost = str(error)
            if time.monotonic() > deadline:
                return None, why_lost
            waiting(f"waiting for {self._name} to answer")
            time.sleep(min(_ASK_AGAIN_SECONDS, seconds))
