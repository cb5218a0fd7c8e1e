"""Builds a scenario's `server` block from a pasted launch, and leaves out the settings that it cannot hold."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from harness.base.credentials import is_secret
from harness.base.errors import UsageError
from harness.base.redact import Redactor
from harness.importer.launch import UNRESOLVED, PastedLaunch, unresolved
from harness.importer.shell import PLACEHOLDER
from harness.scenario.axes import map_text
from harness.scenario.schema import DEFAULT_COMMAND, OWN_KEYS, Server
from harness.scenario.section import first_cause
from harness.scenario.values import as_list

_NETWORK_FLAGS = re.compile(r"host|port|uds|root-path|ssl-.*|enable-ssl-refresh")
_PLACEHOLDER = re.compile(rf"(?:^|/){PLACEHOLDER.pattern}(?:$|[/:])|^(?:\.\.\.|\u2026|[xX*]{{3,}}|\{{+ ?[\w.]+ ?\}}+)$")
# In a model's config, a key such as classifier_from_token names a token of the vocabulary, and no credential.
_VOCABULARY_KEY = re.compile(r"(?!.*(?:hf|hub|api|auth|access|bearer|secret|session|refresh))[a-z\d_]{1,80}_token")
_VOCABULARY_TOKEN = re.compile(r"<.*>|\[.*\]|\s?[^\W\d]{0,14}|\d{1,7}|\W+")
_HOLDS_MARKUP = re.compile(r"^$|_(?:str|tokens?|tag)$")  # here <think> is meant as it is written
_NETWORKS = ("host", "bridge")


def texts(data: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each value in the data as text, with its key. Each key, and each token of a vocabulary, has no name."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield "", str(key)
            yield from texts(value, str(key))
    elif isinstance(data, list):
        for item in data:
            yield from texts(item, name)
    elif data is not None and not isinstance(data, bool):
        is_word = _VOCABULARY_KEY.fullmatch(name[:100]) and _VOCABULARY_TOKEN.fullmatch(str(data))
        yield "" if is_word else name, str(data)


def _why_unusable(key: str, value: Any) -> str | None:
    """Return a note if a container's setting cannot be used in a scenario, or else None."""
    if key == "network_mode" and value not in _NETWORKS:
        return f"the network {value}: it exists only on the reporter's machine"
    if key == "restart":
        return "the restart policy: crashladder boots the server again by itself"
    if key == "gpus" and str(value) == "0":
        return "gpus 0: it may mean none or the first; write none or device=0"
    return None


