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
    """Yield the lines of the doctor's report: GPUs, runtimes, nodes, disks, the Hugging Face login, and models.

    `files` are scenario files, whose needs, builds and models are checked too. `image` is an image to check by itself.
    """
    gpus = allocation.allowed(options.gpus)
    yield _check_gpus(gpus)
    # An image by itself is wrapped in a scenario, with a placeholder for the model that every server must have.
    scenarios = [Scenario(name=image, server=Server(image=image, model="/no-model"))] if image else []
    for file in files:
        if file.scenario is None:
            yield Item("problem", file.name, file.error, "correct the file")
        elif reason := options.reason_to_skip(file.scenario):
            yield Item("warning", file.name, f"will be skipped: {reason}", "run it on a machine that has that")
        else:
            scenarios.append(file.scenario)

    # Containers are checked even without an image if a launcher is given, or if no file says what is needed.
    with_images = bool(options.launcher) or not files
    for runtime, builds in _builds_by_runtime(scenarios, options, with_images=with_images):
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
    """Yield each runtime that the scenarios use, with the builds of vLLM to check on it.

    A build is listed at most twice: once with GPUs and once without. With `with_images`, the runtime that runs
    container images is yielded even if no scenario has an image.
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
    """Yield what each of a scenario's servers runs from, with the GPUs that it could use.

    That is its image on a container runtime, and otherwise its virtual environment or its program.
    """
    usable_gpus = allocation.fitting(scenario.needs, options.gpus_for(scenario) or [])
    for server in _installed_servers(scenario, runtime, options):
        name = server.image if runtime.takes_image else server.venv or server.command[0]
        if name:
            yield BuildToCheck(name, server, usable_gpus if gpu_count.uses_gpus(server) else [])


def _installed_servers(scenario: Scenario, runtime: Runtime, options: Options) -> list[Server]:
    """Return a scenario's servers with their images or environments, without those that a run has yet to install."""
    catalog = options.catalog_for(runtime)
    return [catalog.located(server) for server in axes.servers(scenario) if catalog.is_installed(server)]


def _check_installs(scenarios: Sequence[Scenario], options: Options) -> Iterator[Item]:
    """Warn of each build in `server.vllm` that could not be checked, because no run has installed it yet."""
    not_installed = {
        server.vllm
        for scenario in scenarios
        for server in axes.servers(scenario)
        if not options.catalog_for(options.runtime_for(scenario)).is_installed(server)
    }
    for name in sorted(map(str, not_installed)):
        yield Item("warning", f"vLLM {name}", "is not installed yet, so it was not checked", "a run installs it")


def _check_gpus(gpus: list[Gpu] | None) -> Item:
    """Return the report's line on the GPUs that this job may use. `gpus` is None if NVIDIA's library finds none."""
    if fault := trouble():
        return Item("problem", "GPUs", fault, "see what nvidia-smi and dmesg say; a reboot usually fixes it")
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
    for node in nodes:
        yield from _check_node(node)


def _check_node(candidate: Candidate) -> Iterator[Item]:
    """Check that a node of the site file answers. Warn if its GPUs' error reports (Xids) cannot be read there."""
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
    """Check that the disk that holds `folder` can be written and has room. The folder need not exist yet.

    `what` says what is kept there, and `fix` is the advice to give if there is too little room.
    """
    existing = mirror.nearest_existing(folder)
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        cure = "change its owner, or use another folder"
        return Item("problem", f"disk for {what}", f"{existing} cannot be written", cure)
    return check_room(what, folder, fix)


def _check_login() -> Item:
    """Return the report's line on whether there is a Hugging Face token, which gated models need."""
    token, why_unreadable = hub.login()
    if token:
        return Item("ok", "Hugging Face login", "there is one")
    fix = "for gated models, `hf auth login` or set HF_TOKEN"
    return Item("warning", "Hugging Face login", why_unreadable or "there is none", fix)


def _check_models(servers: Sequence[Server]) -> Iterator[Item]:
    """Check that each model, tokenizer and adapter can be fetched from the Hugging Face Hub.

    Local folders, and the models of servers that are set to be offline, are skipped.
    """
    wanted = {source: server for server in servers for source in sources(server)}
    for source, server in wanted.items():
        if not source.repo or hub.is_offline(server):
            continue
        try:
            file_sizes = downloads.sizes(server, source)
        except (UntestableError, UsageError) as error:
            yield Item("problem", source.name, str(error))
            continue
        if file_sizes is None:
            yield Item(
                "warning", source.name, "the Hub cannot be reached", "check the proxy, or fill the cache elsewhere"
            )
        else:
            yield Item("ok", source.name, f"can be fetched ({sum(file_sizes.values()) / 1e9:.1f} GB)")
