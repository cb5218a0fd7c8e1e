"""A suite on a real Slurm cluster, with the stand-in for vLLM and for NVML."""

import json
import subprocess
from pathlib import Path

import pytest

import harness
from tests.e2e.test_suite_hunts import SHORT
from tests.nvml import Gpus
from tests.real.cluster import private_cluster
from tests.support import CRASHLADDER, boundary, journal, until

pytestmark = pytest.mark.real

SITE = """
slurm:
  node_wait: 5s
  features:
    gb10: {gpu: GB10, gpu_memory: 119g}
    h200: {gpu: H200, gpu_memory: 140g}
"""


def test_a_suite_survives_a_requeue_and_the_loss_of_a_node(rig, gpus, monkeypatch):
    uuids, spark = gpus.install("H200", "H200"), Gpus(Path("spark").absolute())
    uuids += spark.install("GB10")
    Path("site.yaml").write_text(SITE + f"  setup: ['[ $SLURMD_NODENAME = big ] || export FAKE_NVML={spark.folder}']")
    monkeypatch.setenv("CRASHLADDER_SITE", "site.yaml")
    go = Path("go").absolute()
    pause = f"n == 4 and not __import__('os').path.exists({str(go)!r})"
    rig.add("requeued", {"when": pause, "do": "hang"}, "prompt >= 120", needs={"gpus": 2})
    rig.add("lost", {"when": "True", "do": "hang"}, needs={"gpu": "GB10"})
    rig.add("plain", ladder=None, needs={"gpu_memory": "141g"})
    rig.add("too-big", needs={"gpus": 8})

    def probes(name):
        """Return how many probes the run's latest server has been sent."""
        boots = [event["boot"] for event in journal(Path("night", name)) if event["event"] == "probe"]
        return boots.count(boots[-1]) if boots else 0

    with private_cluster() as cluster:
        run = subprocess.Popen([*cluster.enter, *CRASHLADDER, "run", "suite", "--slurm", "--out", "night"])
        try:
            until(lambda: probes("requeued") == 4 and probes("lost"), seconds=100)
            job = cluster.ask("squeue", "-h", "-o", "%i", "-n", "crashladder-requeued").strip()
            go.touch()
            cluster.ask("scontrol", "requeue", job)
            cluster.lose("spark")
            assert run.wait(300) == 1
        finally:
            run.terminate()
        assert cluster.ask("squeue", "-h", "-t", "pending,running") == ""

    entries = {entry["scenario"]: entry for entry in json.loads(Path("night/suite.json").read_text())["entries"]}
    assert {name: entry["outcomes"] for name, entry in entries.items()} == {
        "lost": ["not-tested"],
        "plain": ["as-expected"],
        "requeued": ["regressed"],
        "too-big": ["skipped"],
    }
    assert "its node spark was lost" in Path("night/summary.md").read_text()
    assert "was requeued" in entries["requeued"]["note"]
    assert boundary(harness.load_result("night/requeued").findings[0]) == ("boundary", 119, 120, True)
    assert sum(event["event"] == "resumed" for event in journal(Path("night/requeued"))) == 1
    places = {(boot["env"]["SLURMD_NODENAME"], boot["env"]["CUDA_VISIBLE_DEVICES"]) for boot in rig.seen("boot")}
    assert places == {("big", ",".join(uuids[:2])), ("big", uuids[0]), ("spark", uuids[2])}
    for boot in rig.seen("boot"):
        Path(boot["segment"]).unlink(missing_ok=True)  # a node that lost its power would have lost these too


def test_a_job_gets_processors_and_memory_and_one_that_can_never_start_is_reported(rig, monkeypatch):
    monkeypatch.setenv("CRASHLADDER_SITE", "site.yaml")
    rig.add("plain", needs={"gpus": 0}, ladder=None)

    def night(site):
        Path("site.yaml").write_text(json.dumps({"slurm": {"partition": "short", "node_wait": "3s"} | site}))
        words = [*cluster.enter, *CRASHLADDER, "run", "suite", "--slurm"]
        return subprocess.run(words, capture_output=True, text=True, timeout=300, check=False)

    with private_cluster() as cluster:
        fitting, too_long = night({}), night({"time": "4h"})
        assert cluster.ask("squeue", "-h", "-t", "pending,running") == ""
    (boot,) = rig.seen("boot")
    given = boot["env"]["SLURM_CPUS_PER_TASK"], boot["env"]["SLURM_MEM_PER_NODE"]
    assert (fitting.returncode, *given) == (0, "3", "3600"), "half of the node with two GPUs"
    assert (too_long.returncode, "Slurm's reason is PartitionTimeLimit" in too_long.stdout) == (125, True)


def test_a_job_hunts_and_is_told_what_the_night_before_found(rig):
    rig.add("hunted", "True", hunt={"max_boots": 1}, needs={"gpus": 0}, **SHORT)
    rig.add("too-big", hunt=True, needs={"gpus": 8}, **SHORT)
    rig.add("well", hunt={"max_time": 5}, needs={"gpus": 0}, **SHORT)
    assert harness.run_suite(["suite/hunted.yaml"], out="results/1").exit_status == 1
    with private_cluster() as cluster:
        words = [*cluster.enter, *CRASHLADDER, "run", "suite", "--slurm", "--out", "results/2"]
        subprocess.run(words, timeout=300, check=False)
    entries = json.loads(Path("results/2/suite.json").read_text())["entries"]
    assert [entry["outcomes"] for entry in entries] == [["regressed"], ["skipped"], ["as-expected"]]
    (find,) = json.loads(Path("results/2/hunted/hunt.json").read_text())["finds"]
    assert (find["met_before"], find["known"]) == (True, False)
    assert ["SLURM_JOB_ID" in boot["env"] for boot in rig.seen("boot")] == [False, True, True]
