"""`crashladder doctor`: checks that this machine can run scenarios, and says how to fix each problem."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.base import folders
from harness.base.errors import UntestableError, UsageError
from harness.base.files import CACHE_VARIABLE, cache_root
from harness.commands.suite.selection import SuiteFile
from harness.models import downloads, hub, mirror
from harness.models.sources import sources
from harness.runner.options import Options
from harness.runner.site import load_site
from harness.runtime import registry
from harness.runtime.checkup import BuildToCheck, Item, check_room
from harness.runtime.cluster.roster import Candidate, candidates
from harness.runtime.machine import allocation
from harness.runtime.machine.gpus import Gpu, trouble
from harness.runtime.protocol import Runtime
from harness.scenario import axes, gpu_count
from harness.scenario.schema import Scenario, Server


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

    for runtime, builds in _builds_by_runtime(scenarios, options, with_images=bool(options.launcher) or not files):
        yield from runtime.check_machine(builds, has_gpus=bool(gpus))
    yield from _check_installs(scenarios, options)
    yield from _check_site_nodes()
    for scenario in scenarios:
        runtime = options.runtime_for(scenario)
        yield from runtime.check_other_hosts(scenario.name, _installed_servers(scenario, runtime, options))
    yield from _check_disks()
    yield _check_login()
    yield from _check_models([server for scenario in scenarios for server in axes.servers(scenario)])


def _builds_by_runtime(
    scenarios: Sequence[Scenario], options: Options, *, with_images: bool
) -> Iterator[tuple[Runtime, list[BuildToCheck]]]:
    """Yield each runtime that the scenarios use, with its builds: each once with GPUs and once without at most.

    With `with_images`, the runtime that would run an image is among them even if no scenario has one.
    """
    runtimes: dict[str, Runtime] = {}
    builds: dict[str, dict[tuple[str, bool], BuildToCheck]] = defaultdict(dict)
    if with_images:
        runtime = registry.for_images(options.launcher, options.pins)
        runtimes[runtime.name] = runtime
    for scenario in scenarios:
        runtime = options.runtime_for(scenario)
        runtimes.setdefault(runtime.name, runtime)
        for build in _builds_of(scenario, runtime, options):
            builds[runtime.name].setdefault((build.name, bool(build.gpus)), build)
    for name, runtime in runtimes.items():
        yield runtime, list(builds[name].values())


def _builds_of(scenario: Scenario, runtime: Runtime, options: Options) -> Iterator[BuildToCheck]:
    """Yield the image, the environment or the program of each of a scenario's servers."""
    fitting = allocation.fitting(scenario.needs, options.gpus_for(scenario) or [])
    for server in _installed_servers(scenario, runtime, options):
        name = server.image if runtime.takes_image else server.venv or server.command[0]
        if name:
            yield BuildToCheck(name, server, fitting if gpu_count.uses_gpus(server) else [])


def _installed_servers(scenario: Scenario, runtime: Runtime, options: Options) -> list[Server]:
    """Return a scenario's servers with their images or environments, without those that a run has yet to install."""
    catalog = options.catalog_for(runtime)
    return [catalog.located(server) for server in axes.servers(scenario) if catalog.is_installed(server)]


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
    """Return a GPU's index, name, capability and memory in one line."""
    whose = " of the host" if gpu.unified else ""
    memory = f"{gpu.memory / 2**30:.0f} GiB{whose}" if gpu.memory else "a MIG slice"
    return f"{gpu.index}: {gpu.name}, {gpu.capability}, {memory}"


def _check_site_nodes() -> Iterator[Item]:
    """Check that each node of the site file answers."""
    site = load_site()
    try:
        nodes = candidates(site.nodes, site.slurm.interface, len(site.nodes)) if site.nodes else []
    except (UntestableError, UsageError) as error:
        yield Item.of_error("nodes", error)
        return
    for each in nodes:
        yield from _check_node(each)


def _check_node(candidate: Candidate) -> Iterator[Item]:
    what = f"node {candidate.host.name}"
    try:
        node = candidate.reach()
    except (UntestableError, UsageError) as error:
        yield Item.of_error(what, error)
        return
    yield Item("ok", what, f"{node.address} on {node.interface}; {', '.join(node.facts.gpus) or 'no GPU'}")
    if not node.host.is_local and node.facts.gpus and node.facts.xids is None:
        yield Item("warning", what, "its Xids cannot be read", "add your user to the group adm there")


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
    there = mirror.nearest_existing(folder)
    if not (there.is_dir() and os.access(there, os.W_OK)):
        cure = "change its owner, or use another folder"
        return Item("problem", f"disk for {what}", f"{there} cannot be written", cure)
    return check_room(what, folder, fix)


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
