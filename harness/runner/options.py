"""How a scenario is to be run, apart from what the scenario itself says."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from harness.base.errors import UsageError
from harness.base.text import unknown
from harness.records.result import Finding
from harness.runtime.attached import ARGS_VARIABLE, Attach, AttachedRuntime
from harness.runtime.node import allocation
from harness.runtime.node.gpus import Gpu
from harness.runtime.protocol import Runtime
from harness.scenario import axes, gpu_count
from harness.scenario.schema import Scenario, Server

_STRATEGIES = ("priced", "midpoint")
_RUNTIMES = ("docker", "process")


@dataclass(frozen=True)
class Options:
    runtime: str | Attach | None = None
    launcher: str | None = None
    gpus: str | None = None
    strategy: str = "priced"
    tolerance: int = 1
    config_hints: bool = True
    diagnose: bool = False
    minimize: bool = False
    git_bisect: bool = False
    min_free_memory: int | None = None
    risk_host_reset: bool = False
    # These count for one sitting, so that a resumed run gets them afresh.
    max_time: float | None = None
    max_boots: int | None = None
    # These come from a suite.
    pins: Mapping[str, str] = field(default_factory=dict)
    earlier: tuple[Finding, ...] = ()
    skip: str | None = None

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise UsageError(unknown("strategy", self.strategy, _STRATEGIES))
        if self.tolerance < 1:
            raise UsageError("the tolerance is the width of the final bracket, and must be at least 1")
        if isinstance(self.runtime, str) and self.runtime not in _RUNTIMES:
            raise UsageError(unknown("runtime", self.runtime, _RUNTIMES))
        if self.attached and (self.diagnose or self.minimize):
            raise UsageError("--diagnose and --minimize change the server's settings, so crashladder must start it")

    @property
    def attached(self) -> bool:
        return isinstance(self.runtime, Attach)

    def skipping(self, reason: str) -> "Options":
        return replace(self, skip=reason)

    def runtime_for(self, scenario: Scenario) -> Runtime:
        """A launcher takes Docker's place, unless a runtime is named."""
        if isinstance(self.runtime, Attach):
            return AttachedRuntime(self.runtime)
        has_image = any(server.image for server in axes.servers(scenario))
        if self.runtime == "process" or not (has_image or self.runtime):
            from harness.runtime.process import ProcessRuntime

            return ProcessRuntime()
        if not has_image:
            raise UsageError("the docker runtime needs an image: add server.image, or --set image=NAME")
        if self.launcher and not self.runtime:
            from harness.runtime.launcher import LauncherRuntime

            return LauncherRuntime(self.launcher, self.pins)
        from harness.runtime.docker.runtime import DockerRuntime

        return DockerRuntime(self.pins)

    def gpus_for(self, scenario: Scenario) -> list[Gpu] | None:
        """Those that it may choose from. None where that is not for crashladder to manage."""
        gpus = None if self.attached else allocation.allowed(self.gpus)
        picks = gpu_count.demand(scenario).picks
        return allocation.picked(picks, gpus) if gpus and picks else gpus

    def shortfall(self, scenario: Scenario) -> str | None:
        """Why the scenario is not for this machine."""
        if self.skip or self.attached:
            return self.skip
        gpus = self.gpus_for(scenario)
        # Without NVML the GPUs may be of another make, so only a scenario that asks for some is held back.
        asks = gpus is not None or scenario.needs.about_gpus
        return allocation.shortfall(gpu_count.needs_of(scenario) if asks else scenario.needs, gpus or [])


def ignored(scenario: Scenario, runtime: Runtime) -> list[str]:
    """Notes on the settings that a runtime ignores. Varying one would compare a server with itself."""
    attached = runtime.name == "attached"
    for name in axes.varied(scenario):
        if runtime.ignores(axes.path_of(name)):
            advice = f"; only a --restart-command that uses ${ARGS_VARIABLE} can change its flags" * attached
            raise UsageError(f"{name} cannot be varied, because the {runtime.name} runtime ignores it{advice}")
    given = scenario.server.model_dump(exclude_defaults=True)
    unused = [f"server.{key}" for key in Server.model_fields if key in given and runtime.ignores(("server", key))]
    return [f"the {runtime.name} runtime ignores {', '.join(unused)}"] if unused else []
