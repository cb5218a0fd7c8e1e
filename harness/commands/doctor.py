"""`crashladder doctor`: checks that this machine can run scenarios, and says how to fix each problem."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import docker
from harness.base import folders
from harness.base.errors import UntestableError, UsageError
from harness.base.files import CACHE_VARIABLE, cache_root
from harness.builds.trial_start import try_start
from harness.commands.suite.selection import SuiteFile
from harness.models import downloads, hub, mirror
from harness.models.sources import sources
from harness.runner.options import Options
from harness.runner.site import load_site
from harness.runtime.cluster.roster import Candidate, candidates
from harness.runtime.cluster.runtime import ClusterRuntime
from harness.runtime.docker import containers, daemon
from harness.runtime.docker.container_spec import ImageConfig
from harness.runtime.docker.engine import Engine
from harness.runtime.machine import allocation
from harness.runtime.machine.gpus import Gpu, trouble
from harness.runtime.machine.lease import Lease
from harness.runtime.process import ProcessRuntime
from harness.runtime.protocol import Runtime
from harness.scenario import axes, gpu_count
from harness.scenario.needs import architecture_name
from harness.scenario.schema import DEFAULT_COMMAND, Scenario, Server

_State = Literal["ok", "warning", "problem"]
# Free space: below the first number a run will fail, and below the second a new image or model may not fit.
_ROOM_GB = {"models": (5, 100), "compile caches": (1, 20), "results": (0.2, 2), "images": (5, 40)}
_TOOLKIT = (
    "install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)
_CUDA = (
    "use a build for this GPU and for the CUDA version that nvidia-smi shows, or update the driver; "
    "for error 802, start nvidia-fabricmanager"
)


@dataclass(frozen=True)
class Item:
    """One line of the doctor's report: what was checked, what was found, and the fix if one is needed."""

    state: _State
    what: str
    found: str
    fix: str = ""


@dataclass(frozen=True)
class _Build:
    """One vLLM to check: an image or an environment, with the first server that uses it."""

    name: str
    runtime: Runtime
    server: Server
    gpus: list[Gpu]  # those that it may run on


def check_machine(files: Sequence[SuiteFile], image: str | None, options: Options) -> Iterator[Item]:
    """Check the GPUs, the engine, the disks and the Hub, and the needs, builds and models of any scenarios."""
    yield _check_gpus(gpus := allocation.allowed(options.gpus))
    scenarios = [Scenario(name=image, server=Server(image=image, model="/no-model"))] if image else []
    for file in files:
        if file.scenario is None:
            yield Item("problem", file.name, file.error, "correct the file")
        elif lacking := options.reason_to_skip(file.scenario):
            yield Item("warning", file.name, f"will be skipped: {lacking}", "run it on a machine that has that")
        else:
            scenarios.append(file.scenario)

    builds = _builds(scenarios, options)
    in_docker = [build for build in builds if build.runtime.traits.uses_docker]
    if options.launcher:
        yield _check_launcher(options.launcher)
    elif in_docker or not files:
        yield from _check_docker(in_docker, has_gpus=bool(gpus))
    for build in builds:
        if isinstance(build.runtime, ProcessRuntime):
            yield from _check_program(build, build.runtime)
    yield from _check_installs(scenarios, options)
    yield from _check_nodes(scenarios, options)
    yield from _check_disks()
    yield _check_login()
    yield from _check_models([server for scenario in scenarios for server in axes.servers(scenario)])


def _builds(scenarios: Sequence[Scenario], options: Options) -> list[_Build]:
    """Return each vLLM that the scenarios use, once with GPUs and once without at most."""
    found: dict[tuple[str, bool], _Build] = {}
    for scenario in scenarios:
        runtime = options.runtime_for(scenario)
        runtime = runtime.head if isinstance(runtime, ClusterRuntime) else runtime
        fitting = allocation.fitting(scenario.needs, options.gpus_for(scenario) or [])
        catalog = options.catalog_for(runtime)
        for server in map(catalog.located, filter(catalog.is_installed, axes.servers(scenario))):
            name = (server.image if runtime.traits.runs_image else server.venv) or server.command[0]
            gpus = fitting if gpu_count.uses_gpus(server) else []
            if server.image or not runtime.traits.runs_image:
                found.setdefault((name, bool(gpus)), _Build(name, runtime, server, gpus))
    return list(found.values())


def _check_installs(scenarios: Sequence[Scenario], options: Options) -> Iterator[Item]:
    """Name each `vllm` that could not be checked, because it is a wheel that no run has installed."""
    lacking = {
        server.vllm
        for scenario in scenarios
        for server in axes.servers(scenario)
        if not options.catalog_for(options.runtime_for(scenario)).is_installed(server)
    }
    for name in sorted(map(str, lacking)):
        yield Item("warning", f"vLLM {name}", "is not installed yet, so it was not checked", "a run installs it")


