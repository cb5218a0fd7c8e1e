"""`crashladder doctor`: checks that this machine can run scenarios, and says how to fix each problem."""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import docker
from harness.base import folders
from harness.base.errors import UntestableError, UsageError
from harness.base.files import CACHE_VARIABLE, cache_root
from harness.models import hub
from harness.runner.options import Options
from harness.runtime.docker import daemon
from harness.runtime.docker.runtime import visible_gpus
from harness.runtime.node import allocation
from harness.runtime.node.gpus import Gpu, trouble
from harness.scenario import axes
from harness.scenario.needs import architecture_name
from harness.scenario.schema import Server
from harness.workflows.suite.selection import SuiteFile

# Free space: below the first number a run will fail, and below the second a new image or model may not fit.
_ROOM_GB = {"models": (5, 100), "compile caches": (1, 20), "results": (0.2, 2), "images": (5, 40)}
_TOOLKIT = (
    "install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)


@dataclass(frozen=True)
class Item:
    """One line of the doctor's report: what was checked, what was found, and the fix if one is needed."""

    state: Literal["ok", "warning", "problem"]
    what: str
    found: str
    fix: str = ""


def check_machine(files: Sequence[SuiteFile], image: str | None, options: Options) -> Iterator[Item]:
    """Check the GPUs, the engine, the disks and the Hub, and the needs, images and models of any scenarios."""
    gpus = allocation.allowed(options.gpus)
    yield _check_gpus(gpus)
    servers: list[Server] = []
    images: dict[str, str | None] = {image: None} if image else {}  # each with the platform that is asked for
    for file in files:
        if file.scenario is None:
            yield Item("problem", file.name, file.error, "correct the file")
        elif lacking := options.reason_to_skip(file.scenario):
            yield Item("warning", file.name, f"will be skipped: {lacking}", "run it on a machine that has that")
        else:
            servers += (own := axes.servers(file.scenario))
            if options.runtime_for(file.scenario).traits.uses_docker:
                images |= {server.image: server.container.platform for server in own if server.image}

    if options.launcher:
        yield _check_launcher(options.launcher)
    elif images or not files:
        yield from _check_docker(images, gpus or [])
    yield _check_disk("models", hub.default_cache(), "set HF_HOME, or hf_home in the site file, to a larger disk")
    cache = cache_root()
    yield _check_disk("compile caches", cache, f"delete {cache}/compile, or move it with {CACHE_VARIABLE}")
    yield _check_disk("results", folders.RESULTS, "remove old runs, or use --out")
    yield from _check_hub(servers)


def _check_gpus(gpus: list[Gpu] | None) -> Item:
    if broken := trouble():
        return Item("problem", "GPUs", broken, "see what nvidia-smi and dmesg say; a reboot usually fixes it")
    if gpus is None:
        return Item("warning", "GPUs", "NVML finds none", "install the NVIDIA driver, until nvidia-smi lists them")
    if not gpus:
        return Item("warning", "GPUs", "this job may use none", "check CUDA_VISIBLE_DEVICES, --gpus and Slurm's --gres")
    return Item("ok", "GPUs", f"{'; '.join(map(_describe_gpu, gpus))}; driver {gpus[0].driver}")


def _describe_gpu(gpu: Gpu) -> str:
    shared = " of the host" if gpu.unified else ""
    return f"{gpu.index}: {gpu.name}, {gpu.capability}, {gpu.memory / 2**30:.0f} GiB{shared}"


def _check_launcher(launcher: str) -> Item:
    name = shlex.split(launcher)[0]
    if found := shutil.which(name):
        return Item("ok", "launcher", found)
    return Item("problem", "launcher", f"{name} is not on the PATH", "install it, or load its module")


def _check_docker(images: dict[str, str | None], gpus: list[Gpu]) -> Iterator[Item]:
    """Check that the engine answers and has disk space, and then check each image."""
    try:
        client = daemon.connect()
        with daemon.explained("describe itself"):
            info = client.info()
    except UntestableError as error:
        found, _, fix = str(error).partition("; ")
        yield Item("problem" if images else "warning", "engine", found, f"{fix}, or --launcher".lstrip(", or"))
        return
    yield Item("ok", "engine", f"Docker {info['ServerVersion']}")
    yield _check_disk("images", Path(info["DockerRootDir"]), "remove old images with `docker image prune`")
    if gpus and not images:
        yield Item("warning", "GPUs in a container", "not checked", "name an image with --image, or a scenario")
    for name, platform in images.items():
        yield from _check_image(client, name, platform, gpus)


def _check_image(client: docker.DockerClient, name: str, platform: str | None, gpus: list[Gpu]) -> Iterator[Item]:
    """Check that an image is on this machine, suits its architecture, and sees the GPUs."""
    try:
        image = client.images.get(name)
        daemon.require_architecture(image, name, platform)
    except docker.errors.DockerException:
        yield Item("warning", name, "is not on this machine, so it was not checked", f"docker pull {name}")
    except UntestableError as error:
        yield Item("problem", name, str(error), "pull its tag for this machine's architecture")
    else:
        built = image.attrs["Architecture"]
        yield Item("ok", name, f"is for {architecture_name(built) or built}")
        if gpus:
            yield _check_gpus_in_image(client, name, gpus)


def _check_gpus_in_image(client: docker.DockerClient, name: str, gpus: list[Gpu]) -> Item:
    what = "GPUs in a container"
    try:
        seen = visible_gpus(client, name, [gpu.uuid for gpu in gpus])
    except UntestableError as error:
        return Item("problem", what, str(error), _TOOLKIT)
    if missing := [str(gpu.index) for gpu in gpus if gpu.uuid not in seen]:
        return Item("problem", what, f"nvidia-smi in {name} lists no GPU {', '.join(missing)}", _TOOLKIT)
    return Item("ok", what, f"nvidia-smi in {name} lists every one")


def _check_disk(what: str, folder: Path, fix: str) -> Item:
    """Check that the disk that holds `folder` can be written and has room."""
    # Not Path.exists, which raises where a folder may not be looked into.
    there = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.exists(each))  # noqa: PTH110
    name = f"disk for {what}"
    if what != "images" and not os.access(there, os.W_OK):
        return Item("problem", name, f"{there} cannot be written", "change its owner, or use another folder")
    free, (least, roomy) = shutil.disk_usage(there).free / 1e9, _ROOM_GB[what]
    found = f"{free:.0f} GB free for {folder}"
    if free >= roomy:
        return Item("ok", name, found)
    return Item("problem" if free < least else "warning", name, found, fix)


def _check_hub(servers: Sequence[Server]) -> Iterator[Item]:
    """Check the Hugging Face login, and that each model can be fetched."""
    if hub.token():
        yield Item("ok", "Hugging Face login", "there is one")
    else:
        fix = "for gated models, `hf auth login` or set HF_TOKEN"
        yield Item("warning", "Hugging Face login", "there is none", fix)
    wanted = {(model, revision): server for server in servers for model, revision in hub.models(server)}
    for (model, revision), server in wanted.items():
        if not hub.is_hub_name(model) or hub.is_offline(server):
            continue
        try:
            files = hub.listing(server, model, revision, lambda activity: None)
        except (UntestableError, UsageError) as error:
            yield Item("problem", model, str(error))
            continue
        if files:
            yield Item("ok", model, f"can be fetched ({sum(files.values()) / 1e9:.1f} GB)")
        else:
            yield Item("warning", model, "the Hub cannot be reached", "check the proxy, or fill the cache elsewhere")
