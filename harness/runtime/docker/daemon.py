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
    if not re.match(r"(http\+)?unix:|\w+://(localhost|127\.[\d.]+|\[::1\])[:/]", address) or "ssh:" in address:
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
    """Return an image, and pull it if it is missing. With `refresh`, pull it again if it came from a registry."""
    here = None
    with explained(f"look for the image {name}"), suppress(docker.errors.NotFound):
        here = client.images.get(name)
    if here and not (refresh and registry_digest(here.attrs)):
        return here
    why = "whose copy on this machine may be stale" if here else "which is not on this machine"
    try:
        return _pull(client, name, platform, say, why)
    except UntestableError as error:
        if here and _may_be_built_here(here.attrs) and _NO_SUCH_REPOSITORY.search(str(error)):
            say(f"no registry has {name}, so it is taken to have been built here")
            return here
        raise


def registry_digest(attrs: dict[str, Any]) -> str | None:
    """Return an image's name and digest in the registry that it came from, or None if it came from none."""
    digests = attrs.get("RepoDigests") or ()
    if _may_be_built_here(attrs):
        # A name without a namespace would be that of one of Docker's own images, and vLLM is none of those.
        digests = () if (attrs.get("Identity") or {}).get("Build") else [each for each in digests if "/" in each]
    return next(iter(digests), None)


def _may_be_built_here(attrs: dict[str, Any]) -> bool:
    """Return True if an image's digest may be its own id. The containerd store lists that for a local build too."""
    is_own_id = any(each.endswith(f"@{attrs['Id']}") for each in attrs.get("RepoDigests") or ())
    return is_own_id and not (attrs.get("Identity") or {}).get("Pull")


def _pull(client: docker.DockerClient, name: str, platform: str | None, say: Say, why: str) -> Image:
    with explained(f"pull the image {name}, {why}"):
        say(f"pulling {name}")
        repository, tag = parse_repository_tag(name)
        layers: dict[str, dict[str, Any]] = {}
        for event in client.api.pull(repository, tag or "latest", stream=True, decode=True, platform=platform):
            if "error" in event:
                raise docker.errors.APIError(event["error"], explanation=event["error"])
            if event.get("status") == "Downloading":
                layers[event["id"]] = event.get("progressDetail", {})
                done, total = (sum(layer.get(k, 0) for layer in layers.values()) for k in ("current", "total"))
                say(f"pulling {name}: {done / 1e9:.1f} of {total / 1e9:.1f} GB")
        return client.images.get(name)


def require_architecture(image: Image, name: str, platform: str | None) -> None:
    """Raise UntestableError if the image is for another processor, unless a `platform` was asked for."""
    built, here = (architecture_name(word) for word in (image.attrs.get("Architecture", ""), os.uname().machine))
    if built and here and built != here and not platform:
        raise UntestableError(f"the image {name} is for {built}, and this machine is {here}")


def host_has_gpu() -> bool:
    """Return True if this host has an NVIDIA driver."""
    return Path("/proc/driver/nvidia").exists() or Path("/dev/dxg").exists()  # the second is WSL's