def _check_gpus(gpus: list[Gpu] | None) -> Item:
    if broken := trouble():
        return Item("problem", "GPUs", broken, "see what nvidia-smi and dmesg say; a reboot usually fixes it")
    if gpus is None:
        return Item("warning", "GPUs", "NVML finds none", "install the NVIDIA driver, until nvidia-smi lists them")
    if not gpus:
        return Item("warning", "GPUs", "this job may use none", "check CUDA_VISIBLE_DEVICES, --gpus and Slurm's --gres")
    return Item("ok", "GPUs", f"{'; '.join(map(_describe_gpu, gpus))}; driver {gpus[0].driver}")


def _describe_gpu(gpu: Gpu) -> str:
    memory = f"{gpu.memory / 2**30:.0f} GiB{' of the host' if gpu.unified else ''}" if gpu.memory else "a MIG slice"
    return f"{gpu.index}: {gpu.name}, {gpu.capability}, {memory}"


def _check_launcher(launcher: str) -> Item:
    name = shlex.split(launcher)[0]
    if found := shutil.which(name):
        return Item("ok", "launcher", found)
    return Item("problem", "launcher", f"{name} is not on the PATH", "install it, or load its module")


def _check_docker(builds: list[_Build], *, has_gpus: bool) -> Iterator[Item]:
    """Check that the engine answers, has disk space and holds no orphans, and then check each image."""
    try:
        client = daemon.connect()
        with daemon.explained("describe itself"):
            info = client.info()
        engine, left = Engine.of(client), containers.left_behind(client)
    except UntestableError as error:
        found, _, fix = str(error).partition("; ")
        yield Item("problem" if builds else "warning", "engine", found, f"{fix}, or --launcher".lstrip(", or"))
        return
    yield Item("ok", "engine", engine.name)
    yield from _check_engine(engine, builds)
    yield _check_disk("images", Path(info["DockerRootDir"]), "remove old images with `docker image prune`")
    for container, is_ours in left.items():
        remove = f"`docker rm -f {container.name}`"
        if is_ours:
            found, fix = "its run has ended", f"your next run in Docker removes it, or {remove}"
        else:
            found, fix = "another user or an older crashladder started it", f"if nobody needs it, {remove}"
        state: _State = "problem" if is_ours and container.status != "exited" else "warning"
        yield Item(state, f"container {container.name}", f"is {container.status}, and {found}", fix)
    if has_gpus and not builds:
        yield Item("warning", "GPUs in a container", "not checked", "name an image with --image, or a scenario")
    for build in builds:
        yield from _check_image(client, build)


def _check_engine(engine: Engine, builds: list[_Build]) -> Iterator[Item]:
    """Name what the engine cannot do. It is a problem if a scenario needs that, and otherwise a warning."""
    needed = {
        engine.cannot_run(each.server, with_gpus=bool(each.gpus) or each.server.container.gpus not in {None, "none"})
        for each in builds
    }
    for limit in filter(None, [engine.no_gpus, engine.no_host_network]):
        yield Item("problem" if limit in needed else "warning", "engine", *limit.partition("; ")[::2])


def _check_image(client: docker.DockerClient, build: _Build) -> Iterator[Item]:
    """Check that an image is on this machine and suits its architecture, and then try it."""
    name = build.name
    try:
        image = client.images.get(name)
        daemon.require_architecture(image, name, build.server.container.platform)
    except docker.errors.DockerException:
        yield Item("warning", name, "is not on this machine, so it was not checked", f"docker pull {name}")
    except UntestableError as error:
        yield Item("problem", name, str(error), "pull its tag for this machine's architecture")
    else:
        built = image.attrs["Architecture"]
        yield Item("ok", name, f"is for {architecture_name(built) or built}")
        yield from _check_start(replace(build, gpus=[]) if ImageConfig.of(image.attrs).for_cpu else build)


def _check_program(build: _Build, runtime: ProcessRuntime) -> Iterator[Item]:
    """Check that the program of a process or a launcher exists, and then try its Python."""
    if runtime.traits.runs_image and not build.name.startswith("/"):
        yield Item("warning", build.name, "was not checked, because the launcher would fetch it")
        return
    state: _State = "problem"
    try:
        runtime.program(build.server)
        state = "warning"  # a wrapper hides the Python, and may well work
        runtime.interpreter(build.server)
    except (UntestableError, OSError) as error:
        found, _, fix = str(error).partition("; ")
        yield Item(state, build.name, found, fix)
    else:
        yield from _check_start(build)


