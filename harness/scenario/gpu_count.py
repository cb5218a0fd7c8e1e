"""How many GPUs a scenario's launches use, and which, if it says."""

import math
from dataclasses import dataclass

from harness.scenario.axes import servers
from harness.scenario.needs import Machine
from harness.scenario.schema import DEFAULT_COMMAND, Scenario, Server

_FACTORS = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "prefill-context-parallel-size")


@dataclass(frozen=True)
class Demand:
    gpus: int  # 0 for the CPU
    picks: tuple[str, ...] = ()  # the scenario's own choice of GPUs
    open_ended: bool = False  # the launch may use more than its settings show


def demand(scenario: Scenario) -> Demand:
    """That of its hungriest launch."""
    largest = max(map(_demand, servers(scenario)), key=lambda found: found.gpus)
    stated = scenario.needs.gpus
    if stated is None:
        return Demand(max(largest.gpus, 1 if scenario.needs.about_gpus else 0), largest.picks, largest.open_ended)
    return Demand(max(stated, largest.gpus) if stated else 0, largest.picks)


def needs_of(scenario: Scenario) -> Machine:
    """What it states, with the GPUs that its launches imply."""
    return scenario.needs.model_copy(update={"gpus": demand(scenario).gpus})


def uses_gpus(server: Server) -> bool:
    return _demand(server).gpus > 0


def _demand(server: Server) -> Demand:
    visible, asked = server.env.get("CUDA_VISIBLE_DEVICES"), server.container.gpus or ""
    if server.env.get("VLLM_TARGET_DEVICE") == "cpu" or visible == "" or asked == "none":
        return Demand(0)
    sizes = (getattr(server, flag.replace("-", "_"), None) or server.args.get(flag) for flag in _FACTORS)
    count = math.prod(size for size in sizes if isinstance(size, int))
    picks = asked.removeprefix("device=") if asked.startswith("device=") else visible
    hidden = "config" in server.args or server.command[-2:] != DEFAULT_COMMAND
    count = max(count, int(asked) if asked.isdecimal() else 1)
    return Demand(count, tuple(picks.split(",")) if picks else (), open_ended=hidden and count == 1)
