"""Finds a server's model configs, on disk or on the Hub, and derives its limits from them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.base.errors import UntestableError
from harness.models import hub
from harness.models.limits import ModelLimits, model_limits, overridden
from harness.releases import builds
from harness.releases.builds import KnownBuild
from harness.releases.facts import Behaviour
from harness.releases.history import ROPE_KEYS
from harness.scenario.release import build_of
from harness.scenario.schema import Server
from harness.scenario.speculative import K
from harness.scenario.values import dig

Config = dict[str, Any]  # what a model's config.json holds

_FALLBACK_LENGTH = 2048  # what vLLM serves when the config gives no length


@dataclass(frozen=True)
class ServerLimits:
    """The limits of one server's models. A model whose config could not be read has None."""

    target: ModelLimits | None
    draft: ModelLimits | None
    served: int | None  # the server's max_model_len
    k: int  # the number of speculative tokens, or 0
    method: str | None  # the speculative method
    build: KnownBuild

    @property
    def short_draft(self) -> int | None:
        """The draft's positions, if the server may feed it more than that. None if this vLLM guards against it."""
        length = self.draft.length if self.draft else None
        is_shorter = length and (self.served is None or length < self.served)
        return length if is_shorter and not self.build.surely_does(Behaviour.FITS_SHORT_DRAFT) else None


@dataclass
class Configs:
    """A cache of model configs, which also records the ones that could not be read."""

    unread: dict[str, str] = field(default_factory=dict)  # the reason, for each model that could not be read
    revisions: dict[tuple[str, str | None], str] = field(default_factory=dict)  # the commits that were read
    _by_model: dict[tuple[str, str | None], dict[str, Any] | None] = field(default_factory=dict)

    def of(self, server: Server) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """Return the configs of the server's model and of the draft that it names, with the scenario's changes.

        The first also has --hf-overrides applied. Either is None if it cannot be read, or if there is no such draft.
        """
        model_config, *drafts = (self._config(server, model, revision) for model, revision in hub.models(server))
        target = model_config and overridden(overridden(model_config, server.target_config), _hf_overrides(server))
        return target, overridden(drafts[0], server.draft_config) if drafts and drafts[0] else None

    def limits(self, server: Server, version: str | None = None) -> ServerLimits:
        """Return the limits of a server's target and draft, after the scenario's changes and --hf-overrides.

        They depend on the release of vLLM. That is taken from `version`, which a server reports once it is up, and
        otherwise from what the scenario says of its build.
        """
        reported = builds.of_version(version)
        build = reported if reported.is_identified else build_of(server)
        target_config, draft_config, speculative = self._target_and_draft(server)
        target = draft = None
        if target_config:
            no_window = bool(server.args.get("disable-sliding-window"))
            changed = overridden(target_config, _hf_overrides(server))
            target = model_limits(changed, build.facts, without_sliding_window=no_window)
        if draft_config:
            # Some releases also apply the RoPE keys of --hf-overrides to the draft, but never any other key.
            if build.facts.does(Behaviour.ROPE_REACHES_DRAFT):
                draft_config = overridden(draft_config, _rope_keys(_hf_overrides(server)))
            draft = model_limits(draft_config, build.facts)
        served = _served_length(server, target)
        return ServerLimits(
            target=target,
            draft=draft,
            served=served,
            k=speculative.get(K) or 0,
            method=speculative.get("method"),
            build=build,
        )

    def _target_and_draft(self, server: Server) -> tuple[Config | None, Config | None, dict[str, Any]]:
        """Return the target's config, the draft's config and the speculative settings, before --hf-overrides.

        vLLM finds a draft in one of three places: the server's model is itself a draft that names its target, or the
        speculative settings name one, or it is the target's own MTP layers. A config is None if there is no such model,
        or if it cannot be read.
        """
        model_config, *named_drafts = (self._config(server, model, revision) for model, revision in hub.models(server))
        model_config = model_config and overridden(model_config, server.target_config)
        speculative = server.draft or {}
        if model_config and model_config.get("speculators_config"):
            # A checkpoint in the speculators format is the draft, and names its own target.
            target_name = _verifier_in(model_config)
            target = self._config(server, target_name, None) if target_name else None
            return target, model_config, _implied_speculative(model_config) | speculative
        if named_drafts:
            return model_config, named_drafts[0] and overridden(named_drafts[0], server.draft_config), speculative
        is_part_of_target = str(speculative.get("method")).endswith("mtp")
        return model_config, model_config if is_part_of_target else None, speculative

    def _config(self, server: Server, model: str, revision: str | None) -> dict[str, Any] | None:
        """Return a model's config.json, reading it at most once. If that fails, put why in `unread` and return None.

        For a file in the Hub's cache, the commit that was read is put in `revisions`.
        """
        if (model, revision) not in self._by_model:
            self._by_model[model, revision] = None
            try:
                file = config_path(server, model, revision)
                self._by_model[model, revision] = _read_config(file)
                if file.parent.parent.name == "snapshots":  # the cache has it in snapshots/COMMIT/
                    self.revisions[model, revision] = file.parent.name
            except UntestableError as error:
                self.unread[model] = str(error)
        return self._by_model[model, revision]


