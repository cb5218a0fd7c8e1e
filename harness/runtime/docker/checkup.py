"""The lines of `doctor` on Docker's engine, the containers that it still holds, and each image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import docker.errors
from docker.models.containers import Container

import docker
from harness.base.errors import UntestableError
from harness.runtime.checkup import BuildToCheck, Item, State, check_room, check_start
from harness.runtime.docker import containers, daemon
from harness.runtime.docker.container_spec import ImageConfig
from harness.runtime.docker.engine import Engine
from harness.runtime.trial_start import RunPython
from harness.scenario.needs import architecture_name

_TOOLKIT = (
    "install the NVIDIA Container Toolkit, run `sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)


def check_docker(builds: Sequence[BuildToCheck], python: RunPython, *, has_gpus: bool) -> Iterator[Item]:
    """Yield the lines of `doctor` on Docker: the engine, its disk space, containers left by dead runs, and each image.

    `python` runs an image's own Python. If no engine answers, that is a problem only when there are images to check.
    """
    try:
        client = daemon.connect()
        with daemon.explained("describe itself"):
            info = client.info()
        engine, leftovers = Engine.of(client), containers.left_behind(client)
    except UntestableError as error:
        item = Item.of_error("engine", error, "problem" if builds else "warning")
        yield replace(item, fix=f"{item.fix}, or --launcher" if item.fix else "--launcher")
        return
    yield Item("ok", "engine", engine.name)
    yield from _check_engine(engine, builds)
    yield check_room("images", Path(info["DockerRootDir"]), "remove old images with `docker image prune`")
    for container, is_removable in leftovers.items():
        yield _left_behind(container, is_removable=is_removable)
    if has_gpus and not builds:
        yield Item("warning", "GPUs in a container", "not checked", "name an image with --image, or a scenario")
    for build in builds:
        yield from _check_image(client, build, python)


def _left_behind(container: Container, *, is_removable: bool) -> Item:
    """Return the line of `doctor` on a container whose run has ended or is unknown.

    `is_removable` says that this user's dead run left it, so the next run will remove it. Only such a container is a
    problem, and only if it has not exited.
    """
    remove = f"`docker rm -f {container.name}`"
    if is_removable:
        found, fix = "its run has ended", f"your next run in Docker removes it, or {remove}"
    else:
        found, fix = "another user or an older crashladder started it", f"if nobody needs it, {remove}"
    state: State = "problem" if is_removable and container.status != "exited" else "warning"
    return Item(state, f"container {container.name}", f"is {container.status}, and {found}", fix)


def _check_engine(engine: Engine, builds: Sequence[BuildToCheck]) -> Iterator[Item]:
    """Yield a line of `doctor` for each thing that the engine cannot do: pass on GPUs, or share the host's network.

    It is a problem if the server of one of the builds needs that, and otherwise a warning.
    """
    blocking = {
        engine.cannot_run(build.server, with_gpus=bool(build.gpus) or build.server.container.gpus not in {None, "none"})
        for build in builds
    }
    for shortcoming in filter(None, [engine.no_gpus, engine.no_host_network]):
        yield Item("problem" if shortcoming in blocking else "warning", "engine", shortcoming.problem, shortcoming.cure)


def _check_image(client: docker.DockerClient, build: BuildToCheck, python: RunPython) -> Iterator[Item]:
    """Yield the lines of `doctor` on an image: whether it is here, suits this processor, and has a vLLM that works."""
    name = build.name
    try:
        image = client.images.get(name)
        daemon.require_architecture(image, name, build.server.container.platform)
    except docker.errors.DockerException:
        yield Item("warning", name, "is not on this machine, so it was not checked", f"docker pull {name}")
        return
    except UntestableError as error:
        yield Item("problem", name, str(error), "pull its tag for this machine's architecture")
        return
    architecture = image.attrs["Architecture"]
    yield Item("ok", name, f"is for {architecture_name(architecture) or architecture}")
    if ImageConfig.of(image.attrs).for_cpu:
        build = replace(build, gpus=[])  # so that CUDA is not tried
    for item in check_start(build, python):
        # If Docker cannot pass on a GPU, advise installing the NVIDIA Container Toolkit.
        yield replace(item, state="problem", fix=_TOOLKIT) if daemon.NO_GPU_DRIVER in item.found else item
