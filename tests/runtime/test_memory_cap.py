"""A launch without a cap gets one where the GPU shares the host's memory."""

from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.runtime.machine import memory_cap
from harness.runtime.machine.gpus import Gpu
from harness.scenario.schema import Server
from tests.forked import command

pytestmark = pytest.mark.processes

SPARK = Gpu(0, "GPU-1", "NVIDIA GB10", 2**37, unified=True, capability="sm_121", driver="580")


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ({}, True),
        ({"args": {"num-gpu-blocks-override": 100}}, True),
        ({"args": {"mm-ipc-gpu-memory-gb": 1}}, True),
        ({"args": {"config": "uncapped.yaml"}}, True),
        ({"args": {"config": "/only/in/the/image.yaml"}}, True),
        ({"args": {"config": "capped.yaml"}}, False),
        ({"command": "vllm serve --config capped.yaml"}, False),
        ({"args": {"gpu-memory-utilization": 0.95}}, False),
        ({"args": {"device_memory_utilization": 0.5}}, False),
        ({"args": {"kv-cache-memory": "8G"}}, False),
        ({"command": ["vllm", "serve", "--gpu_memory_utilization=0.5"]}, False),
        ({"env": {"VLLM_TARGET_DEVICE": "cpu"}}, False),
    ],
)
def test_only_a_launch_without_a_cap_gets_one(settings, added):
    Path("capped.yaml").write_text("seed: 1\ngpu_memory_utilization: 0.5\n")
    Path("uncapped.yaml").write_text("seed: 1\n# gpu-memory-utilization: 0.5\n")
    server = Server(model="m", **settings)
    assert memory_cap.capped(server, [SPARK]).args == server.args | ({"gpu-memory-utilization": 0.7} if added else {})
    assert memory_cap.capped(server, [replace(SPARK, unified=False)]) == server


def test_the_cap_is_launched_and_shown_but_is_not_saved_as_the_users(rig, gpus):
    gpus.install("GB10")
    file = rig.write("True", needs={"gpus": 1}, ladder=None, repeats=1)
    assert "--gpu-memory-utilization 0.7" in command("check", file).stdout
    assert command("run", file, "--out", rig.out).returncode == 1
    assert all("--gpu-memory-utilization 0.7" in " ".join(boot["argv"]) for boot in rig.seen("boot"))
    assert harness.load_result(rig.out).notes.count(memory_cap.NOTE) == 1
    assert "crashladder added --gpu-memory-utilization 0.7" in (rig.out / "report.md").read_text()
    assert "--gpu-memory-utilization 0.7" in (rig.out / "repro.sh").read_text()
    assert "gpu-memory" not in (rig.out / "scenario.yaml").read_text()