def _check_start(build: _Build) -> Iterator[Item]:
    """Check that a build has vLLM, and that CUDA starts in it on each GPU that no run is using."""
    # A command of the user's own may choose another Python than the one that is asked here.
    state: _State = "problem" if build.server.command == DEFAULT_COMMAND or build.server.venv else "warning"
    try:
        with closing(Lease(manages=True)) as lease:
            lease.take_free(build.gpus)
            found = try_start(build.runtime, build.server, tuple(gpu.uuid for gpu in lease.gpus))
    except (UntestableError, OSError) as error:
        no_gpus = daemon.NO_GPU_DRIVER in str(error)
        yield Item(
            "problem" if no_gpus else state, build.name, f"cannot be started: {error}", _TOOLKIT if no_gpus else ""
        )
        return
    if not found.has_vllm:
        yield Item(
            state, build.name, f"{found.python} finds no vllm", "install vLLM there, or name a build that has it"
        )
    elif found.defect:
        yield Item("problem", build.name, found.defect, _CUDA if found.cuda_error else "install it again")
    else:
        tried = ", ".join(str(gpu.index) for gpu in lease.gpus)
        yield Item("ok", build.name, f"has vLLM, and CUDA starts on GPU {tried}" if tried else "has vLLM")
    if busy := ", ".join(str(gpu.index) for gpu in build.gpus if gpu not in lease.gpus):
        yield Item("warning", build.name, f"was not tried on GPU {busy}, which a run is using")


def _check_nodes(scenarios: Sequence[Scenario], options: Options) -> Iterator[Item]:
    """Check that each node of the site answers, and has the build and the weights of each scenario that uses it."""
    site = load_site()
    with _as_problem("nodes") as problems:
        for each in candidates(site.nodes, site.slurm.interface, len(site.nodes)) if site.nodes else ():
            yield from _check_node(each)
    yield from problems
    for scenario in scenarios:
        if isinstance(runtime := options.runtime_for(scenario), ClusterRuntime):
            with _as_problem(f"nodes of {scenario.name}") as problems:
                catalog = options.catalog_for(runtime)
                for server in map(catalog.located, filter(catalog.is_installed, axes.servers(scenario))):
                    for rank in range(1, server.nodes or 1):
                        runtime.check(server, rank)
            yield from problems or [
                Item("ok", f"nodes of {scenario.name}", "have the build and the files that are here")
            ]


def _check_node(candidate: Candidate) -> Iterator[Item]:
    with _as_problem(what := f"node {candidate.shell.name}") as problems:
        node = candidate.reach()
        yield Item("ok", what, f"{node.address} on {node.interface}; {', '.join(node.facts.gpus) or 'no GPU'}")
        if node.shell.prefix and node.facts.gpus and node.facts.xids is None:
            yield Item("warning", what, "its Xids cannot be read", "add your user to the group adm there")
    yield from problems


@contextmanager
def _as_problem(what: str) -> Iterator[list[Item]]:
    """Yield a list that holds the block's error afterwards, if it has one."""
    problems: list[Item] = []
    try:
        yield problems
    except (UntestableError, UsageError) as error:
        problems.append(Item("problem", what, *str(error).partition("; ")[::2]))


def _check_disks() -> Iterator[Item]:
    """Check the folders that a run writes to."""
    models = hub.default_cache()
    if not mirror.can_write(models):
        yield Item("warning", "model cache", f"{models} cannot be written, so new models go to crashladder's cache")
        models = mirror.mirror_of(models)
    yield _check_disk("models", models, "set HF_HOME, or hf_home in the site file, to a larger disk")
    yield _check_disk("compile caches", cache_root(), f"`crashladder cache --prune`, or move it with {CACHE_VARIABLE}")
    yield _check_disk("results", folders.RESULTS, "remove old runs, or use --out")


def _check_disk(what: str, folder: Path, fix: str) -> Item:
    """Check that the disk that holds `folder` can be written and has room."""
    there, name = mirror.nearest_existing(folder), f"disk for {what}"
    if what != "images" and not (there.is_dir() and os.access(there, os.W_OK)):
        return Item("problem", name, f"{there} cannot be written", "change its owner, or use another folder")
    free, (least, roomy) = shutil.disk_usage(there).free / 1e9, _ROOM_GB[what]
    found = f"{free:.0f} GB free for {folder}"
    if free >= roomy:
        return Item("ok", name, found)
    return Item("problem" if free < least else "warning", name, found, fix)


def _check_login() -> Item:
    token, unreadable = hub.login()
    if token:
        return Item("ok", "Hugging Face login", "there is one")
    fix = "for gated models, `hf auth login` or set HF_TOKEN"
    return Item("warning", "Hugging Face login", unreadable or "there is none", fix)


def _check_models(servers: Sequence[Server]) -> Iterator[Item]:
    """Check that each model, tokenizer and adapter can be fetched."""
    wanted = {source: server for server in servers for source in sources(server)}
    for source, server in wanted.items():
        if not source.repo or hub.is_offline(server):
            continue
        try:
            files = downloads.sizes(server, source)
        except (UntestableError, UsageError) as error:
            yield Item("problem", source.name, str(error))
            continue
        if files is None:
            yield Item(
                "warning", source.name, "the Hub cannot be reached", "check the proxy, or fill the cache elsewhere"
            )
        else:
            yield Item("ok", source.name, f"can be fetched ({sum(files.values()) / 1e9:.1f} GB)")
