"""Chooses the runtime for a scenario. A new runtime is added here and in `traits.py`."""

from collections.abc import Callable, Mapping

from harness.base.errors import UsageError
from harness.records.traits import DOCKER, PROCESS
from harness.runtime.attached import ARGS_VARIABLE, Attach, AttachedRuntime
from harness.runtime.cluster.roster import Candidate
from harness.runtime.cluster.runtime import ClusterRuntime
from harness.runtime.launcher import LauncherRuntime
from harness.runtime.process import ProcessRuntime
from harness.runtime.protocol import LocalRuntime, Runtime
from harness.scenario import axes, gpu_count, versions
from harness.scenario.schema import DISPLACES, Scenario, Server

CHOICES = (DOCKER.name, PROCESS.name)  # what --runtime takes
_NO_RAY = (
    "crashladder cannot start Ray over several nodes. Set args.distributed-executor-backend to mp, which tests another "
    "configuration, or start the server yourself and give --url with --restart-command"
)


def choose(
    scenario: Scenario,
    asked: str | Attach | None,
    launcher: str | None,
    pins: Mapping[str, str],
    roster: Callable[[], list[Candidate]],
) -> Runtime:
    """Return the runtime that was asked for. `roster` gives the nodes, if a server needs several."""
    if isinstance(asked, Attach):
        return AttachedRuntime(asked)
    servers = axes.servers(scenario)
    if not asked and any(server.image and server.venv for server in servers):
        raise UsageError("server.image and server.venv each say which vLLM to run; keep one, or choose with --runtime")
    local = _local(scenario, servers, asked, launcher, pins)
    return ClusterRuntime(local, roster, pins) if gpu_count.nodes(scenario) > 1 else local


def cannot_start(scenario: Scenario, runtime: Runtime) -> str | None:
    """Return why a runtime cannot start a scenario's servers as they are written, or None if it can."""
    spread = (server for server in axes.servers(scenario) if (server.nodes or 1) > 1)
    needs_ray = any(server.args.get("distributed-executor-backend") == "ray" for server in spread)
    return _NO_RAY if needs_ray and isinstance(runtime, ClusterRuntime) else None


def _local(
    scenario: Scenario, servers: list[Server], asked: str | None, launcher: str | None, pins: Mapping[str, str]
) -> LocalRuntime:
    """Return the runtime for this machine. By default an image runs in the launcher, or else in Docker."""
    if asked == PROCESS.name or not (asked or _prefers_images(scenario, servers)):
        return ProcessRuntime()
    if not any(server.image or server.vllm for server in servers):
        raise UsageError("the docker runtime needs an image: add server.image, or --set image=NAME")
    if launcher and not asked:
        return LauncherRuntime(launcher, pins)
    from harness.runtime.docker.runtime import DockerRuntime  # the Docker SDK is slow to import

    return DockerRuntime(pins)


def _prefers_images(scenario: Scenario, servers: list[Server]) -> bool:
    """Return True if a server has an image, or if each `vllm` has an official one that lasts. A commit has a wheel."""
    names = [*scenario.ladder.get(versions.AXIS, ()), *(server.vllm for server in servers if server.vllm)]
    needs_wheels = versions.is_by_commits(names) or any(server.is_for_cpu or server.venv for server in servers)
    return any(server.image for server in servers) or bool(names and not needs_wheels)


def as_run(server: Server, runtime: Runtime) -> Server:
    """Return the server without any name of a build that the runtime ignores."""
    return server.model_copy(update={key: None for key in DISPLACES if runtime.ignores(("server", key))})


def values_of_its_own(runtime: Runtime) -> list[tuple[str, str]]:
    """Return the names and values that a server was given by someone else, so that its secrets can be masked."""
    return runtime.named_values() if isinstance(runtime, AttachedRuntime) else []


def clear_orphans(runtime: Runtime) -> list[str]:
    """Remove the containers that this user's dead runs have left, and return their names. Raises UntestableError."""
    if not runtime.traits.uses_docker:
        return []
    from harness.runtime.docker import containers, daemon

    return containers.clear_orphans(daemon.connect())


def ignored_settings(scenario: Scenario, runtime: Runtime) -> list[str]:
    """Return a note on the settings that the runtime ignores. Raises UsageError if the scenario varies one."""
    name = runtime.traits.name
    for setting in axes.varied(scenario):
        if runtime.ignores(axes.path_of(setting)):
            advice = f"; only a --restart-command that uses ${ARGS_VARIABLE} can change its flags"
            cause = f"{setting} cannot be varied, because the {name} runtime ignores it"
            raise UsageError(cause if runtime.traits.starts_server else cause + advice)
    given = scenario.server.model_dump(exclude_defaults=True)
    given = axes.without_displaced(given, dict.fromkeys(axes.varied(scenario), True))
    unused = [f"server.{key}" for key in Server.model_fields if key in given and runtime.ignores(("server", key))]
    return [f"the {name} runtime ignores {', '.join(unused)}"] if unused else []
