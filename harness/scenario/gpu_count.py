"""Works out how many GPUs a scenario uses, and which ones it names."""

import math
import re
from dataclasses import dataclass

from harness.scenario.axes import servers
from harness.scenario.needs import Machine
from harness.scenario.schema import DEFAULT_COMMAND, Scenario, Server

_FACTORS = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "prefill-context-parallel-size")


@dataclass(frozen=True)
class Demand:
    """The GPUs that a server needs on each of its nodes."""

    gpus: int  # 0 for the CPU
    picks: tuple[str, ...] = ()  # the scenario's own choice of GPUs
    open_ended: bool = False  # the launch may use more than its settings show


def demand(scenario: Scenario) -> Demand:
    """Return the GPUs that a scenario needs, from its largest server and its `needs` block."""
    largest = max(map(_server_demand, servers(scenario)), key=lambda found: found.gpus)
    stated = scenario.needs.gpus
    if stated is None:
        return Demand(max(largest.gpus, 1 if scenario.needs.about_gpus else 0), largest.picks, largest.open_ended)
    return Demand(max(stated, largest.gpus) if stated else 0, largest.picks)


def needs_of(scenario: Scenario) -> Machine:
    """Return the scenario's `needs`, with the number of GPUs that its servers use filled in."""
    return scenario.needs.model_copy(update={"gpus": demand(scenario).gpus})


def nodes(scenario: Scenario) -> int:
    """Return the most nodes that any of a scenario's servers spans."""
    return max(server.nodes or 1 for server in servers(scenario))


def uses_gpus(server: Server) -> bool:
    """Return True unless the server's settings make it run on the CPU."""
    return _server_demand(server).gpus > 0


def ranks(server: Server) -> int:
    """Return the product of a server's parallel sizes."""
    sizes = (getattr(server, flag.replace("-", "_"), None) or server.args.get(flag) for flag in _FACTORS)
    return math.prod(size for size in sizes if isinstance(size, int))


def _server_demand(server: Server) -> Demand:
    """Return the GPUs that one server needs, from its parallel sizes and its choice of devices."""
    visible = server.env.get("CUDA_VISIBLE_DEVICES")
    asked = server.container.gpus or ""
    if server.is_for_cpu or visible == "" or asked == "none":
        return Demand(0)
    picks = asked.removeprefix("device=") if asked.startswith("device=") else visible
    may_set_sizes_elsewhere = "config" in server.args or server.command[-2:] != DEFAULT_COMMAND
    count = max(ranks(server) // (server.nodes or 1), int(asked) if asked.isdecimal() else 1)
    chosen = _chosen(server, picks.split(",") if picks else [])
    return Demand(count, chosen, open_ended=may_set_sizes_elsewhere and ranks(server) == 1 and count == 1)


def _chosen(server: Server, visible: list[str]) -> tuple[str, ...]:
    """Return the GPUs that a server chooses. The numbers in --device-ids count within those that are visible."""
    ids = re.findall(r"[\w/-]+", str(server.args.get("device-ids", "")))
    if not ids:
        return tuple(visible)
    return tuple(visible[int(each)] if each.isdecimal() and int(each) < len(visible) else each for each in ids)