@dataclass
class Builder:
    """Builds the `server` block of one launch, and adds a note to the launch for each setting that it leaves out."""

    launch: PastedLaunch
    redactor: Redactor

    def server(self, flags: dict[str, Any]) -> dict[str, Any]:
        """Return the `server` block for the launch, whose parsed flags are `flags`."""
        launch = self.launch
        flags = map_text(flags, self._resolve)
        model = self._required("model", str(flags.pop("model")))
        draft_texts = [text for _, text in texts(flags.get("speculative-config"))]
        server = self._how_it_starts([model, *draft_texts])
        server["model"] = model
        if launch.folder and not re.match(r"[/~.]", model) and not UNRESOLVED.match(model):
            launch.cautions.append(f"the launch runs in {launch.folder}; if {model} is a folder there, write its path")
        if launch.nodes > 1:
            server["nodes"] = self._kept("the number of nodes", "nodes", launch.nodes)
        self._remove_host_flags(flags)
        server |= self._take_own_keys(flags)
        server["args"] = self._kept_entries("--", "args", flags)
        server["env"] = self._kept_entries("", "env", {name: self._env_value(name) for name in launch.env})
        return {key: value for key, value in server.items() if value is not None and value != {}}

    def _how_it_starts(self, models: list[str]) -> dict[str, Any]:
        """Return the keys `image`, `container`, `venv` and `command`. A volume may have to provide one of `models`."""
        launch = self.launch
        keys: dict[str, Any] = {"image": launch.image and self._required("image", launch.image)}
        keys["container"] = self._kept_container(models)
        if launch.venv:
            keys["venv"] = self._kept("the virtual environment", "venv", self._with_tilde(launch.venv))
        if launch.command and tuple(launch.command) != DEFAULT_COMMAND:
            keys["command"] = self._kept("the command", "command", [self._resolve(word) for word in launch.command])
        return keys

    def _remove_host_flags(self, flags: dict[str, Any]) -> None:
        """Remove the flags that choose the address and the GPUs, which crashladder does itself, and note them."""
        network = [flag for flag in flags if _NETWORK_FLAGS.fullmatch(flag)]
        for flag in network:
            del flags[flag]
        left_out = self.launch.left_out
        if network:
            names = ", ".join(f"--{flag}" for flag in network)
            left_out.append(f"{names}: crashladder serves plain HTTP on a free loopback port")
        if flags.pop("device-ids", None) is not None:
            left_out.append("--device-ids: it names the reporter's GPUs, and crashladder assigns this machine's")

    def _take_own_keys(self, flags: dict[str, Any]) -> dict[str, Any]:
        """Remove the flags that have a key of their own in the `server` block, and return their values by that key."""
        keys: dict[str, Any] = {}
        for flag, key in OWN_KEYS.items():
            value = flags.pop(flag, None)
            if key == "speculative" and isinstance(value, dict):
                keys[key] = self._kept_speculative(value)
            elif value is not None:
                keys[key] = self._kept(f"--{flag}", key, value)
        return keys

    def _with_tilde(self, text: str) -> str:
        """Write a leading $HOME as ~."""
        if not re.match(f"{unresolved('HOME')}(/|:|$)", text):
            return text
        self.launch.cautions.append("the paste refers to your variable HOME, which is written as ~")
        return text.replace(unresolved("HOME"), "~", 1)

    def _resolve(self, text: str) -> str:
        """Resolve a relative path from the folder of the launch, and write $HOME as ~."""
        if self.launch.folder and text.startswith(("./", "../")):
            text = str(PurePosixPath(self.launch.folder, text))
            text = text if re.match(r"[/~]|\.\./", text) or UNRESOLVED.match(text) else f"./{text}"
        return self._with_tilde(text)

    def _env_value(self, name: str) -> str:
        """Return the value of a variable. For one that extends itself, as in `A=$A:x`, keep only what it adds."""
        value = self._resolve(self.launch.env[name])
        parts = [part for part in value.split(":") if part != unresolved(name)]
        if name != "PATH" and parts and unresolved(name) in value.split(":"):
            self.launch.cautions.append(f"{name} adds to your variable {name}; only what it adds is kept")
            return ":".join(parts)
        return value

    def _required(self, what: str, text: str) -> str:
        """Check a setting that cannot be left out, such as the model. An unresolved variable in it stays a variable."""
        names = UNRESOLVED.findall(text)
        if not all(name.isidentifier() for name in names):
            raise UsageError(
                f"line {self.launch.line}: the {what} comes from a command or an argument", cure="write it out"
            )
        for name in names:
            self.launch.cautions.append(
                f"the {what} refers to your variable {name}, which the paste does not set; set it, or write the value"
            )
        if _PLACEHOLDER.search(text) or re.search(r"(?i)path[/_-]to|\byour[_/-]", text):
            self.launch.cautions.append(f"the {what} {text} looks like a placeholder")
        if Redactor().text(text) != text or any(is_secret(name, "") for name in names):
            raise UsageError(f"line {self.launch.line}: the {what} holds a secret", cure="take it out of the paste")
        return text

    def _reason_to_omit(self, what: str, value: Any) -> str | None:
        """Return why a value must be left out, such as that it holds a secret, or None if it can be kept."""
        named_texts = list(texts(value, what.lstrip("-")))
        variables = [name for _, text in named_texts for name in UNRESOLVED.findall(text)]
        is_credential = any(is_secret(name, "") for name, _ in named_texts)
        is_empty = any(not text for _, text in named_texts)
        if is_credential and (variables or is_empty):
            return "it is for a secret"  # even an empty one would hide the user's own
        if not variables:
            return self._flaw_in(named_texts)
        for name in filter(str.isidentifier, variables):
            self.launch.cautions.append(f"{what} refers to your variable {name}, which was not read")
        if "" in variables:  # the output of a command
            return "the paste does not give its value, and no command in it is run"
        return "the paste does not give its value"

    def _flaw_in(self, named_texts: list[tuple[str, str]]) -> str | None:
        """Say so if one of the texts is a secret, a placeholder or damaged. Each is paired with its key."""
        if any(text and (is_secret(name, text) or self.redactor.text(text) != text) for name, text in named_texts):
            return "it holds a secret"
        if any(_PLACEHOLDER.search(text) for name, text in named_texts if not _HOLDS_MARKUP.search(name)):
            return "its value is a placeholder"
        if any("\ufffd" in text for _, text in named_texts):
            return "it is not UTF-8 text"
        return None

    def _checked(self, what: str, value: Any, placed: Callable[[Any], dict[str, Any]]) -> Server | None:
        """Return a server with only this value, where `placed` puts it. If it is refused, note why and return None."""
        if not (cause := self._reason_to_omit(what, value)):
            try:
                return Server.model_validate({"model": "m"} | placed(value))
            except ValidationError as error:
                cause = f"it is not valid: {first_cause(error)}"
        self.launch.left_out.append(f"{what}, since {cause}")
        return None

    def _kept(self, what: str, key: str, value: Any) -> Any:
        """Return the parsed value for a key of `server`, or None if it is left out."""
        checked = self._checked(what, value, lambda value: {key: value})
        return checked and checked.model_dump(mode="json")[key]

    def _kept_entries(self, prefix: str, key: str, entries: dict[str, Any]) -> dict[str, Any]:
        """Check each entry of the block `server.<key>` separately, and return those that are kept."""
        kept: dict[str, Any] = {}
        for name, value in entries.items():
            if checked := self._checked(prefix + name, {name: value}, lambda entry: {key: entry}):
                kept |= getattr(checked, key) or {}
        return kept

    def _kept_speculative(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the keys of a speculative config that are kept. The draft model is never left out."""
        config = {key: value for key, value in config.items() if value is not None}
        draft = config.get("model")
        if isinstance(draft, str):
            config = config | {"model": "draft"}
        kept = self._kept_entries("speculative.", "speculative", config)
        return kept | {"model": self._required("draft model", draft)} if isinstance(draft, str) else kept

    def _kept_container(self, models: list[str]) -> dict[str, Any]:
        """Return the container settings that are kept. `models` has the paths that a volume may have to provide."""
        kept: dict[str, Any] = {}
        for key, value in self.launch.container.items():
            if key == "volumes":
                volumes = (self._kept_volume(volume, models) for volume in as_list(value or []))
                kept[key] = [volume for volume in volumes if volume]
            elif note := _why_unusable(key, value):
                self.launch.left_out.append(note)
            elif checked := self._checked(f"container.{key}", {key: value}, lambda entry: {"container": entry}):
                parsed = getattr(checked.container, key)
                kept[key] = parsed if isinstance(parsed, bool) else value
        return {key: value for key, value in kept.items() if value != [] or key == "entrypoint"}

    def _kept_volume(self, volume: Any, models: list[str]) -> Any:
        """Return a volume, or None if it is left out. One that holds a model may keep an unresolved variable."""
        if isinstance(volume, dict) and "source" in volume:
            volume = f"{volume['source']}:{volume.get('target')}" + (":ro" if volume.get("read_only") else "")
        if isinstance(volume, str):
            volume = self._resolve(volume)
            source, target = f"{volume}:".split(":")[:2]
            holds_model = target.startswith("/") and any(PurePosixPath(path).is_relative_to(target) for path in models)
            if holds_model and UNRESOLVED.search(source) and all(map(str.isidentifier, UNRESOLVED.findall(volume))):
                return self._required("model's volume", volume)
        valid = self._checked(f"the volume {volume}", [volume], lambda volumes: {"container": {"volumes": volumes}})
        return valid and volume
