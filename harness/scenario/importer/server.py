"""Makes a scenario's `server` from a launch, leaving out each setting that cannot stand in one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from harness.base.errors import UsageError
from harness.base.redact import Redactor, is_secret
from harness.scenario.axes import map_text
from harness.scenario.importer.launch import UNRESOLVED, PastedLaunch, unresolved
from harness.scenario.importer.shell import PLACEHOLDER
from harness.scenario.schema import DEFAULT_COMMAND, OWN_KEYS, Server
from harness.scenario.section import first_cause
from harness.scenario.values import as_list

_OURS = re.compile(r"host|port|uds|root-path|ssl-.*|enable-ssl-refresh")
_PLACEHOLDER = re.compile(rf"(?:^|/){PLACEHOLDER.pattern}(?:$|[/:])|^(?:\.\.\.|\u2026|[xX*]{{3,}})$")
_NETWORKS = ("host", "bridge")


def texts(data: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Every value, with the name that it stands under."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield "", str(key)
            yield from texts(value, str(key))
    elif isinstance(data, list):
        for item in data:
            yield from texts(item, name)
    elif data is not None and not isinstance(data, bool):
        yield name, str(data)


@dataclass
class Builder:
    launch: PastedLaunch
    redactor: Redactor

    def server(self, flags: dict[str, Any]) -> dict[str, Any]:
        launch = self.launch
        flags = map_text(flags, self._path)
        model = self._needed("model", str(flags.pop("model")))
        server: dict[str, Any] = {"image": launch.image and self._needed("image", launch.image)}
        server["container"] = self._container([model, *(text for _, text in texts(flags.get("speculative-config")))])
        if launch.venv:
            server["venv"] = self._kept("the virtual environment", "venv", self._home(launch.venv))
        if launch.command and tuple(launch.command) != DEFAULT_COMMAND:
            server["command"] = self._kept("the command", "command", [self._path(word) for word in launch.command])
        server["model"] = model
        if ours := [f"--{flag}" for flag in flags if _OURS.fullmatch(flag)]:
            launch.left_out.append(f"{', '.join(ours)}: crashladder serves plain HTTP on a free loopback port")
        for flag, key in OWN_KEYS.items():
            if (value := flags.pop(flag, None)) is not None:
                by_key = key == "speculative" and isinstance(value, dict)
                server[key] = self._speculative(value) if by_key else self._kept(f"--{flag}", key, value)
        args = {flag: value for flag, value in flags.items() if not _OURS.fullmatch(flag)}
        server["args"] = self._entries("--", "args", args)
        server["env"] = self._entries("", "env", {name: self._variable(name) for name in launch.env})
        return {key: value for key, value in server.items() if value is not None and value != {}}

    def _home(self, text: str) -> str:
        if not re.match(f"{unresolved('HOME')}(/|:|$)", text):
            return text
        self.launch.cautions.append("the paste refers to your variable HOME, which is written as ~")
        return text.replace(unresolved("HOME"), "~", 1)

    def _path(self, text: str) -> str:
        if self.launch.folder and text.startswith(("./", "../")):
            text = str(PurePosixPath(self.launch.folder, text))
            text = text if re.match(r"[/~]|\.\./", text) or UNRESOLVED.match(text) else f"./{text}"
        return self._home(text)

    def _variable(self, name: str) -> str:
        value = self._path(self.launch.env[name])
        parts = [part for part in value.split(":") if part != unresolved(name)]
        if name != "PATH" and parts and unresolved(name) in value.split(":"):
            self.launch.cautions.append(f"{name} adds to your variable {name}; only what it adds is kept")
            return ":".join(parts)
        return value

    def _needed(self, what: str, text: str) -> str:
        """A setting without which nothing runs, so that a variable in it has to stay one."""
        names = UNRESOLVED.findall(text)
        if not all(name.isidentifier() for name in names):
            raise UsageError(f"line {self.launch.line}: the {what} comes from a command or an argument; write it out")
        for name in names:
            self.launch.cautions.append(
                f"the {what} refers to your variable {name}, which the paste does not set; set it, or write the value"
            )
        if _PLACEHOLDER.search(text) or re.search(r"(?i)path[/_-]to|\byour[_-]", text):
            self.launch.cautions.append(f"the {what} {text} looks like a placeholder")
        if Redactor().text(text) != text or any(is_secret(name, "") for name in names):
            raise UsageError(f"line {self.launch.line}: the {what} holds a secret; take it out of the paste")
        return text

    def _objection(self, what: str, value: Any) -> str | None:
        found = list(texts(value, what.lstrip("-")))
        names = [name for _, text in found for name in UNRESOLVED.findall(text)]
        for name in filter(str.isidentifier, names):
            self.launch.cautions.append(f"{what} refers to your variable {name}, which was not read")
        if names:
            return "the paste does not give its value" + (", and no command in it is run" if "" in names else "")
        if any(text and (is_secret(name, text) or self.redactor.text(text) != text) for name, text in found):
            return "it holds a secret"
        if any(_PLACEHOLDER.search(text) for _, text in found):
            return "its value is a placeholder"
        if any("\ufffd" in text for _, text in found):
            return "it is not UTF-8 text"
        return None

    def _checked(self, what: str, value: Any, placed: Callable[[Any], dict[str, Any]]) -> Server | None:
        if not (cause := self._objection(what, value)):
            try:
                return Server.model_validate({"model": "m"} | placed(value))
            except ValidationError as error:
                cause = f"it is not valid: {first_cause(error)}"
        self.launch.left_out.append(f"{what}, since {cause}")
        return None

    def _kept(self, what: str, key: str, value: Any) -> Any:
        checked = self._checked(what, value, lambda value: {key: value})
        return checked and checked.model_dump(mode="json")[key]

    def _entries(self, prefix: str, key: str, entries: dict[str, Any]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for name, value in entries.items():
            if checked := self._checked(prefix + name, {name: value}, lambda entry: {key: entry}):
                kept |= getattr(checked, key) or {}
        return kept

    def _speculative(self, config: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in config.items() if value is not None}
        draft = config.get("model")
        if isinstance(draft, str):
            config = config | {"model": "draft"}
        kept = self._entries("speculative.", "speculative", config)
        return kept | {"model": self._needed("draft model", draft)} if isinstance(draft, str) else kept

    def _container(self, models: list[str]) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, value in self.launch.container.items():
            if key == "volumes":
                volumes = (self._volume(volume, models) for volume in as_list(value or []))
                kept[key] = [volume for volume in volumes if volume]
            elif key == "network_mode" and value not in _NETWORKS:
                self.launch.left_out.append(f"the network {value}: it is the reporter's own")
            elif key == "restart":
                self.launch.left_out.append("the restart policy: crashladder boots the server again by itself")
            elif key == "gpus" and str(value) == "0":
                self.launch.left_out.append("gpus 0: it may mean none or the first; write none or device=0")
            elif checked := self._checked(f"container.{key}", {key: value}, lambda entry: {"container": entry}):
                parsed = getattr(checked.container, key)
                kept[key] = parsed if isinstance(parsed, bool) else value
        return {key: value for key, value in kept.items() if value != [] or key == "entrypoint"}

    def _volume(self, volume: Any, models: list[str]) -> Any:
        if isinstance(volume, dict) and "source" in volume:
            volume = f"{volume['source']}:{volume.get('target')}" + (":ro" if volume.get("read_only") else "")
        if isinstance(volume, str):
            volume = self._path(volume)
            source, target = f"{volume}:".split(":")[:2]
            holds_model = target.startswith("/") and any(PurePosixPath(path).is_relative_to(target) for path in models)
            if holds_model and UNRESOLVED.search(source) and all(map(str.isidentifier, UNRESOLVED.findall(volume))):
                return self._needed("model's volume", volume)
        valid = self._checked(f"the volume {volume}", [volume], lambda volumes: {"container": {"volumes": volumes}})
        return valid and volume
