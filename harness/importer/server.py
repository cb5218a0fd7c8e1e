"""Builds a scenario's `server` block from a pasted launch, and leaves out the settings that it cannot hold."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from harness.base.credentials import is_secret
from harness.base.errors import UsageError
from harness.base.redact import Redactor
from harness.importer.launch import UNRESOLVED, PastedLaunch, texts, unresolved
from harness.importer.mending import PLACEHOLDER
from harness.scenario.axes import map_text
from harness.scenario.schema import DEFAULT_COMMAND, OWN_KEYS, Server
from harness.scenario.section import first_cause
from harness.scenario.values import as_list

_NETWORK_FLAGS = re.compile(r"host|port|uds|root-path|ssl-.*|enable-ssl-refresh")
_PLACEHOLDER = re.compile(
    rf"(?:^|[/=])(?:{PLACEHOLDER.pattern})(?:$|[/:])|^(?:\.\.\.|\u2026|[xX*]{{3,}}|\{{+[\w. -]+\}}+)$"
)
_KEY_THAT_HOLDS_MARKUP = re.compile(r"^$|_(?:str|tokens?|tag)$")  # here <think> is meant as it is written
_LONGEST_PLACEHOLDER = 200
_NETWORKS = ("host", "bridge")


def is_placeholder(model: str) -> bool:
    """Return True if the name of a model or an image only stands for one, as <model> and /path/to/model do."""
    return bool(_PLACEHOLDER.search(model) or re.search(r"(?i)path[/_-]to|\byour[_/-]", model))


def _stands_for_a_value(value: Any) -> bool:
    return isinstance(value, str) and len(value) < _LONGEST_PLACEHOLDER and is_placeholder(value)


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
        """Return a scenario's `server` block for the pasted launch, whose parsed flags are `flags`.

        A setting that a scenario cannot hold is left out, with a note in the launch. A flag with no key of its own goes
        under `args`. Raise UsageError if the model or the image cannot be used.
        """
        launch = self.launch
        flags = map_text(flags, self._resolve)
        model = self._require("model", str(flags.pop("model")))
        draft_texts = [text for _, text in texts(flags.get("speculative-config"))]
        server = self._how_it_starts([model, *draft_texts])
        server["model"] = model
        may_be_relative_path = not re.match(r"[/~.]", model) and not UNRESOLVED.match(model)
        if launch.folder and may_be_relative_path:
            launch.cautions.append(f"the launch runs in {launch.folder}; if {model} is a folder there, write its path")
        if re.match(r"\.\.?(?:/|$)", model) and not launch.image:
            launch.cautions.append(f"the model {model} now starts from the scenario's folder; write its whole path")
        if launch.nodes > 1:
            server["nodes"] = self._kept_value("the number of nodes", "nodes", launch.nodes)
        self._remove_host_flags(flags)
        server |= self._take_own_keys(flags)
        server["args"] = self._kept_entries(prefix="--", key="args", entries=flags)
        stand_ins = [f"--{flag}" for flag, value in server["args"].items() if _stands_for_a_value(value)]
        launch.cautions += [f"the value of {flag} looks like a placeholder" for flag in stand_ins]
        env = {name: self._env_value(name) for name in launch.env}
        server["env"] = self._kept_entries(prefix="", key="env", entries=env)
        return {key: value for key, value in server.items() if value is not None and value != {}}

    def _how_it_starts(self, models: list[str]) -> dict[str, Any]:
        """Return the keys of a `server` block that say how vLLM starts: `image`, `container`, `venv` and `command`.

        `models` has the names or paths of the model and of any draft model, since a container's volume may hold them.
        """
        launch = self.launch
        keys: dict[str, Any] = {"vllm": launch.version, "image": launch.image and self._require("image", launch.image)}
        keys["container"] = self._kept_container(models)
        if launch.venv:
            keys["venv"] = self._kept_value("the virtual environment", "venv", self._with_tilde(launch.venv))
        if launch.command and tuple(launch.command) != DEFAULT_COMMAND:
            keys["command"] = self._kept_value(
                "the command", "command", [self._resolve(word) for word in launch.command]
            )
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
        """Remove the flags that have their own key in a scenario's `server` block, and return their values by key.

        The value of one that cannot be kept is None.
        """
        keys: dict[str, Any] = {}
        for flag, key in OWN_KEYS.items():
            value = flags.pop(flag, None)
            if key == "speculative" and isinstance(value, dict):
                keys[key] = self._kept_speculative(value)
            elif value is not None:
                keys[key] = self._kept_value(f"--{flag}", key, value)
        return keys

    def _with_tilde(self, text: str) -> str:
        """Write a leading $HOME as ~."""
        if not re.match(f"{unresolved('HOME')}(/|:|$)", text):
            return text
        self.launch.cautions.append("the paste refers to your variable HOME, which is written as ~")
        return text.replace(unresolved("HOME"), "~", 1)

    def _resolve(self, text: str) -> str:
        """Return a value with a leading `./` or `../` joined to the launch's working folder, and $HOME written as ~."""
        if self.launch.folder and text.startswith(("./", "../")):
            text = str(PurePosixPath(self.launch.folder, text))
            # Joining drops a leading `./`. Put it back, so that a relative path still reads as a path.
            text = text if re.match(r"[/~]|\.\./", text) or UNRESOLVED.match(text) else f"./{text}"
        return self._with_tilde(text)

    def _env_value(self, name: str) -> str:
        """Return the value of a variable of the launch. Of one that extends itself, as in `A=$A:x`, keep what it adds.

        That would take away the folders of PATH, or those that an image sets. These keep the marker for their unknown
        earlier value, and so are left out.
        """
        value = self._resolve(self.launch.env[name])
        added_parts = [part for part in value.split(":") if part != unresolved(name)]
        if (
            name != "PATH"
            and not (self.launch.image or self.launch.version)
            and added_parts
            and unresolved(name) in value.split(":")
        ):
            self.launch.cautions.append(f"{name} adds to your variable {name}; only what it adds is kept")
            return ":".join(added_parts)
        return value

    def _require(self, what: str, text: str) -> str:
        """Check and return the `text` of a setting that cannot be left out. `what` names it, such as "model".

        A placeholder, or a variable that the paste does not set, stays and gets a caution. Raise UsageError if the text
        holds a secret, or comes from a command's output or from an argument of the script.
        """
        unset_variables = UNRESOLVED.findall(text)
        # The marker of a command's output has an empty name, and that of an argument has its number.
        if not all(name.isidentifier() for name in unset_variables):
            raise UsageError(
                f"line {self.launch.line}: the {what} comes from a command or an argument", cure="write it out"
            )
        for name in unset_variables:
            self.launch.cautions.append(
                f"the {what} refers to your variable {name}, which the paste does not set; set it, or write the value"
            )
        if is_placeholder(text):
            self.launch.cautions.append(f"the {what} {text} looks like a placeholder")
        # A new Redactor knows none of the paste's values, so it finds only what has the form of a secret.
        if Redactor().text(text) != text or any(is_secret(name, "") for name in unset_variables):
            raise UsageError(f"line {self.launch.line}: the {what} holds a secret", cure="take it out of the paste")
        return text

    def _reason_to_omit(self, what: str, value: Any) -> str | None:
        """Return why the value of the setting `what` must be left out of the scenario, or None if it can be kept.

        It must if it is a secret, a placeholder or damaged, or depends on a variable or a command that the paste does
        not give. The launch gets a caution for each such variable, unless the setting is a credential.
        """
        named_texts = list(texts(value, what.lstrip("-")))
        unset_variables = [name for _, text in named_texts for name in UNRESOLVED.findall(text)]
        is_credential = any(is_secret(name, "") for name, _ in named_texts)
        is_empty = any(not text for _, text in named_texts)
        if is_credential and (unset_variables or is_empty):
            return "it is for a secret"  # even an empty one would hide the user's own
        if not unset_variables:
            return self._flaw_in(named_texts)
        for name in filter(str.isidentifier, unset_variables):
            self.launch.cautions.append(f"{what} refers to your variable {name}, which was not read")
        if "" in unset_variables:  # the output of a command
            return "the paste does not give its value, and no command in it is run"
        return "the paste does not give its value"

    def _flaw_in(self, named_texts: list[tuple[str, str]]) -> str | None:
        """Return the reason to leave a value out if it holds a secret, a placeholder or damaged text, or else None.

        `named_texts` has a (key, text) pair for each text in the value.
        """
        if any(text and (is_secret(name, text) or self.redactor.text(text) != text) for name, text in named_texts):
            return "it holds a secret"
        if any(_PLACEHOLDER.search(text) for name, text in named_texts if not _KEY_THAT_HOLDS_MARKUP.search(name)):
            return "its value is a placeholder"
        if any("\ufffd" in text for _, text in named_texts):
            return "it is not UTF-8 text"
        return None

    def _validated(self, what: str, value: Any, as_server_keys: Callable[[Any], dict[str, Any]]) -> Server | None:
        """Validate one pasted setting alone, and return a `Server` that has only this setting and a dummy model.

        `as_server_keys` puts the value where it belongs in a `server` block. If the value is invalid, or is unfit to
        keep, as a secret is, add a note that names it as `what` to the launch and return None.
        """
        if not (cause := self._reason_to_omit(what, value)):
            try:
                return Server.model_validate({"model": "m"} | as_server_keys(value))
            except ValidationError as error:
                cause = f"it is not valid: {first_cause(error)}"
        self.launch.left_out.append(f"{what}, since {cause}")
        return None

    def _kept_value(self, what: str, key: str, value: Any) -> Any:
        """Return the parsed value for a key of `server`, or None if it is left out."""
        checked = self._validated(what, value, lambda value: {key: value})
        return checked and checked.model_dump(mode="json")[key]

    def _kept_entries(self, prefix: str, key: str, entries: dict[str, Any]) -> dict[str, Any]:
        """Validate each entry of the mapping `server.<key>` alone, and return the parsed entries that are kept.

        Each other entry gets a note in the launch, which names it with `prefix` before it, such as `--`.
        """
        kept: dict[str, Any] = {}
        for name, value in entries.items():
            if checked := self._validated(prefix + name, {name: value}, lambda entry: {key: entry}):
                kept |= getattr(checked, key) or {}
        return kept

    def _kept_speculative(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the entries of a speculative config that a scenario can hold. The others get a note in the launch.

        The draft model is never left out: it is checked as the main model is, which may raise UsageError.
        """
        config = {key: value for key, value in config.items() if value is not None}
        draft_model = config.get("model")
        if isinstance(draft_model, str):
            config = config | {"model": "draft"}  # a stand-in that passes the checks for the other entries
        kept = self._kept_entries(prefix="speculative.", key="speculative", entries=config)
        return kept | {"model": self._require("draft model", draft_model)} if isinstance(draft_model, str) else kept

    def _kept_container(self, models: list[str]) -> dict[str, Any]:
        """Return the launch's container settings that a scenario can hold. The others get a note in the launch.

        Values stay as they were written, except that booleans are parsed. `models` has the names or paths of the model
        and of any draft model, since a volume may hold them.
        """
        kept: dict[str, Any] = {}
        for key, value in self.launch.container.items():
            if key == "volumes":
                volumes = (self._kept_volume(volume, models) for volume in as_list(value or []))
                kept[key] = [volume for volume in volumes if volume]
            elif note := _why_unusable(key, value):
                self.launch.left_out.append(note)
            elif checked := self._validated(f"container.{key}", {key: value}, lambda entry: {"container": entry}):
                parsed = getattr(checked.container, key)
                kept[key] = parsed if isinstance(parsed, bool) else value
        # An empty entrypoint has a meaning: it turns off the image's own.
        return {key: value for key, value in kept.items() if value != [] or key == "entrypoint"}

    def _kept_volume(self, volume: Any, models: list[str]) -> Any:
        """Return a container's volume for the scenario, or None if it is left out, with a note in the launch.

        Compose's long form becomes SOURCE:TARGET[:ro]. A volume that holds one of the paths in `models` is needed, so
        it is kept even if its source has a variable that the paste does not set.
        """
        if isinstance(volume, dict) and "source" in volume:
            volume = f"{volume['source']}:{volume.get('target')}" + (":ro" if volume.get("read_only") else "")
        if isinstance(volume, str):
            volume = self._resolve(volume)
            source, target = f"{volume}:".split(":")[:2]  # the added colon gives an empty target if there is none
            holds_model = target.startswith("/") and any(PurePosixPath(path).is_relative_to(target) for path in models)
            # A command's output or a script's argument, unlike a named variable, is nothing that the user can set.
            can_be_set = all(map(str.isidentifier, UNRESOLVED.findall(volume)))
            if holds_model and UNRESOLVED.search(source) and can_be_set:
                return self._require("model's volume", volume)
        valid = self._validated(f"the volume {volume}", [volume], lambda volumes: {"container": {"volumes": volumes}})
        return volume if valid else None
