"""A two-node Slurm cluster of the tests' own, in a network namespace."""

import os
import shutil
import stat
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import until

NODES = {"spark": (1, "gb10"), "big": (2, "h200")}
CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/ctld.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout=10
PartitionName=all Nodes=ALL Default=YES
PartitionName=short Nodes=ALL MaxTime=30
"""


class Cluster:
    def __init__(self, folder, namespace):
        self.folder, self.daemons = folder, {}
        self.enter = ["nsenter", f"--net=/run/netns/{namespace}", "env", f"SLURM_CONF={folder}/slurm.conf"]

    def ask(self, *words):
        return subprocess.run([*self.enter, *words], capture_output=True, text=True, check=False).stdout

    def start(self, name, *words):
        self.daemons[name] = subprocess.Popen([*self.enter, *words], stderr=subprocess.DEVNULL)

    def lose(self, node):
        """As a power cut would: the daemon and every job on the node end without a word."""
        self.daemons[node].kill()
        self.daemons[node].wait()
        for process in self._jobs(node):
            with suppress(psutil.Error):
                process.kill()

    def _jobs(self, node=None):
        """Known by this cluster's own configuration file."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                env = process.environ()
                if env.get("SLURM_CONF") == f"{self.folder}/slurm.conf" and "SLURM_JOB_ID" in env:
                    steps = [parent for parent in process.parents() if parent.name() == "slurmstepd"]
                    found += [*steps, process, *process.children(True)] * (node in (None, env.get("SLURMD_NODENAME")))
        return found


@contextmanager
def private_cluster():
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]:
        pytest.skip(f"the Slurm test needs {', '.join(missing)}")
    if os.geteuid() != 0:
        pytest.skip("the Slurm test starts a cluster of its own, which needs root")
    namespace, folder = f"crashladder-{uuid.uuid4().hex[:8]}", Path(tempfile.mkdtemp(prefix="slurm-"))
    subprocess.run(["ip", "netns", "add", namespace], check=True)
    cluster = Cluster(folder, namespace)
    try:
        _configure(cluster)
        files = [
            f"--{name}={folder}/munge.{name[:4].strip('-')}" for name in ("socket", "key-file", "pid-file", "seed-file")
        ]
        cluster.start("munge", "munged", "--foreground", "--force", *files)
        until((folder / "munge.sock").exists)
        cluster.start("controller", "slurmctld", "-D")
        for node in NODES:
            cluster.start(node, "slurmd", "-D", "-N", node)
        until(lambda: cluster.ask("sinfo", "-hN", "-p", "all", "-o", "%T").split() == ["idle", "idle"])
        yield cluster
    finally:
        for process in [*cluster._jobs(), *cluster.daemons.values()]:
            with suppress(psutil.Error):
                process.kill()
        subprocess.run(["ip", "netns", "delete", namespace], check=False)
        shutil.rmtree(folder, ignore_errors=True)


def _configure(cluster):
    folder = cluster.folder
    folder.chmod(0o755)
    cluster.ask("ip", "link", "set", "lo", "up")
    cluster.ask("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # without a second, Slurm resolves none
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    nodes, devices = [], []
    for port, (node, (count, feature)) in enumerate(NODES.items(), 17001):
        place = f"NodeHostname={node} NodeAddr=127.0.0.1 Port={port}"
        nodes.append(f"NodeName={node} {place} CPUs=4 RealMemory=8000 Gres=gpu:{count} Features={feature}")
        for number in range(count):
            os.mknod(folder / f"{node}{number}", stat.S_IFCHR | 0o666, Path("/dev/null").stat().st_rdev)
            devices.append(f"NodeName={node} Name=gpu File={folder}/{node}{number}")
    (folder / "slurm.conf").write_text("\n".join(nodes) + CONF.format(folder=folder, host=os.uname().nodename))
    (folder / "gres.conf").write_text("\n".join(devices) + "\n")
