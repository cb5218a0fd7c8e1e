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
    """Return the order that tells another node how to run a launch: as a process, or with `docker run`.

    `variables` are crashladder's own, beside those of the launch.
    """
    mark = _mark_on_nodes(boot.mark)
    # None stands for this host's own value of a variable, which is not sent to another node.
    env = {name: value for name, value in launch.env.items() if value is not None} | dict(variables)
    visible_gpus = env.get("CUDA_VISIBLE_DEVICES")  # those that the node may pick from. Read before `env` changes
    # The node picks as many GPUs as the head has, and puts them in place of CHOSEN_GPUS.
    # An empty tuple means no GPU, and None leaves the choice to the server's own settings.
    gpus = (remote.CHOSEN_GPUS,) if boot.gpus else boot.gpus
    if not isinstance(launch.wrapper, DockerRun):
        words, env = launch.command, env | visible_variables(gpus)
    else:
        # `ps` shows a command's words. So a secret is only named there, and `docker run` gets it as a variable.
        secrets = {name: value for name, value in env.items() if is_secret(name, value)}
        words = _in_docker(launch.command, launch.wrapper, {**env, **dict.fromkeys(secrets)}, mark, gpus)
        env = secrets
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
    """Return the `docker run` command for a member on another node, named and labelled with its boot's `mark`.

    It has no restart policy, since the other members would not take it back. Unless `gpus` is None, it gets those GPUs
    and no others. A variable whose value is None is passed on from the environment of `docker run`.
    """
    dropped = {"--restart"} if gpus is None else {"--restart", "--gpus"}
    options = [(flag, *values) for flag, *values in docker_run.options if flag not in dropped]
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
    # "void" means no GPU. Without this variable, NVIDIA's runtime would give it every one.
    env = env | {"NVIDIA_VISIBLE_DEVICES": ",".join(gpus) or "void"}
    if gpus:  # the container numbers its GPUs from 0, so the scenario's own choice would be wrong
        env.pop("CUDA_VISIBLE_DEVICES", None)
    if is_privileged:  # it can open every GPU, whatever it is given
        env |= visible_variables(gpus)
    return env


