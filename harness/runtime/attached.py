"""A server that the user started. It is probed and waited for, and restarted only by the user's own command."""

import os
import re
import shlex
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit

from harness.base.errors import UntestableError, UsageError
from harness.base.redact import Redactor
from harness.records.environment import Environment
from harness.runtime.log import KEPT_BYTES
from harness.runtime.machine.ports import LOOPBACK
from harness.runtime.protocol import Boot, Instance, ProcessState, Runtime
from harness.scenario import serve
from harness.scenario.schema import Server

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
            _base_url(self.url)  # raises if it is not a valid URL


class AttachedRuntime(Runtime):
    """The `Runtime` for a running server. It starts nothing but the user's restart command."""

    name = "attached"
    ignored = ("vllm", "image", "container", "venv", "command", "env", "patch", "target_config", "draft_config")
    starts_server = False
    how_to_vary = f"only a --restart-command that uses ${ARGS_VARIABLE} can change its flags"

    def __init__(self, attach: Attach) -> None:
        """Keep the user's description of a running server, and note what its restart command, if any, can do."""
        super().__init__(pins={})
        self._attach = attach
        self._used_before = False
        self.can_restart = attach.restart_command is not None
        # Only a restart command that takes our flags can change how the server runs.
        self.takes_flags = ARGS_VARIABLE in (attach.restart_command or "")

    @property
    def other_hosts(self) -> tuple[str, ...]:
        """The host in the server's URL, unless that is this machine."""
        host = urlsplit(_base_url(self._attach.url)).hostname if self._attach.url else None
        return (host,) if host and host not in {"localhost", LOOPBACK, "::1"} else ()

    def ignores(self, setting: tuple[str, ...]) -> bool:
        """Return True for every server setting, except for flags if the restart command takes them."""
        return super().ignores(setting) if self.takes_flags else setting[0] == "server"

    def named_values(self) -> list[tuple[str, str]]:
        """Return the name and value of each variable and flag of the user's container, so that secrets can be masked.

        The list is empty if no container was named, or it cannot be found.
        """
        if not self._attach.container:
            return []
        from harness.runtime.docker.runtime import AttachedContainer  # the Docker SDK is slow to import

        try:
            return list(AttachedContainer(self._attach.container).inspected.named_values())
        except UntestableError:  # the first boot says why
            return []

    def describe(self, server: Server) -> str:
        """Return a comment that names the server, in place of a launch."""
        return f"# not started by crashladder: {self._attach.container or self._attach.url}"

    def start(self, server: Server, boot: Boot) -> "AttachedServer":
        """Attach to the user's server, and run the restart command if a restart is needed.

        It is needed on each boot after the first, and on the first too if the command passes our flags to the server.
        """
        restart = self.takes_flags or (self.can_restart and self._used_before)
        first = not self._used_before
        self._used_before = True
        return AttachedServer(self._attach, server, boot, self.describe(server), first=first, restart=restart)


