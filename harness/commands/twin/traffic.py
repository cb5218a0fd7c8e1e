"""What the twin sends, and what it varies."""

from typing import Any

from harness.commands.twin.scale import Scale
from harness.commands.twin.server import Data, can_vary
from harness.scenario import axes
from harness.scenario.load import as_data
from harness.scenario.schema import Scenario
from harness.scenario.workload import leaves

_LENGTHS = {"prompt_tokens", "max_tokens", "shared_prefix"}
_MOST_GENERATED = 8  # tokens. An interpreted step takes a good part of a second
_SMALL_BATCH, _LARGEST_BATCH = 2, 16  # each size has a graph to capture


def batch_for(scenario: Scenario) -> int:
    """Return how many requests the twin's server may run at once: as many as it is sent, within limits."""
    points = (axes.point_at(scenario, each | axes.fixed_rungs(scenario)[-1]) for each in axes.variants(scenario))
    at_once = (sum(load.concurrency for _, load in leaves(point.request, point.workload)) for point in points)
    return min(max(_SMALL_BATCH, *at_once), _LARGEST_BATCH)


def traffic_for(scenario: Scenario, scale: Scale, lost: list[str]) -> Data:
    """Return the twin's request, workload, ladder and matrix, and how they are tried."""
    old = as_data(scenario)
    data: Data = {key: old[key] for key in ("workload", "fresh", "scan", "repeats", "hunt") if key in old}
    data["request"] = scenario.request.model_dump(mode="json", exclude_unset=True)  # a hunt varies the others
    if scenario.request.generated and not scenario.hunt:
        data["request"]["max_tokens"] = scenario.request.max_tokens
    data = {key: _scaled(key, value, scale) for key, value in data.items()}
    data["ladder"], data["matrix"] = (_varied(block, scale, lost) for block in (scenario.ladder, scenario.matrix))
    named = scenario.matrix.get(axes.VARIANT, ())
    data["variants"] = {name: _varied(scenario.variants[name], scale, lost) for name in named}
    data["scan"] = scenario.scan and bool(data["ladder"])
    if scenario.axis == "max_tokens":  # that is what it is about, so its replies stay long
        prompt, rungs = scenario.request.length or 0, scenario.ladder["max_tokens"]
        data["ladder"]["max_tokens"] = [scale(prompt + n) - scale(prompt) if type(n) is int else n for n in rungs]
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
        return {name: _scaled(key if key in _LENGTHS else name, each, scale) for name, each in value.items()}
    if key not in _LENGTHS or type(value) is not int:
        return value
    return min(value, _MOST_GENERATED) if key == "max_tokens" else scale(value)
