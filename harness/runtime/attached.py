"""A server that is not ours. It is probed and waited for, and restarted only by the user's own command."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from harness.base.errors import UntestableError, UsageError
from harness.base.terms import Say
from harness.runtime.launch import Launch
from harness.runtime.node.ports import LOOPBACK
from harness.runtime.protocol import Boot, Handle, ProcessState
from harness.runtime.traits import ATTACHED
from harness.scenario import serve
from harness.scenario.schema import Server

if TYPE_CHECKING:
    from docker.models.containers import Container

ARGS_VARIABLE = "CRASHLADDER_ARGS"
_LOG_COMMAND_SECONDS = 60


@dataclass(frozen=True)
class Attach:
    """A server that is already running, for `run` to probe in place of starting one."""

    url: str | None = None
    container: str | None = None  # its state and log are read; the url defaults to its published port
    restart_command: str | None = None  # a shell command; it may return before the server is up
    log_command: str | None = None  # a shell command that prints the log so far, and ends

    def __post_init__(self) -> None:
        if not (self.url or self.container):
            raise UsageError("a restart or log command needs --url or --container")
        if self.url:
            _origin(self.url)


class AttachedRuntime:
    traits = ATTACHED

    def __init__(self, attach: Attach) -> None:
        self._attach = attach
        self._visited = False
        self.can_restart = attach.restart_command is not None
        # Only a restart command that takes our flags can change how the server runs.
        self.takes_flags = ARGS_VARIABLE in (attach.restart_command or "")
        host = urlsplit(_origin(attach.url)).hostname if attach.url else None
        self.other_hosts: tuple[str, ...] = (host,) if host and host not in {"localhost", LOOPBACK, "::1"} else ()

    def ignores(self, setting: tuple[str, ...]) -> bool:
        not_flags = {"image", "container", "venv", "command", "env", "patch", "target_config", "draft_config"}
        return setting[0] == "server" and (setting[1] in not_flags or not self.takes_flags)

    def prepare(self, server: Server, say: Say) -> None:
        pass

    def describe(self, server: Server) -> str:
        return f"# not started by crashladder: {self._attach.container or self._attach.url}"

    def start(self, server: Server, boot: Boot) -> "AttachedServer":
        restart = self.takes_flags or (self.can_restart and self._visited)
        first, self._visited = not self._visited, True
        return AttachedServer(self._attach, server, boot, self.describe(server), first=first, restart=restart)

    def python(self, server: Server, arguments: Sequence[str], gpus: tuple[str, ...] | None = None) -> str:
        raise UntestableError("nothing is run in a server that crashladder did not start")

    def clear(self, mark: str, handle: Handle) -> bool:
        return False


class AttachedServer:
    is_ours = False
    comes_back = False  # it may, but the next boot is where that is waited for

    def __init__(
        self, attach: Attach, server: Server, boot: Boot, described: str, *, first: bool, restart: bool
    ) -> None:
        self._attach = attach
        self._boot = boot
        self._up = False
        self._restarts, self._started = 0, ""
        self._restarting: subprocess.Popen[bytes] | None = None
        self.untouched = restart
        self.launch: Launch | str = described
        self._container = _find(attach.container) if attach.container else None
        self._since = time.time()
        # Later on, the log may be out of reach only because the server is being restarted.
        self._seen = self._printed_log(must_work=first and not restart)
        if restart and attach.restart_command:
            flags = shlex.join([server.model, *serve.flags(server)])
            self.launch = f"{ARGS_VARIABLE}={shlex.quote(flags)}; {attach.restart_command}"
            # Not a pipe: what the command starts must be able to go on writing after crashladder has gone.
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            self._restarting = subprocess.Popen(
                attach.restart_command,
                shell=True,
                env={**os.environ, ARGS_VARIABLE: flags},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def url(self) -> str:
        given = self._attach.url
        if given is None:
            assert self._container is not None
            return _published(self._container)
        return _origin(given)

    def handle(self) -> Handle:
        return {}

    def state(self) -> ProcessState:
        # Until it is up, a server that is down is only being waited for.
        if self._container is None or not self._up:
            return ProcessState(running=True)
        from harness.runtime.docker.runtime import container_state

        return container_state(self._container, self._restarts, self._started)

    def is_listening(self) -> bool:
        if self._restarting is not None:
            if (code := self._restarting.poll()) is None:
                return False  # what answers may still be the old server
            if code:
                self._output.seek(0)
                said = self._output.read()[-500:].decode(errors="replace").strip()
                raise UntestableError(f"the restart command ended with status {code}: {said}")
        if self._attach.container:
            self._container = container = _find(self._attach.container)
            self._restarts, self._started = (container.attrs["RestartCount"], container.attrs["State"]["StartedAt"])
            return bool(container.status == "running")
        return True

    def sync_log(self) -> None:
        self._up = True
        printed = self._printed_log()
        self._boot.log.write(_news(self._seen, printed))
        self._seen = printed

    def stacks(self) -> str:
        if self._container is None:
            return ""
        from harness.runtime.docker.runtime import container_stacks

        return container_stacks(self._container)

    def kill(self) -> None:
        pass

    def stop(self) -> None:
        if self._restarting is not None:
            self._output.close()

    def _printed_log(self, must_work: bool = False) -> bytes:
        if command := self._attach.log_command:
            try:
                done = subprocess.run(
                    command,
                    shell=True,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    timeout=_LOG_COMMAND_SECONDS,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                raise UntestableError("the log command did not end; it must print the log, not follow it") from None
            if done.returncode in {126, 127} or (done.returncode and must_work):
                said = done.stdout[-500:].decode(errors="replace").strip()
                raise UntestableError(f"the log command ended with status {done.returncode}: {said}")
            return done.stdout[: done.stdout.rfind(b"\n") + 1]
        if self._container is None:
            return b""
        from harness.runtime.docker import daemon

        with daemon.explained("read the container's log"):
            return self._container.logs(since=self._since)


def _news(before: bytes, now: bytes) -> bytes:
    """The lines that are new. The command may print only a tail, or several nodes' logs one after another."""
    if now.startswith(before):
        return now[len(before) :]
    old = Counter(before.splitlines(keepends=True))
    lines = []
    for line in now.splitlines(keepends=True):
        old[line] -= 1
        lines += [line] * (old[line] < 0)
    return b"".join(lines)


def _origin(url: str) -> str:
    """Where the server's routes begin, whichever of them was pasted."""
    whole = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(whole)
        valid = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0 and " " not in whole
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{url} is not a URL such as http://localhost:8000")
    return re.sub(r"(?:/v1(?:/.*)?|/health)?/*$", "", whole)


def _find(name: str) -> "Container":
    from harness.runtime.docker import daemon

    with daemon.explained(f"find the container {name}"):
        return daemon.connect().containers.get(name)


def _published(container: "Container") -> str:
    attrs = container.attrs
    flag = re.search(r"--port[= ]+(\d+)", " ".join([attrs["Path"], *attrs["Args"]]))
    port = flag[1] if flag else "8000"
    if attrs["HostConfig"]["NetworkMode"] == "host":
        return f"http://{LOOPBACK}:{port}"
    published = attrs["NetworkSettings"]["Ports"] or attrs["HostConfig"]["PortBindings"] or {}
    if not (bindings := published.get(f"{port}/tcp")):
        raise UntestableError(f"the container {container.name} does not publish port {port}; give --url too")
    address = bindings[0]["HostIp"]
    return f"http://{LOOPBACK if address in {'', '0.0.0.0', '::'} else address}:{bindings[0]['HostPort']}"
