"""What a Slurm job asks for. tests/real/test_slurm.py submits real ones."""

import pytest

from harness.commands.suite.slurm import SlurmNode, resources
from harness.runner.site import Slurm
from harness.scenario.needs import Machine

BIG = SlurmNode(Machine(gpus=8, host_memory="2t"), False, 192)
SMALL = SlurmNode(Machine(gpus=4, host_memory="100g"), False, 8, longest=3600)
UNTRACKED = SlurmNode(Machine(gpus=1), False, 2)


@pytest.mark.parametrize(
    ("needs", "site", "nodes", "minutes", "cpus", "gib"),
    [
        ({"gpus": 2}, {}, [BIG], 240, 16, 128),
        ({"gpus": 1, "gpu_memory": "100g"}, {}, [BIG], 240, 8, 100),
        ({"gpus": 0}, {}, [BIG], 240, 8, 64),
        ({"gpus": 2}, {}, [BIG, SMALL], 60, 4, 45),
        ({"gpus": 1}, {}, [SMALL], 60, 3, 22.5),
        ({"gpus": 1}, {}, [UNTRACKED], 240, 2, None),
        ({"gpus": 1, "host_memory": "500g"}, {"cpus": 4}, [BIG], 240, 4, 500),
        ({"gpus": 1}, {"time": "2h", "options": {"cpus-per-gpu": 2, "mem_per_cpu": "4G"}}, [SMALL], 120, None, None),
    ],
)
def test_a_job_asks_for_enough_and_no_more_than_its_nodes_have(needs, site, nodes, minutes, cpus, gib):
    asked = resources(Machine(**needs), Slurm(**site), nodes)
    memory = gib and f"{int(gib * 1024)}M"
    assert (asked["time"], asked.get("cpus_per_task"), asked.get("mem")) == (minutes, cpus, memory)
