"""Creates and removes crashladder's containers. Labels say who started each, so a later run can find its orphans."""

import io
import os
import tarfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import docker.errors
from docker.models.containers import Container
from pydantic import BaseModel, ValidationError

import docker
from harness.base.errors import UntestableError
from harness.base.signals import uninterrupted
from harness.records.environment import Host
from harness.runtime.docker import daemon
from harness.runtime.docker.engine import Engine
from harness.runtime.docker.ownership import Written
from harness.runtime.machine.host import this_host
from harness.runtime.protocol import PYTHON_SECONDS
from harness.standalone.supervisor.processes import birth

_BOOT, _STARTER, _WRITTEN = "crashladder.boot", "crashladder.starter", "crashladder.written"


class Starter(BaseModel, frozen=True):
    """The process that started a container."""

    user: int
    host: Host
    namespace: int  # of process ids; crashladder may itself run in a container
    pid: int
    born: int | None

    @classmethod
    def this(cls) -> "Starter":
        """Describe this process."""
        namespace = 0
        with suppress(OSError):
            namespace = Path("/proc/self/ns/pid").stat().st_ino
        return cls(user=os.geteuid(), host=this_host(), namespace=namespace, pid=os.getpid(), born=birth(os.getpid()))

    def has_ended(self, asker: "Starter") -> bool:
        """Return True only if the process `asker` can be sure that this one has ended."""
        if asker.host.rebooted_since(self.host):
            return True
        # /proc may hide the processes of other users.
        comparable = (self.host, self.namespace, self.user) == (asker.host, asker.namespace, asker.user)
        return comparable and self.born is not None and birth(self.pid) != self.born


def create(
    client: docker.DockerClient, options: dict[str, Any], written: Written | None = None, mark: str = ""
) -> Container:
    """Create a labelled container. `mark` is that of its boot, if it is a server."""
    labels = {
        _BOOT: mark,
        _STARTER: Starter.this().model_dump_json(),
        _WRITTEN: (written or Written()).model_dump_json(),
    }
    return client.containers.create(name=f"crashladder-{mark[:12]}" if mark else None, labels=labels, **options)


def run_once(client: docker.DockerClient, options: dict[str, Any], written: Written | None = None) -> str:
    """Run a container to its end, remove it, and return its standard output. Raises UntestableError."""
    with daemon.explained("run a command in the image"), ExitStack() as cleanup:
        with uninterrupted():
            container = create(client, options, written)
            cleanup.callback(remove, container)
        container.start()
        if container.wait(timeout=PYTHON_SECONDS)["StatusCode"]:
            # Python writes the rest of its ordinary output as it ends, after the error.
            said = container.logs(stdout=False).strip() or container.logs().strip()
            raise UntestableError(said.decode(errors="replace").rpartition("\n")[2])
        return container.logs(stderr=False).decode(errors="replace")


def remove(container: Container) -> None:
    """Remove a container, unless it is gone or is being removed already, and hand over the files that it wrote."""
    try:
        container.remove(force=True, v=True)
    except docker.errors.APIError as error:
        if not isinstance(error, docker.errors.NotFound) and "already in progress" not in str(error):
            raise
    # The server is gone, which is what matters to the run. `crashladder cache --prune` tries again.
    with suppress(UntestableError, ValidationError):
        written = Written.model_validate_json(container.labels.get(_WRITTEN, "{}"))
        assert container.client
        hand_over(container.client, written, container.attrs["Image"], container.attrs["Config"]["User"])


def hand_over(client: docker.DockerClient, written: Written, image: str, user: str) -> None:
    """Make what `user` of an image wrote in these folders this user's to delete. Raises UntestableError."""
    if written.folders and (options := written.options(image, user, rootless=Engine.of(client).is_rootless)):
        run_once(client, options)


def of_boot(client: docker.DockerClient, mark: str) -> list[Container]:
    """Return the containers of one boot."""
    return _labelled(client, f"{_BOOT}={mark}")


def left_behind(client: docker.DockerClient) -> dict[Container, bool]:
    """Return the containers whose run has ended or is unknown, each with whether this user's runs may remove it."""
    found, this = {}, Starter.this()
    with daemon.explained("list its containers"):
        labelled = _labelled(client, _BOOT)
    for container in labelled:
        try:
            starter = Starter.model_validate_json(container.labels.get(_STARTER, ""))
        except ValidationError:  # the first release did not say who started a container
            found[container] = False
        else:
            if starter.has_ended(this):
                found[container] = starter.user == this.user
    return found


def clear_orphans(client: docker.DockerClient) -> list[str]:
    """Remove the containers that this user's dead runs have left, and return their names."""
    orphans = [container for container, is_ours in left_behind(client).items() if is_ours]
    with daemon.explained("remove a container"):
        for container in orphans:
            remove(container)
    return [str(container.name) for container in orphans]


def _labelled(client: docker.DockerClient, label: str) -> list[Container]:
    return list(client.containers.list(all=True, filters={"label": label}, ignore_removed=True))


def read_file(container: Container, path: str) -> str:
    """Return the text of a file in a container, or "" if it cannot be read."""
    with suppress(docker.errors.DockerException, OSError, tarfile.TarError):
        chunks, _ = container.get_archive(path)
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            if (member := archive.next()) and member.isfile() and (file := archive.extractfile(member)):
                return file.read().decode(errors="replace")
    return ""
