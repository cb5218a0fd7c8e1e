"""Runs an image through a command such as `apptainer exec --nv {image}`, where there is no Docker."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.base.credentials import is_secret
from harness.base.errors import UntestableError, UsageError
from harness.base.files import require_path
from harness.base.terms import Say
from harness.records.build import Build
from harness.records.launch import Launch
from harness.records.wrappers import Prefix
from harness.runtime.checkup import BuildToCheck, Item
from harness.runtime.machine.ports import LOOPBACK
from harness.runtime.process import ProcessRuntime
from harness.runtime.protocol import Handle
from harness.scenario.local_paths import with_host_paths
from harness.scenario.schema import Server

_NEED_A_SCHEME = {"apptainer", "singularity"}


class LauncherRuntime(ProcessRuntime):
    """The `Runtime` that starts each server as a process, inside the launcher's command."""

    name = "launcher"
    ignored = ("venv", "container")

    def __init__(self, launcher: str, pins: Mapping[str, str]) -> None:
        """`launcher` is the command that runs an image, with `{image}` in it. Raises UsageError if it is not valid."""
        super().__init__(pins)
        try:
            self._words = shlex.split(launcher)
        except ValueError as error:
            raise UsageError(f"--launcher: {error}") from None
        if "{image}" not in launcher:
            raise UsageError("--launcher needs {image} where the image goes: 'apptainer exec --nv {image}'")

    def variables_for_ci_image(self) -> dict[str, str]:
        """Make a GPU sync a warning, which ends no server. A launcher cannot unset what the image sets."""
        return {"VLLM_GPU_SYNC_CHECK": "warn"}

    def check_machine(self, builds: Sequence[BuildToCheck], *, has_gpus: bool) -> Iterator[Item]:
        """Yield the lines of `doctor` on whether the launcher exists, and on each image that is a local file."""
        if path := shutil.which(self._words[0]):
            yield Item("ok", "launcher", path)
        else:
            yield Item("problem", "launcher", f"{self._words[0]} is not on the PATH", "install it, or load its module")
        for build in builds:
            if build.name.startswith("/"):
                yield from super().check_machine([build], has_gpus=has_gpus)
            else:
                yield Item("warning", build.name, "was not checked, because the launcher would fetch it")

    def prepare(self, server: Server, say: Say) -> None:
        """Fetch the models, and check that the launcher can run the image."""
        require_path(server.image or "", "the image")
        on_host = self.on_host(server)
        self.program(on_host)  # raises if the launcher is not found
        self.fetch(on_host, say)
        # The first use of an image fetches and converts it, and that must not count as a boot, or as a crash.
        say(f"preparing {server.image}")
        try:
            self.run_once(on_host, ["true"], seconds=None)
        except UntestableError as error:
            raise UntestableError(f"the launcher cannot run {server.image}: {error}") from None

    def on_host(self, server: Server) -> Server:
        """Replace each path in a volume by its path on the host, since a launcher mounts nothing."""
        return with_host_paths(server)

    def program(self, server: Server) -> str:
        """Return the path of the launcher. Raises UntestableError if it is not found."""
        if program := shutil.which(self._words[0]):
            return program
        raise UntestableError(f"the launcher {self._words[0]} was not found")

    def build(self, server: Server) -> Build:
        """Return the build, which a launcher knows by its image's name."""
        return Build(image=self._image(server))

    def identity(self, server: Server) -> Handle:
        """Return the image, and its digest if its name has one, for the journal."""
        image = self._image(server)
        return {"image": image, "digest": image.removeprefix("docker://") if "@" in image else None}

    def wrapped(self, server: Server, words: list[str], variables: Mapping[str, str]) -> list[str]:
        """Return the launcher's command that runs `words` in the image with these variables."""
        return self._prefix(server).words(words, _without_secrets(variables))

    def launch(self, server: Server, port: int) -> Launch:
        """Return the launch for a person to repeat, launcher included."""
        return Launch.of(server, LOOPBACK, port).with_env(_without_secrets(server.env)).inside(self._prefix(server))

    def interpreter(self, server: Server) -> str:
        """Return the name of the image's Python."""
        return "python3"

    def _prefix(self, server: Server) -> Prefix:
        return Prefix(launcher=tuple(word.replace("{image}", self._image(server)) for word in self._words))

    def _image(self, server: Server) -> str:
        """Return the server's image as the launcher takes it: the exact one, if its tag has been pinned for this run.

        Apptainer and Singularity need `docker://` before a registry's image. It is added unless the launcher's command
        already has something attached to `{image}`.
        """
        image = self.pins.get(server.image or "", server.image or "")
        if image.startswith("/") or "://" in image:
            return image
        needs_scheme = "{image}" in self._words and Path(self._words[0]).name in _NEED_A_SCHEME
        return f"docker://{image}" if needs_scheme else image


def _without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that may stand in a command, which `ps` shows. The server inherits the others."""
    return {name: value for name, value in variables.items() if not is_secret(name, value)}
