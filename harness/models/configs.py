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
        """The draft's positions, if the server may feed it more than that."""
        length = self.draft.length if self.draft else None
        is_shorter = length and (self.served is None or length < self.served)
        return length if is_shorter and not self.build.surely_does(Behaviour.FITS_SHORT_DRAFT) else None


@dataclass
class Configs:
    """A cache of model configs, which also records the ones that could not be read."""

    unread: dict[str, str] = field(default_factory=dict)  # the reason, for each model that could not be read
    revisions: dict[tuple[str, str | None], str] = field(default_factory=dict)  # the commits that were read
    _read: dict[tuple[str, str | None], dict[str, Any] | None] = field(default_factory=dict)

    def of(self, server: Server) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """Return the configs of the server's model and of the draft that it names, with all changes applied."""
        own, *drafts = (self._config(server, model, revision) for model, revision in hub.models(server))
        target = own and overridden(overridden(own, server.target_config), _hf_overrides(server))
        return target, overridden(drafts[0], server.draft_config) if drafts and drafts[0] else None

    def limits(self, server: Server, version: str | None = None) -> ServerLimits:
        """Return the limits of a server, with its changes and --hf-overrides. `version` is what it reports once up."""
        reported = builds.of_version(version)
        build = reported if reported.is_identified else build_of(server)
        target_config, draft_config, speculative = self._as_vllm_pairs_them(server)
        target = draft = None
        if target_config:
            no_window = bool(server.args.get("disable-sliding-window"))
            changed = overridden(target_config, _hf_overrides(server))
            target = model_limits(changed, build.facts, without_sliding_window=no_window)
        if draft_config:
            if build.facts.does(Behaviour.ROPE_REACHES_DRAFT):  # no other override ever does
                draft_config = overridden(draft_config, _rope_keys(_hf_overrides(server)))
            draft = model_limits(draft_config, build.facts)
        served = _served_length(server, target)
        return ServerLimits(target, draft, served, speculative.get(K) or 0, speculative.get("method"), build)

    def _as_vllm_pairs_them(self, server: Server) -> tuple[Config | None, Config | None, dict[str, Any]]:
        """Return the target's config, the draft's config and the speculative settings, before --hf-overrides."""
        own, *named = (self._config(server, model, revision) for model, revision in hub.models(server))
        own = own and overridden(own, server.target_config)
        speculative = server.draft or {}
        if own and own.get("speculators_config"):
            # A checkpoint in the speculators format is the draft, and names its own target.
            name = _verifier_in(own)
            target = self._config(server, name, None) if name else None
            return target, own, _implied_speculative(own) | speculative
        if named:
            return own, named[0] and overridden(named[0], server.draft_config), speculative
        is_part_of_target = str(speculative.get("method")).endswith("mtp")
        return own, own if is_part_of_target else None, speculative

    def _config(self, server: Server, model: str, revision: str | None) -> dict[str, Any] | None:
        """Return a model's config, reading it at most once. If that fails, record why and return None."""
        if (model, revision) not in self._read:
            self._read[model, revision] = None
            try:
                file = config_path(server, model, revision)
                self._read[model, revision] = _read_config(file)
                if file.parent.parent.name == "snapshots":
                    self.revisions[model, revision] = file.parent.name
            except UntestableError as error:
                self.unread[model] = str(error)
        return self._read[model, revision]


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
    """Return --hf-overrides. Dotted flags such as --hf-overrides.x.y replace its whole JSON, as they do in vLLM."""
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
    found = {}
    for key, value in overrides.items() if isinstance(overrides, dict) else ():
        if key in ROPE_KEYS:
            found[key] = value
        elif key.endswith("_config") and (inner := _rope_keys(value)):
            found[key] = inner
    return found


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
