"""Keeps vLLM's own time limits from ending a server that the scenario would still wait for.

Both apply only to a server of several processes. Either would turn a slow boot or a long compile into a crash.
"""

from math import ceil

from harness.base.terms import Kind
from harness.scenario import gpu_count
from harness.scenario.release import build_of
from harness.scenario.schema import Scenario, Server

_BOOT, _STEP = "VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
_MARGIN = 60  # seconds, so that crashladder's limit comes first


def extended(server: Server, scenario: Scenario) -> Server:
    """Return the server with variables that make vLLM's own time limits longer than the scenario's `timeouts`.

    A limit that the scenario sets itself, or whose default is long enough, is left alone.
    """
    timeouts = scenario.timeouts
    wanted = {}
    engines = server.data_parallel_size or server.args.get("data-parallel-size")
    if any(isinstance(count, int) and count > 1 for count in (engines, server.args.get("api-server-count"))):
        wanted[_BOOT] = timeouts.boot
    if gpu_count.ranks(server) > 1 and Kind.RPC_TIMEOUT not in scenario.named_kinds:
        wanted[_STEP] = max(timeouts.boot, timeouts.stall)  # a step may compile for as long as a boot
    release = build_of(server).facts
    longer = {}
    for name, seconds in wanted.items():
        default = release.default(name)
        if name not in server.env and default and seconds > int(default):
            longer[name] = str(ceil(seconds) + _MARGIN)
    return server.model_copy(update={"env": server.env | longer})
