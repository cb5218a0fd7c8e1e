"""What another node is told to run for a launch in Docker."""

from itertools import pairwise

import pytest

from harness.records.launch import Launch
from harness.records.wrappers import DockerRun
from harness.runtime.cluster.worker import order_for
from harness.runtime.protocol import Boot


def order(*options, env=(), gpus=None):
    launch = Launch(program=("vllm", "serve"), wrapper=DockerRun(image="v", options=options))
    return order_for(launch, dict(env), Boot(1, "mark", None, gpus))


def test_a_secret_is_a_variable_of_docker_run_and_none_of_its_words():
    given = order(env={"HF_TOKEN": "hf_s3cr3t-value", "NCCL_DEBUG": "INFO"})
    assert given["env"] == {"HF_TOKEN": "hf_s3cr3t-value"}
    assert [value for flag, value in pairwise(given["words"]) if flag == "-e"] == ["HF_TOKEN", "NCCL_DEBUG=INFO"]


def test_the_node_chooses_as_many_gpus_as_the_head_has_among_those_that_the_site_allows():
    given = order(("--gpus", "all"), env={"CUDA_VISIBLE_DEVICES": "2,3,4"}, gpus=("GPU-a", "GPU-b"))
    assert (given["gpu_count"], given["gpus_by_index"], given["visible_gpus"]) == (2, False, "2,3,4")
    chosen = [value for flag, value in pairwise(given["words"]) if flag in ("--gpus", "-e")]
    assert chosen == ['"device=<gpus>"', "NVIDIA_VISIBLE_DEVICES=<gpus>"]


@pytest.mark.parametrize(("volume", "has_its_own"), [("/models:/models:ro", True), ("/dev/shm:/dev/shm:rw", False)])
def test_a_container_gets_its_own_shared_memory_unless_a_volume_is_there(volume, has_its_own):
    assert ("--tmpfs" in order(("--ipc", "host"), ("-v", volume))["words"]) == has_its_own