class AttachedServer(Instance):
    """The `Instance` for one boot of a server that the user started."""

    is_ours = False

    def __init__(
        self, attach: Attach, server: Server, boot: Boot, described: str, *, first: bool, restart: bool
    ) -> None:
        """Attach to a running server, and with `restart` start the user's restart command, without waiting for it.

        `described` is what reports show in place of a launch. `first` says that this is the run's first boot. What the
        server has logged so far is noted, so that only later lines count for this boot.
        """
        self._attach = attach
        self._boot = boot
        self._has_been_up = False
        self._restart_process: subprocess.Popen[bytes] | None = None
        self.untouched = restart  # only a restarted server has surely had no requests
        self.deployment = described
        self._container = None
        if attach.container:
            from harness.runtime.docker.runtime import AttachedContainer  # the Docker SDK is slow to import

            self._container = AttachedContainer(attach.container)
        self.is_watched = bool(attach.container or attach.log_command)
        self.comes_back = bool(self._container and self._container.comes_back)
        # A log command that fails is an error only at first. Later, the server may just be down for a restart.
        self._log_so_far = self._read_log(must_work=first and not restart)
        if restart and attach.restart_command:
            flags = shlex.join([server.model, *serve.flags(server)])
            self.deployment = f"{ARGS_VARIABLE}={shlex.quote(flags)}; {attach.restart_command}"
            # Not a pipe: what the command starts must be able to go on writing after crashladder has gone.
            self._restart_output = tempfile.TemporaryFile()  # noqa: SIM115
            self._restart_process = subprocess.Popen(
                attach.restart_command,
                shell=True,
                env={**os.environ, ARGS_VARIABLE: flags},
                stdin=subprocess.DEVNULL,
                stdout=self._restart_output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def url(self) -> str:
        """Return the URL that was given, or else the container's published port."""
        if self._attach.url:
            return _base_url(self._attach.url)
        assert self._container is not None
        return self._container.published_url()

    def environment(self, redactor: Redactor) -> Environment | None:
        """Return the image and the launch of the container, if there is one."""
        return self._container.environment(redactor) if self._container else None

    def state(self) -> ProcessState:
        """Return the container's state. Without a container, the server counts as running."""
        # Until the server has been up, it is only being waited for, so it does not count as dead.
        return self._container.state() if self._container and self._has_been_up else ProcessState(running=True)

    def is_listening(self) -> bool:
        """Return True once the restart command has ended and the container, if there is one, is running.

        Raises UntestableError if the command failed, or if the container's restart policy will not bring it back.
        """
        if self._restart_process is not None:
            if (code := self._restart_process.poll()) is None:
                return False  # what answers may still be the old server
            if code:
                self._restart_output.seek(0)
                said = self._restart_output.read()[-500:].decode(errors="replace").strip()
                raise UntestableError(f"the restart command ended with status {code}: {said}")
        if self._container is None or self._container.find_again():
            return True
        if self._restart_process is None:
            self._container.require_return()
        return False

    def sync_log(self) -> None:
        """Append the server's new lines to this boot's log. From now on, a stopped container counts as dead."""
        self._has_been_up = True
        printed = self._read_log()
        self._boot.log.write(_new_lines(self._log_so_far, printed))
        self._log_so_far = printed

    def stacks(self) -> str:
        """Return the container's stacks, or "" if there is no container."""
        return self._container.stacks() if self._container else ""

    def read_file(self, path: str) -> str:
        """Return the text of a file in the container, or "" if there is no container."""
        return self._container.read_file(path) if self._container else ""

    def kill(self) -> None:
        """Do nothing, because only the user may end this server."""

    def stop(self) -> None:
        """Close the restart command's output, and leave the server running."""
        if self._restart_process is not None:
            self._restart_output.close()

    def _read_log(self, must_work: bool = False) -> bytes:
        """Return the complete lines of the log so far, from the log command or else from the container.

        Raises UntestableError if the shell cannot run the command, or with `must_work` if it fails in any way.
        """
        if command := self._attach.log_command:
            status, printed = _last_output(command)
            cannot_be_run = status in {126, 127}  # the shell's "not executable" and "not found"
            if cannot_be_run or (status and must_work):
                said = printed[-500:].decode(errors="replace").strip()
                raise UntestableError(f"the log command ended with status {status}: {said}")
            return printed[: printed.rfind(b"\n") + 1]
        return self._container.log() if self._container else b""


def _last_output(command: str) -> tuple[int, bytes]:
    """Run the log command. Return its status, and the lines at the end of its output."""
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                command,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=_LOG_COMMAND_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise UntestableError("the log command did not end", cure="it must print the log, not follow it") from None
        size = output.seek(0, os.SEEK_END)
        output.seek(max(size - KEPT_BYTES, 0))
        if size > KEPT_BYTES:
            output.readline()  # skip the line whose start was cut off
        return done.returncode, output.read()


def _new_lines(before: bytes, now: bytes) -> bytes:
    """Return the lines that were added between two outputs of the user's log command.

    The command may print only a tail, or several nodes' logs in a row, so `now` need not start with `before`. A line is
    then new if it occurs more often than it did before.
    """
    if now.startswith(before):
        return now[len(before) :]
    unmatched_old_lines = Counter(before.splitlines(keepends=True))
    lines = []
    for line in now.splitlines(keepends=True):
        unmatched_old_lines[line] -= 1
        if unmatched_old_lines[line] < 0:
            lines.append(line)
    return b"".join(lines)


def _base_url(url: str) -> str:
    """Return a pasted URL without its route, such as /v1/models or /health. Raises UsageError if it is invalid."""
    whole = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(whole)
        # Reading `port` raises ValueError unless it is absent, or a number up to 65535.
        valid = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0 and " " not in whole
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{url} is not a URL such as http://localhost:8000")
    return re.sub(r"(?:/v1(?:/.*)?|/health)?/*$", "", whole)
