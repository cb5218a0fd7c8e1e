"""Runs an image through a command such as `apptainer exec --nv {image}`, where there is no Docker."""

import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from harness.base.errors import UntestableError, UsageError
from harness.base.redact import is_secret
from harness.base.terms import Say
from harness.models import hub
from harness.runtime.launch import Launch
from harness.runtime.node.ports import LOOPBACK
from harness.runtime.process import ProcessRuntime, require_path
from harness.runtime.protocol import Handle
from harness.runtime.traits import LAUNCHER
from harness.scenario import axes, serve
from harness.scenario.schema import Server

_TAKE_A_SCHEME = {"apptainer", "singularity"}


class LauncherRuntime(ProcessRuntime):
    traits = LAUNCHER

    def __init__(self, launcher: str, pins: Mapping[str, str]) -> None:
        try:
            self._words = shlex.split(launcher)
        except ValueError as error:
            raise UsageError(f"--launcher: {error}") from None
        if "{image}" not in launcher:
            raise UsageError("--launcher needs {image} where the image goes: 'apptainer exec --nv {image}'")
        self._pins = pins

    def ignores(self, setting: tuple[str, ...]) -> bool:
        return setting[:2] in {("server", "venv"), ("server", "container")}

    def prepare(self, server: Server, say: Say) -> None:
        require_path(server.image or "", "the image")
        here = self.on_host(server)
        self.program(here)
        hub.fetch(here, Path(hub.own_cache(here) or hub.default_cache()), say)
        # The first use of an image fetches and converts it, and that must not count as a boot, or as a crash.
        say(f"preparing {server.image}")
        try:
            self.run_once(here, ["true"], seconds=None)
        except UntestableError as error:
            raise UntestableError(f"the launcher cannot run {server.image}: {error}") from None

    def on_host(self, server: Server) -> Server:
        """Nothing is mounted, so a path in a volume becomes the path that lies behind it."""

        def moved(text: str) -> str:
            return str(server.container.host_path(text) or text) if text.startswith("/") else text

        return Server.model_validate(
            axes.map_text(server.model_dump(mode="json", exclude={"container", "venv"}), moved)
        )

    def program(self, server: Server) -> str:
        if program := shutil.which(self._words[0]):
            return program
        raise UntestableError(f"the launcher {self._words[0]} was not found")

    def build(self, server: Server) -> str:
        return self._image(server)

    def identity(self, server: Server) -> Handle:
        image = self._image(server)
        return {"image": image, "digest": image.removeprefix("docker://") if "@" in image else None}

    def wrapped(self, server: Server, words: list[str], variables: Mapping[str, str]) -> list[str]:
        # An image's own variables win over inherited ones, so ours are set inside. Secrets stay out of `ps`.
        inside = [f"{name}={value}" for name, value in variables.items() if not is_secret(name, value)]
        return [*(word.replace("{image}", self._image(server)) for word in self._words), "env", *inside, *words]

    def launch(self, server: Server, port: int) -> Launch:
        words = self.wrapped(server, serve.command_line(server, LOOPBACK, port), server.env)
        return Launch(command=tuple(words), port=str(port))

    def interpreter(self, server: Server) -> str:
        return "python3"

    def _image(self, server: Server) -> str:
        image = self._pins.get(server.image or "", server.image or "")
        if image.startswith("/") or "://" in image:
            return image
        bare = "{image}" in self._words and Path(self._words[0]).name in _TAKE_A_SCHEME
        return f"docker://{image}" if bare else image
