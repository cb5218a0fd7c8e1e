"""Connects to the Docker engine, gets images from it, and turns its errors into advice."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import docker.errors
from docker.context import ContextAPI
from docker.models.images import Image
from docker.utils import parse_repository_tag

import docker
from harness.base.errors import UntestableError
from harness.base.terms import Say
from harness.runtime.protocol import PortTakenError
from harness.scenario.needs import architecture_name

NO_GPU_DRIVER = (
    "Docker cannot give the container a GPU: install the NVIDIA driver and the NVIDIA Container Toolkit, "
    "or set server.container.gpus to none for an image that needs no GPU"
)
_SOCKET = "unix:///var/run/docker.sock"
_NO_SUCH_REPOSITORY = re.compile(r"pull access denied|repository does not exist|manifest unknown|: not found")
_INSTEAD = "or use --runtime process"
_TIMEOUT = 180  # seconds; removing a container that holds a GPU's memory is slow


def connect() -> docker.DockerClient:
    """Return a client for the local engine. Raises UntestableError if it is remote, forbidden or not running."""
    address = os.environ.get("DOCKER_HOST") or ContextAPI.kwargs_from_context().get("base_url") or _SOCKET
    is_socket_or_loopback = re.match(r"(http\+)?unix:|\w+://(localhost|127\.[\d.]+|\[::1\])[:/]", address)
    if not is_socket_or_loopback or "ssh:" in address:
        raise UntestableError(
            f"the Docker engine at {address} is remote, and crashladder reaches servers only over loopback",
            cure="run crashladder on that machine, or unset DOCKER_HOST and use the default context",
        )
    try:
        return docker.from_env(timeout=_TIMEOUT)
    except docker.errors.DockerException as error:
        if "Permission denied" in str(error):
            raise UntestableError(
                f"no permission to use the Docker engine at {address}", cure=f"join the docker group, {_INSTEAD}"
            ) from None
        raise UntestableError(f"no Docker engine answers at {address}", cure=f"start one, {_INSTEAD}") from None


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn Docker's errors in the block into UntestableError or PortTakenError. `doing` names the action."""
    try:
        yield
    except docker.errors.APIError as error:
        said = str(error.explanation or error)
        if re.search(r"address already in use|port is already allocated", said):
            raise PortTakenError(said) from None
        if re.search(r"could not select device driver|nvidia-container|libnvidia-ml|CDI device", said):
            raise UntestableError(f"{NO_GPU_DRIVER} (Docker said: {said})") from None
        cure = ""
        if "rlimit" in said:
            cure = "this engine's own limits are below those in server.container.ulimits"
        if "executable file not found" in said:
            cure = "check server.command against the image"
        raise UntestableError(f"Docker could not {doing}: {said}", cure=cure) from None
    except (docker.errors.DockerException, OSError) as error:
        raise UntestableError(f"the Docker engine stopped answering while asked to {doing}: {error}") from None


def get_image(
    client: docker.DockerClient, name: str, platform: str | None, say: Say, *, refresh: bool = False
) -> Image:
    """Return an image, and pull it if it is missing. Raises UntestableError.

    With `refresh`, an image that came from a registry is pulled again. If no registry has it and it may have been built
    on this machine, the local one is returned.
    """
    local_image = None
    with explained(f"look for the image {name}"), suppress(docker.errors.NotFound):
        local_image = client.images.get(name)
    if local_image and not (refresh and registry_digest(local_image.attrs)):
        return local_image
    why_pulled = "whose copy on this machine may be stale" if local_image else "which is not on this machine"
    try:
        return _pull(client, name, platform, say, why_pulled)
    except UntestableError as error:
        if local_image and _may_be_built_here(local_image.attrs) and _NO_SUCH_REPOSITORY.search(str(error)):
            say(f"no registry has {name}, so it is taken to have been built here")
            return local_image
        raise


def registry_digest(attrs: dict[str, Any]) -> str | None:
    """Return `name@digest` of an image in the registry that it came from, or None if it was built on this machine.

    `attrs` is Docker's description of the image. The containerd image store lists a digest for a local build too, so
    that one has to be left out.
    """
    digests = attrs.get("RepoDigests") or ()
    if _may_be_built_here(attrs):
        engine_says_built_here = (attrs.get("Identity") or {}).get("Build")
        if engine_says_built_here:
            return None
        # In a registry, only Docker's own images have no slash in their name, and vLLM is none of those.
        digests = [digest for digest in digests if "/" in digest]
    return next(iter(digests), None)


def _may_be_built_here(attrs: dict[str, Any]) -> bool:
    """Return True if an image may have been built on this machine, although Docker lists a registry digest for it.

    The containerd image store lists a local build's own id as such a digest. A record of a pull rules that out.
    """
    is_own_id = any(each.endswith(f"@{attrs['Id']}") for each in attrs.get("RepoDigests") or ())
    return is_own_id and not (attrs.get("Identity") or {}).get("Pull")


def _pull(client: docker.DockerClient, name: str, platform: str | None, say: Say, why: str) -> Image:
    """Pull an image and return it, while `say` shows the progress. `why` tells, in an error, why it was needed."""
    with explained(f"pull the image {name}, {why}"):
        say(f"pulling {name}")
        repository, tag = parse_repository_tag(name)
        layers: dict[str, dict[str, Any]] = {}
        for event in client.api.pull(repository, tag or "latest", stream=True, decode=True, platform=platform):
            if "error" in event:  # the stream reports a failure as an event. Raise it, for `explained` to word
                raise docker.errors.APIError(event["error"], explanation=event["error"])
            if event.get("status") == "Downloading":
                layers[event["id"]] = event.get("progressDetail", {})
                done, total = (sum(layer.get(k, 0) for layer in layers.values()) for k in ("current", "total"))
                say(f"pulling {name}: {done / 1e9:.1f} of {total / 1e9:.1f} GB")
        return client.images.get(name)


def require_architecture(image: Image, name: str, platform: str | None) -> None:
    """Raise UntestableError if the image is for another processor, unless a `platform` was asked for."""
    of_image, of_machine = (
        architecture_name(word) for word in (image.attrs.get("Architecture", ""), os.uname().machine)
    )
    if of_image and of_machine and of_image != of_machine and not platform:
        raise UntestableError(f"the image {name} is for {of_image}, and this machine is {of_machine}")


def host_has_gpu() -> bool:
    """Return True if this host has an NVIDIA driver."""
    return Path("/proc/driver/nvidia").exists() or Path("/dev/dxg").exists()  # the second is WSL's
