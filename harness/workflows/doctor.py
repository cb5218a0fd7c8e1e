"""`crashladder doctor`: whether this machine is ready for a night, and how to fix what is not."""

import os
import platform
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

# Below the first of each pair a run will fail, and below the second a new image or model may not fit.
_ROOM_GB = {"models": (5, 100), "compile caches": (1, 20), "results": (0.2, 2), "images": (5, 40)}
_TOOLKIT = (
    "install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)


@dataclass(frozen=True)
class Exam:
    state: Literal["ok", "warning", "problem"]
    what: str
    found: str
    fix: str = ""


def examine(members: Sequence[SuiteFile], image: str | None, options: Options) -> Iterator[Exam]:
    """With scenarios, their needs, images and models are checked too."""
    gpus = allocation.allowed(options.gpus)
    yield _gpus(gpus)
    servers: list[tuple[bool, Server]] = []
    for member in members:
        if member.scenario is None:
            yield Exam("problem", member.name, member.mistake, "correct the file")
        elif lacking := options.reason_to_skip(member.scenario):
            yield Exam("warning", member.name, f"will be skipped: {lacking}", "run it on a machine that has that")
        else:
            servers += [
                (options.runtime_for(member.scenario).traits.uses_docker, each)
                for each in axes.servers(member.scenario)
            ]

    images = [image] if image else []
    images += [server.image for in_docker, server in servers if in_docker and server.image]
    if options.launcher:
        yield _launcher(options.launcher)
    elif images or not members:
        yield from _docker(list(dict.fromkeys(images)), gpus or [], needed=bool(images))
    yield _disk("models", hub.default_cache(), "set HF_HOME, or hf_home in the site file, to a larger disk")
    yield _disk("compile caches", cache_root(), f"delete {cache_root()}/compile, or move it with {CACHE_VARIABLE}")
    yield _disk("results", folders.RESULTS, "remove old runs, or use --out")
    yield from _tokens([server for _, server in servers])


def _gpus(gpus: list[Gpu] | None) -> Exam:
    if broken := trouble():
        return Exam("problem", "GPUs", broken, "see what nvidia-smi and dmesg say; a reboot usually mends it")
    if gpus is None:
        return Exam("warning", "GPUs", "NVML finds none", "install the NVIDIA driver, until nvidia-smi lists them")
    if not gpus:
        return Exam(
            "warning", "GPUs", "this job may use none", "check CUDA_VISIBLE_DEVICES, --gpus and the job's --gres"
        )
    each = (
        f"{g.index}: {g.name}, {g.capability}, {g.memory / 2**30:.0f} GiB{' of the host' * g.unified}" for g in gpus
    )
    return Exam("ok", "GPUs", f"{'; '.join(each)}; driver {gpus[0].driver}")


def _launcher(launcher: str) -> Exam:
    name = shlex.split(launcher)[0]
    if found := shutil.which(name):
        return Exam("ok", "launcher", found)
    return Exam("problem", "launcher", f"{name} is not on the PATH", "install it, or load its module")


def _docker(images: list[str], gpus: list[Gpu], *, needed: bool) -> Iterator[Exam]:
    try:
        client = daemon.connect()
        with daemon.explained("describe itself"):
            info = client.info()
    except UntestableError as error:
        found, _, fix = str(error).partition("; ")
        yield Exam("problem" if needed else "warning", "engine", found, f"{fix}, or --launcher".lstrip(", or"))
        return
    yield Exam("ok", "engine", f"Docker {info['ServerVersion']}")
    yield _disk("images", Path(info["DockerRootDir"]), "remove old images with `docker image prune`")
    if gpus and not images:
        yield Exam("warning", "GPUs in a container", "not checked", "name an image with --image, or a scenario")
    for name in images:
        yield from _image(client, name, gpus)


def _image(client: docker.DockerClient, name: str, gpus: list[Gpu]) -> Iterator[Exam]:
    try:
        image = client.images.get(name)
    except docker.errors.DockerException:
        yield Exam("warning", name, "is not on this machine, so it was not checked", f"docker pull {name}")
        return
    built, here = (architecture_name(word) for word in (image.attrs["Architecture"], platform.machine()))
    if built != here:
        yield Exam(
            "problem", name, f"is for {image.attrs['Architecture']}, and this is {here}", f"pull its tag for {here}"
        )
        return
    yield Exam("ok", name, f"is for {here}")
    if gpus:
        try:
            seen = visible_gpus(client, name, [gpu.uuid for gpu in gpus])
        except UntestableError as error:
            yield Exam("problem", "GPUs in a container", str(error), _TOOLKIT)
            return
        missing = [str(gpu.index) for gpu in gpus if gpu.uuid not in seen]
        found = f"nvidia-smi in {name} lists " + (f"no GPU {', '.join(missing)}" if missing else "every one")
        yield Exam("problem" if missing else "ok", "GPUs in a container", found, _TOOLKIT * bool(missing))


def _disk(what: str, folder: Path, fix: str) -> Exam:
    # Not Path.exists, which raises where a folder may not be looked into.
    there = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.exists(each))  # noqa: PTH110
    if what != "images" and not os.access(there, os.W_OK):
        return Exam(
            "problem", f"disk for {what}", f"{there} cannot be written", "change its owner, or use another folder"
        )
    free, (least, roomy) = shutil.disk_usage(there).free / 1e9, _ROOM_GB[what]
    found = f"{free:.0f} GB free for {folder}"
    if free >= roomy:
        return Exam("ok", f"disk for {what}", found)
    return Exam("problem" if free < least else "warning", f"disk for {what}", found, fix)


def _tokens(servers: Sequence[Server]) -> Iterator[Exam]:
    if hub.token():
        yield Exam("ok", "Hugging Face login", "there is one")
    else:
        yield Exam(
            "warning", "Hugging Face login", "there is none", "for gated models, `hf auth login` or set HF_TOKEN"
        )
    wanted = {(model, revision): server for server in servers for model, revision in hub.models(server)}
    for (model, revision), server in wanted.items():
        if not hub.is_hub_name(model) or hub.is_offline(server):
            continue
        try:
            files = hub.listing(server, model, revision, lambda activity: None)
        except (UntestableError, UsageError) as error:
            yield Exam("problem", model, str(error))
            continue
        if files:
            yield Exam("ok", model, f"can be fetched ({sum(files.values()) / 1e9:.1f} GB)")
        else:
            yield Exam("warning", model, "the Hub cannot be reached", "check the proxy, or fill the cache elsewhere")
