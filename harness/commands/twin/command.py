"""Makes the twin of a scenario: its server, its traffic at the twin's scale, and the list of what it lacks."""

import textwrap
from dataclasses import dataclass
from typing import Any

from harness.base.errors import UntestableError, UsageError
from harness.commands.twin.models import tiny_configs
from harness.commands.twin.server import Data, can_vary, releases_for, server_for
from harness.models.configs import Configs, ServerLimits
from harness.models.scale import LENGTHS, Scale
from harness.runner.runner import redactor_for
from harness.scenario import axes
from harness.scenario.load import as_data, data_as_yaml, escaped
from harness.scenario.schema import Scenario, Server
from harness.scenario.workload import leaves

_SMALL_LIMIT = 512
_MOST_GENERATED = 8  # tokens. An interpreted step takes a good part of a second
_SMALL_BATCH, _LARGEST_BATCH = 2, 16  # each size has a graph to capture
_ALWAYS_LOST = "the GPU, the weights, the tokenizer, and most of the models' layers, width and vocabulary"


@dataclass(frozen=True)
class Twin:
    yaml: str
    lost: list[str]  # what the original has, and it does not


def twin_of(scenario: Scenario) -> Twin:
    """Return a tiny, sanitized scenario for the CPU that is like this one.

    Raises UntestableError if a model's config cannot be read, and UsageError for a scenario that can have no twin.
    """
    server, configs, lost = axes.servers(scenario)[-1], Configs(), [_ALWAYS_LOST]
    (target, draft), limits = configs.of(server), configs.limits(server)
    for model, why in configs.unread.items():
        raise UntestableError(f"cannot read the config of {model}: {why}")
    _require_possible(scenario, server, target or {})
    scale = _scale_for(limits)
    if scale.anchor > scale.small:
        lost.append(f"the lengths, which are scaled so that {scale.anchor} becomes {scale.small}")
    releases = releases_for(limits.build, lost)
    small_configs = tiny_configs(target or {}, draft, limits, scale, lost)
    block = server_for(server, small_configs, scale, _batch_for(scenario), lost)
    block = {"vllm": releases[-1], "max_model_len": limits.served and scale(limits.served), **block}
    traffic = _traffic(scenario, scale, lost)
    if len(releases) > 1:
        traffic["matrix"] = {"vllm": releases, **traffic.get("matrix", {})}
    twin = Scenario.model_validate(
        {
            "name": f"{scenario.name}-twin",
            "description": f"A tiny twin of {scenario.name} for the CPU. If it passes, the original may still fail",
            "issue": scenario.issue,
            "tags": ["cpu", "twin"],
            "server": block,
            **traffic,
        }
    )
    return Twin(_as_yaml(twin, block, scenario, lost), lost)


def _require_possible(scenario: Scenario, server: Server, target: Data) -> None:
    """Raise UsageError if a scenario needs what no tiny model can stand in for."""
    if any(workload.replay or workload.script for _, workload in leaves(scenario.request, scenario.workload)):
        raise UsageError("a twin cannot scale the requests of a replay or a script", cure="reduce the run first")
    if target.get("speculators_config"):
        raise UsageError("this model is a draft that names its target", cure="name the two apart, with `speculative`")
    if server.draft and not server.draft.get("method"):
        raise UsageError("a twin's draft has no name to tell its method by", cure="set speculative.method")


def _scale_for(limits: ServerLimits) -> Scale:
    """Return the scale that makes the lowest of a server's limits on length small."""
    lengths = [limits.served, *(each.length for each in (limits.target, limits.draft) if each)]
    return Scale(max(min(filter(None, lengths), default=0), _SMALL_LIMIT), _SMALL_LIMIT)


