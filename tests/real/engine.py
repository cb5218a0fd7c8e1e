"""A Docker engine of the tests' own, in a network namespace that keeps it off the host's firewall and routes."""

import copy
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

import docker
from harness.base.files import cache_root
from tests import docker29
from tests.real.users import USER
from tests.support import ROOT

REFUSED = "This machine refuses to start a Docker engine"
BASE = "crashladder-test-base"


class Engine:
    def __init__(self, folder, namespace):
        self.address = f"unix://{folder}/docker.sock"
        self.socket = folder / "docker.sock"
        self.enter = ["nsenter", f"--net=/run/netns/{namespace}"]
        self.client = None

    def entered_by(self, *words):
        """The same engine, for commands that these words start."""
        same = copy.copy(self)
        same.enter = [*self.enter, *words]
        return same

    def build(self, tag, *lines):
        """An image that has the stand-in as /standin.py."""
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w") as archive:
            text = "\n".join([f"FROM {BASE}", "COPY standin.py /", *lines]).encode()
            entry = tarfile.TarInfo("Dockerfile")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
            archive.add(ROOT / "tests" / "standin.py", "standin.py")
        context.seek(0)
        self.client.images.build(fileobj=context, custom_context=True, tag=tag, rm=True)
        return tag


@contextmanager
def private_engine():
    if missing := [name for name in ("dockerd", "ip", "nsenter", "setpriv", "debootstrap") if not shutil.which(name)]:
        pytest.skip(f"the container tests need {', '.join(missing)}")
    if os.geteuid() != 0:
        pytest.skip("the container tests start an engine of their own, which needs root")
    namespace = f"crashladder-{uuid.uuid4().hex[:8]}"
    made = subprocess.run(["ip", "netns", "add", namespace], capture_output=True, text=True, check=False)
    if made.returncode:
        pytest.skip(f"{REFUSED}: {made.stderr.strip()}")
    folder = Path(tempfile.mkdtemp(prefix="engine-"))
    engine, daemon, stack = Engine(folder, namespace), None, ExitStack()
    real = folder / "real.sock" if os.environ.get("CRASHLADDER_DOCKER_29") else engine.socket
    try:
        subprocess.run([*engine.enter, "ip", "link", "set", "lo", "up"], check=True)
        places = [f"--{name}={folder / name}" for name in ("data-root", "exec-root", "pidfile")]
        with (folder / "log").open("w") as log:
            options = [f"--host=unix://{real}", *places, *os.environ.get("CRASHLADDER_DOCKERD_OPTIONS", "").split()]
            daemon = subprocess.Popen([*engine.enter, "dockerd", *options], stderr=log)
        engine.client = _connect(f"unix://{real}", daemon, folder / "log")
        if real != engine.socket:
            stack.enter_context(docker29.in_front_of(real, engine.socket))
            engine.socket.chmod(0o660)
        os.chown(engine.socket, -1, USER)  # as the docker group; the folder around it stays closed
        engine.client.api.import_image_from_file(str(base_system()), repository=BASE)
        yield engine
    finally:
        if engine.client:
            for container in engine.client.containers.list(all=True):
                container.remove(force=True)
        stack.close()
        if daemon:
            daemon.terminate()
            daemon.wait()
        subprocess.run(["ip", "netns", "delete", namespace], check=False)
        subprocess.run(["umount", "--quiet", folder / "exec-root" / "netns" / "default"], check=False)
        shutil.rmtree(folder, ignore_errors=True)


def _connect(address, daemon, log):
    for _ in range(600):
        if daemon.poll() is not None:
            pytest.skip(f"{REFUSED}: {log.read_text().strip().splitlines()[-1]}")
        try:
            return docker.DockerClient(address, timeout=300)
        except docker.errors.DockerException:
            time.sleep(0.1)
    raise AssertionError(f"the engine does not answer:\n{log.read_text()}")


def base_system():
    """A minimal Debian with Python, made once. No image is pulled."""
    archive = cache_root() / "tests" / "bookworm.tar"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(archive.with_suffix(".lock")), tempfile.TemporaryDirectory() as root:  # two workers may need it
        if not archive.exists():
            packages = "--include=python3,libpython3.11,libnuma1,libgomp1"
            subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
            partial = archive.with_suffix(".partial")
            subprocess.run(["tar", "--exclude=*.deb", "-cf", partial, "-C", root, "."], check=True)
            partial.replace(archive)
    return archive
