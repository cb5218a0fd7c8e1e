"""Two hosts of the tests' own: namespaces joined by a cable, each with its own processes, /dev/shm, sshd and Docker."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from harness.base.files import cache_root
from tests.real.engine import BASE, base_system
from tests.support import until

ADDRESSES = {"head": "10.77.0.1", "worker": "10.77.0.2"}
SET_UP = """
hostname {name}-box; ip link set lo up
mount -t tmpfs none /dev/shm; mount -t tmpfs none /run; mkdir /run/sshd
mount --bind {folder}/ssh_config /etc/ssh/ssh_config
for made in {made}; do mkdir -p $made; mount -t tmpfs none $made; done
/usr/sbin/sshd -D -f {folder}/sshd_config -o PidFile=none &
touch {folder}/{name}.up
while :; do sleep 1000; done
"""


class Host:
    def __init__(self, name, folder, cleanup):
        self.name, self.folder, self._cleanup = name, folder, cleanup
        made = " ".join(str(cache_root() / kind) for kind in ("patched", "models"))  # so that these must be sent
        apart = ["unshare", "--net", "--mount", "--ipc", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        outer = subprocess.Popen([*apart, "sh", "-ec", SET_UP.format(name=name, folder=folder, made=made)])
        cleanup.callback(outer.wait)
        cleanup.callback(outer.kill)  # and with it every process on the host
        until((folder / f"{name}.up").exists)
        (self._first,) = psutil.Process(outer.pid).children()
        self.pid = self._first.pid

    @property
    def enter(self):
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--mount",
            "--ipc",
            "--uts",
            "--pid",
            f"--wdns={Path.cwd()}",
        ]

    def ask(self, *words, **options):
        return subprocess.run([*self.enter, *words], capture_output=True, text=True, check=True, **options).stdout

    def start_docker(self):
        self.enter_docker = ["env", "-u", "DOCKER_HOST", "docker"]
        places = [f"--data-root={self.folder}/{self.name}-docker", "--bridge=none", "--iptables=false"]
        daemon = subprocess.Popen([*self.enter, "dockerd", *places], stderr=subprocess.DEVNULL)
        self._cleanup.callback(daemon.kill)
        until(lambda: not subprocess.call([*self.enter, *self.enter_docker, "ps"], stderr=subprocess.DEVNULL))
        self.ask(*self.enter_docker, "import", base_system(), BASE)

    def processes(self, word):
        """Return the live processes of this host that have a word in their name or their arguments."""
        found, own = [], Path(f"/proc/{self.pid}/ns/net").readlink()
        for each in psutil.process_iter(["name", "cmdline", "status"]):
            is_named = word in " ".join([each.info["name"], *(each.info["cmdline"] or ())]).lower()
            if (
                is_named
                and each.info["status"] != "zombie"
                and os.path.realpath(f"/proc/{each.pid}/ns/net").endswith(str(own))
            ):
                found.append(each)
        return found

    def leftovers(self):
        running = [each.info for word in ("vllm", "standin", "sleep infinity") for each in self.processes(word)]
        containers = self.ask(*self.enter_docker, "ps", "-aq").split() if hasattr(self, "enter_docker") else []
        return [*running, *containers, *self.ask("ls", "/dev/shm").split()]


@contextmanager
def two_hosts():
    """Yield the head and the worker. The `site.yaml` in their folder lists both, as the owner of two Sparks would."""
    if missing := [name for name in ("sshd", "ssh", "ip", "dockerd") if not shutil.which(name)]:
        pytest.skip(f"the tests on two hosts need {', '.join(missing)}")
    if os.geteuid() != 0:
        pytest.skip("the tests on two hosts make namespaces, which needs root")
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="hosts-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        _configure(folder)
        head, worker = hosts = [Host(name, folder, cleanup) for name in ADDRESSES]
        cable = ["to-head", "netns", str(worker.pid), "type", "veth", "peer", "to-worker", "netns", str(head.pid)]
        subprocess.run(["ip", "link", "add", *cable], check=True)
        for host, interface in zip(hosts, ("to-worker", "to-head"), strict=True):
            host.ask("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", interface)
            host.ask("ip", "link", "set", interface, "up")
        until(lambda: not subprocess.call([*head.enter, "ssh", "-o", "BatchMode=yes", "worker-box", "true"]))
        yield head, worker


def _configure(folder):
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
    aliases = "".join(f"Host {name}-box\n  HostName {address}\n" for name, address in ADDRESSES.items())
    (folder / "ssh_config").write_text(
        f"{aliases}Host *\n  IdentityFile {folder}/user\n  UserKnownHostsFile {folder}/known\n"
    )
    rules = [f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/user.pub", "StrictModes no", "UsePAM yes"]
    (folder / "sshd_config").write_text("\n".join([*rules, "PasswordAuthentication no", ""]))
    nodes = [{"ssh": "worker-box", "interface": "to-head"}, {"ssh": "head-box", "interface": "to-worker"}]
    (folder / "site.yaml").write_text(json.dumps({"nodes": nodes}))