def _served_length(server: Server, target: ModelLimits | None) -> int | None:
    """Return the max_model_len that a server is given, or else its default. Return None if neither is known."""
    asked = server.max_model_len or server.args.get("max-model-len")
    if isinstance(asked, int) and asked > 0:
        return asked
    return (target.default_length or _FALLBACK_LENGTH) if target else None


def verifier(server: Server) -> str | None:
    """Return the target that the server's model names, if that model is a draft in the speculators format."""
    try:
        config = _read_config(config_path(server, *next(hub.models(server))))
    except UntestableError:
        return None
    return _verifier_in(overridden(config, server.target_config))


def _verifier_in(config: dict[str, Any]) -> str | None:
    """Return the name of the target in the config of a draft in the speculators format, or None."""
    name = dig(config, "speculators_config", "verifier", "name_or_path")
    return name if isinstance(name, str) else None


def _implied_speculative(config: dict[str, Any]) -> dict[str, Any]:
    """Return the speculative method and k that a checkpoint in the speculators format specifies."""
    try:
        k = int(config["speculators_config"]["proposal_methods"][0]["speculative_tokens"])
    except (KeyError, IndexError, TypeError, ValueError):
        k = 0
    return {"method": config.get("speculators_model_type"), K: k}


def _hf_overrides(server: Server) -> Any:
    """Return the value of a server's --hf-overrides, or None.

    Dotted flags are nested, so `--hf-overrides.x.y 1` gives `{"x": {"y": 1}}`. As in vLLM, they replace the plain
    flag's whole JSON.
    """
    dotted: dict[str, Any] = {}
    for flag, value in server.args.items():
        name, *path = flag.split(".")
        if name == "hf-overrides" and path:
            inner = dotted
            for key in path[:-1]:
                inner = inner.setdefault(key, {})
            inner[path[-1]] = value
    return dotted or server.args.get("hf-overrides")


def _rope_keys(overrides: Any) -> dict[str, Any]:
    """Return the part of --hf-overrides that is about RoPE, also inside nested configs."""
    about_rope = {}
    for key, value in overrides.items() if isinstance(overrides, dict) else ():
        if key in ROPE_KEYS:
            about_rope[key] = value
        elif key.endswith("_config") and (inner := _rope_keys(value)):
            about_rope[key] = inner
    return about_rope


def config_path(server: Server, model: str, revision: str | None) -> Path:
    """Return the path of a model's config.json on this host. For a Hub model, fetch that file first."""
    if hub.is_hub_name(model):
        return hub.config_file(server, model, revision)
    return Path(server.container.host_path(model) or model, "config.json")


def _read_config(file: Path) -> dict[str, Any]:
    """Read a config.json. Raise UntestableError if it cannot be read or is not a JSON object."""
    try:
        with file.open("rb") as opened:
            text = opened.read(hub.LARGEST_CONFIG + 1)
        if len(text) > hub.LARGEST_CONFIG:
            raise UntestableError(f"{file} is over {hub.LARGEST_CONFIG >> 20} MiB")
        config = json.loads(text)
    except OSError as error:
        raise UntestableError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UntestableError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UntestableError(f"{file} is not a JSON object")
    return config