def _batch_for(scenario: Scenario) -> int:
    """Return how many requests the twin's server may run at once: as many as it is sent, within limits."""
    points = (axes.point_at(scenario, each | axes.fixed_rungs(scenario)[-1]) for each in axes.variants(scenario))
    at_once = (sum(load.concurrency for _, load in leaves(point.request, point.workload)) for point in points)
    return min(max(_SMALL_BATCH, *at_once), _LARGEST_BATCH)


def _traffic(scenario: Scenario, scale: Scale, lost: list[str]) -> Data:
    """Return the twin's request, workload, ladder and matrix, and how they are tried."""
    old = as_data(scenario)
    data: Data = {key: old[key] for key in ("workload", "fresh", "scan", "repeats", "hunt") if key in old}
    data["request"] = scenario.request.model_dump(mode="json", exclude_unset=True)  # a hunt varies the others
    if scenario.request.generated and not scenario.hunt:
        data["request"]["max_tokens"] = scenario.request.max_tokens
    data = {key: _scaled(key, value, scale) for key, value in data.items()}
    data["ladder"], data["matrix"] = (_varied(block, scale, lost) for block in (scenario.ladder, scenario.matrix))
    data["variants"] = {name: _varied(settings, scale, lost) for name, settings in scenario.variants.items()}
    data["scan"] = scenario.scan and bool(data["ladder"])
    if scenario.axis == "max_tokens":  # that is what it is about, so its replies stay long
        data["ladder"] = {"max_tokens": _scaled("prompt_tokens", scenario.ladder["max_tokens"], scale)}
    elif scenario.request.generated > _MOST_GENERATED and not scenario.hunt:
        lost.append(f"long replies: each has at most {_MOST_GENERATED} tokens")
    if any(axes.point_at(scenario, each).request.is_literal for each in axes.variants(scenario)):
        lost.append("the length of a literal prompt, since the twin has a token for each byte")
    if dropped := [key for key in ("checks", "look_for", "known", "expect") if old.get(key)]:
        lost.append(f"the scenario's {', '.join(dropped)}, since a fault shows in another way here")
    return data


def _varied(settings: Data, scale: Scale, lost: list[str]) -> Data:
    """Return those settings of a ladder, a matrix or a variant that the twin can vary, at its scale."""
    kept = {name: value for name, value in settings.items() if name == axes.VARIANT or can_vary(axes.path_of(name))}
    lost += (f"the other values of {name}" for name in settings if name not in kept)
    return {name: _scaled(name.rpartition(".")[2], value, scale) for name, value in kept.items()}


def _scaled(key: str, value: Any, scale: Scale) -> Any:
    """Return the value of a setting, or of a block of them, with each length at the twin's scale."""
    if key in {"messages", "extra_body"}:
        return value
    if key == "prompt" and isinstance(value, list):  # token ids become bytes
        return [token % 256 if type(token) is int else token for token in value]
    if isinstance(value, list):
        return [_scaled(key, each, scale) for each in value]
    if isinstance(value, dict):  # under a length, it is a range
        return {name: _scaled(key if key in LENGTHS else name, each, scale) for name, each in value.items()}
    if key not in LENGTHS or type(value) is not int:
        return value
    return min(value, _MOST_GENERATED) if key == "max_tokens" else scale(value)


def _as_yaml(twin: Scenario, server: Data, original: Scenario, lost: list[str]) -> str:
    """Return the twin's file, which begins with what it lacks. Only the `server` block names a variable."""
    data = as_data(twin) | {"request": twin.request.model_dump(mode="json", exclude_unset=True)}
    data = redactor_for(original).data(escaped({key: value for key, value in data.items() if key != "timeouts"}))
    del data["server"]["command"]
    data["server"]["model"] = server["model"]
    if "model" in (server["speculative"] or {}):
        data["server"]["speculative"]["model"] = server["speculative"]["model"]
    lines = ["A twin for the CPU. On another machine, run `crashladder demo --setup-only` first. It does not keep:"]
    for each in dict.fromkeys(lost):
        lines += textwrap.wrap(each, 116, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines) + data_as_yaml(data)