class Worker(RunningMember):
    """A member that has been started. It ends when its connection does, so it cannot outlive crashladder for long."""

    def __init__(self, host: Host, rank: int, order: remote.Order, log: Log, clear: Callable[[], object]) -> None:
        """Start a member on another node, and wait until the node says that it runs. Raises UntestableError if not.

        Its output goes to `log`. One thread collects the node's news of it, and one tells the node that crashladder is
        still there. `clear` removes the member over a new connection, in case this one is lost.
        """
        self._host, self._mark, self._log, self._clear = host, order["mark"], log, clear
        self._name = f"node {rank}"
        self._facts_at_start = Facts.of(host)
        self._news: remote.News = {}
        self._last_stderr_line = ""  # from ssh or the shell, to explain a failure
        self._answered = threading.Event()
        self._should_end = threading.Event()
        self._process = host.begin(remote.supervise, order)
        assert self._process.stdout is not None
        log.follow(iter(partial(os.read, self._process.stdout.fileno(), 65536), b""))
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._keep_alive, daemon=True).start()
        self._answered.wait(_ANSWER_SECONDS)
        if "started" not in self._news:
            self.kill()  # tells the node to end the member
            self._process.kill()  # ends the connection, which is `ssh` or `srun`
            raise UntestableError(f"cannot start on {host.name}: {self._news.get('refused') or self._last_stderr_line}")

    def state(self) -> ProcessState:
        """Return whether the member is running, by the news that its node has sent, and its exit code if that is known.

        It has ended once the connection is lost, its process has exited, the memory guard has stopped it, or one of
        vLLM's workers in it has ended, even though its main process may go on.
        """
        if self._is_connected and not any(kind in self._news for kind in ("exit", "rank_ended", "memory_left")):
            return ProcessState(running=True)
        code = as_exit_code(self._news["exit"]) if "exit" in self._news else None
        return ProcessState(running=False, exit_code=code)

    def news(self, seconds: float, waiting: Callable[[str], None]) -> NodeNews:
        """Return what happened on the member's node: low memory, a refusal by Docker, a reboot, or a lost connection.

        If none of those has, return the node's new GPU errors (Xids). A node that does not answer is waited for up to
        `seconds`, while `waiting` is called with a progress line.
        """
        if "memory_left" in self._news:
            left = f"{self._news['memory_left'] / 2**30:.1f} GiB left on {self._name}"
            return NodeNews(memory_guard=f"the memory guard stopped the server with {left}")
        if refusal := self._dockers_refusal():
            return NodeNews(lost=f"Docker on {self._name} did not start the server: {refusal}")
        facts_now, why_lost = self._ask_until_it_answers(seconds, waiting)
        if facts_now and facts_now.boot != self._facts_at_start.boot:
            return NodeNews(reset=f"{self._name} rebooted meanwhile")
        if facts_now is None or why_lost or not self._is_connected:
            why = why_lost or self._last_stderr_line or "it was closed"
            return NodeNews(lost=f"the connection to {self._name} was lost: {why}")
        return NodeNews(xids=self._new_xids(facts_now))

    def stacks(self) -> str:
        """Return the stacks of the member's processes, or "" if the node cannot get them."""
        with suppress(UntestableError):
            found = self._host.call(remote.stacks, self._mark)
            return "" if found.startswith(NO_STACKS) else found
        return ""

    def kill(self) -> None:
        """Tell the node to end the member."""
        self._should_end.set()

    def stop(self) -> None:
        """End the member, and wait until it is gone. Raises UntestableError if that is not certain.

        If the node does not confirm that it has cleared the member away, that is done over a new connection.
        """
        self.kill()  # tells the node to end the member
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_ANSWER_SECONDS)
        self._process.kill()  # ends the connection, if the node has not closed it by now
        self._process.wait()
        self._listener.join(1)
        self._log.drain(1)
        if "cleared" not in self._news:
            self._clear()
            self._news["cleared"] = True

    @property
    def _is_connected(self) -> bool:
        return self._process.poll() is None and self._listener.is_alive()

    def _keep_alive(self) -> None:
        """Send the node an empty line every few seconds, since it ends the member after a long silence.

        Once the member is to end, close the node's standard input, which tells it so.
        """
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as lines:
            while not self._should_end.wait(_BEAT_SECONDS):
                os.write(lines.fileno(), b"\n")

    def _listen(self) -> None:
        """Read the connection's standard error until it ends, and collect the news that the node sends there as JSON.

        `_answered` is set once the member has started or the connection has ended, which `__init__` waits for.
        """
        for raw in self._process.stderr or ():
            line = raw.decode(errors="replace").strip()
            if line.startswith(remote.NEWS):
                with suppress(ValueError):  # the connection broke in the middle of the line
                    self._news.update(json.loads(line.removeprefix(remote.NEWS)))
            elif line and not line.startswith(ANSWER):
                self._last_stderr_line = line
            if "started" in self._news:
                self._answered.set()
        self._answered.set()

    def _new_xids(self, now: Facts) -> tuple[int, ...]:
        """Return the Xids that the node's kernel has logged for the member's GPUs since it started."""
        new_lines = [line for line in now.xids or () if line not in (self._facts_at_start.xids or ())]
        return xids_on(self._news.get("buses", []), new_lines)

    def _dockers_refusal(self) -> str | None:
        """Return Docker's error from the member's log if `docker run` itself failed, and otherwise None."""
        if self._news.get("exit") != _DOCKER_REFUSED:
            return None
        said = _DOCKER_SAYS.search(self._log.path.read_text("utf-8"))
        return said[1] if said else None

    def _ask_until_it_answers(self, seconds: float, waiting: Callable[[str], None]) -> tuple[Facts | None, str | None]:
        """Ask the node for its facts again and again, for up to `seconds`, and call `waiting` between tries.

        Return the facts, or None if it never answered, and the error of the last failed try, or None if none failed.
        """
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
