"""The container that a scenario asks for. GPUs can be checked only this far without one."""

import pytest

import harness
from harness.runtime.builds.compile_cache import make_cache
from harness.runtime.docker.container_spec import ContainerSpec, ImageConfig
from harness.scenario import examples


def spec(name="h200-short-draft", image=None, has_gpu=True, **settings):
    server = harness.load_scenario(examples.find(name), settings).server
    return ContainerSpec(server, image or ImageConfig("sha256:1"), 8123, has_gpu)


@pytest.mark.parametrize(
    ("gpus", "count", "ids"), [("all", -1, []), (None, -1, []), (2, 2, []), ("device=0,GPU-a", 0, ["0", "GPU-a"])]
)
def test_gpus_are_requested(gpus, count, ids):
    (request,) = spec(**{"container.gpus": gpus}).options()["device_requests"]
    assert (request["Count"], request["DeviceIDs"], request["Capabilities"]) == (count, ids, [["gpu"]])


def test_no_gpu_is_requested_where_none_is_wanted_or_present():
    specs = [spec(**{"container.gpus": "none"}), spec(has_gpu=False, container=None), spec("cpu-short-draft")]
    assert not any("device_requests" in each.options() for each in specs)


def test_the_spark_container_is_the_reported_one():
    options = spec("spark-gdn-gather").options()
    assert (options["network_mode"], options["ipc_mode"], "ports" in options) == ("host", "host", False)
    assert options["restart_policy"]["Name"] == "unless-stopped"
    assert options["ulimits"] == [{"Name": "memlock", "Soft": -1, "Hard": -1}]
    assert options["command"][-4:] == ["--host", "127.0.0.1", "--port", "8123"]


def test_shared_memory_is_large_unless_it_is_set():
    assert spec(container={"shm_size": "2g"}).options()["shm_size"] == 2 * 2**30
    assert spec(container=None).options()["shm_size"] >= 64 * 2**20


def test_a_local_model_is_mounted_read_only_at_its_own_path(tmp_path):
    assert f"{tmp_path}:{tmp_path}:ro" in spec(model=str(tmp_path)).options()["volumes"]


def test_the_scenarios_own_model_cache_is_the_one_fetched_into(tmp_path):
    own = spec(**{"container.volumes": [f"{tmp_path}:/root/.cache/huggingface"]})
    assert own.hub_cache() == ("/root/.cache/huggingface/hub", tmp_path / "hub")
    assert sum("huggingface" in volume for volume in own.options()["volumes"]) == 1


def test_compile_caches_are_apart_for_each_k_and_image():
    specs = [spec(), spec(), spec(num_speculative_tokens=7), spec(image=ImageConfig("sha256:2"))]
    assert len({each.compile_cache() for each in specs}) == 3


def test_a_new_cache_inherits_the_model_classes_and_nothing_compiled():
    old, new = spec().compile_cache(), spec(num_speculative_tokens=7).compile_cache()
    for name in ("modelinfos/qwen.json", "torch_compile_cache/graph.json"):
        (old / "vllm" / name).parent.mkdir(parents=True)
        (old / "vllm" / name).write_text("{}")
    make_cache(new)
    assert [file.name for file in new.rglob("*.json")] == ["qwen.json"]


def test_an_entrypoint_that_is_a_shell_gets_one_quoted_command():
    words = spec(**{"container.entrypoint": ["bash", "-c"]}).words()
    assert (words[:2], len(words)) == (["bash", "-c"], 3)
    assert words[2].startswith("exec vllm serve RedHatAI/")


def test_a_container_gets_its_gpus_by_uuid_and_numbers_them_afresh():
    server = harness.load_scenario(examples.find("h200-short-draft"), {"env.CUDA_VISIBLE_DEVICES": "6,7"}).server
    options = ContainerSpec(server, ImageConfig("sha256:1"), 8123, True, given=("GPU-a", "GPU-b")).options()
    assert [(r["Count"], r["DeviceIDs"]) for r in options["device_requests"]] == [(0, ["GPU-a", "GPU-b"])]
    assert "CUDA_VISIBLE_DEVICES" not in options["environment"]
