"""The container that a scenario asks for. GPUs can be checked only this far without one."""

from dataclasses import replace

import pytest

import harness
from harness.runtime.docker.container_spec import ContainerSpec, ImageConfig
from harness.scenario import examples
from tests.hub import fill_cache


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


def test_graphs_are_apart_for_each_k_and_kernels_only_for_each_image():
    specs = [spec(), spec(), spec(num_speculative_tokens=7), spec(image=ImageConfig("sha256:2"))]
    assert len({each.compile_cache().graphs for each in specs}) == 3
    assert len({each.compile_cache().kernels for each in specs}) == 2


def test_a_place_for_kernels_that_the_scenario_sets_is_kept():
    env = spec(**{"env.FLASHINFER_WORKSPACE_BASE": "/root", "env.VLLM_CACHE_ROOT": "/c"}).options()["environment"]
    assert (env["FLASHINFER_WORKSPACE_BASE"], env["VLLM_CACHE_ROOT"].count("/")) == ("/root", 3)


def test_a_new_cache_inherits_the_model_classes_and_nothing_compiled():
    old, new = spec().compile_cache(), spec(num_speculative_tokens=7).compile_cache()
    for name in ("modelinfos/qwen.json", "torch_compile_cache/graph.json"):
        (old.graphs / "vllm" / name).parent.mkdir(parents=True)
        (old.graphs / "vllm" / name).write_text("{}")
    new.make()
    assert [file.name for file in new.graphs.rglob("*.json")] == ["qwen.json"]


def test_an_entrypoint_that_is_a_shell_gets_one_quoted_command():
    words = spec(**{"container.entrypoint": ["bash", "-c"]}).words()
    assert (words[:2], len(words)) == (["bash", "-c"], 3)
    assert words[2].startswith("exec vllm serve RedHatAI/")


def test_a_container_gets_its_gpus_by_uuid_and_numbers_them_afresh():
    server = harness.load_scenario(examples.find("h200-short-draft"), {"env.CUDA_VISIBLE_DEVICES": "6,7"}).server
    options = ContainerSpec(server, ImageConfig("sha256:1"), 8123, True, given=("GPU-a", "GPU-b")).options()
    assert [(r["Count"], r["DeviceIDs"]) for r in options["device_requests"]] == [(0, ["GPU-a", "GPU-b"])]
    assert "CUDA_VISIBLE_DEVICES" not in options["environment"]


@pytest.mark.parametrize(
    ("container", "given", "visible"),
    [
        ({"privileged": True}, ("GPU-a", "GPU-b"), "GPU-a,GPU-b"),
        ({"privileged": True}, ("3",), "3"),
        ({"privileged": True}, (), ""),
        ({"devices": ["/dev/nvidia0"]}, ("GPU-a",), "GPU-a"),
        ({"devices": ["/dev/infiniband"]}, ("GPU-a",), None),
    ],
)
def test_a_container_that_sees_other_gpus_keeps_to_those_that_it_was_given(container, given, visible):
    env = replace(spec(container=container), given=given).options()["environment"]
    assert (env.get("CUDA_VISIBLE_DEVICES"), env["NVIDIA_VISIBLE_DEVICES"]) == (visible, ",".join(given) or "void")


def read_only(container, folder):
    mounts = container.options()["volumes"]
    return [mount.split(":")[0] for mount in mounts if mount.startswith(str(folder)) and mount.endswith(":ro")]


def test_a_snapshot_and_a_folder_of_links_to_one_bring_the_whole_cache(tmp_path):
    cache, links = tmp_path / "models", tmp_path / "links"
    snapshot = fill_cache(cache, "org/m")
    links.mkdir()
    (links / "config.json").symlink_to(snapshot / "config.json")
    (links / "broken").symlink_to(tmp_path / "absent")
    assert read_only(spec(model=str(snapshot)), tmp_path) == [str(cache)]
    assert read_only(spec(model=str(snapshot / "model.safetensors")), tmp_path) == [str(cache)]
    assert read_only(spec(**{"args.lora-modules": f"a={links}"}), tmp_path) == [str(links), str(cache)]


def test_a_cache_is_mounted_once_where_it_has_the_same_path_inside(tmp_path):
    snapshot = fill_cache(tmp_path / "models", "org/m")
    container = spec(model=str(snapshot), **{"env.HF_HUB_CACHE": str(tmp_path / "models")})
    assert [mount.split(":")[1] for mount in container.options()["volumes"]].count(str(tmp_path / "models")) == 1


def test_the_shells_proxy_and_certificates_reach_the_container_and_not_the_report(monkeypatch, tmp_path):
    (tmp_path / "site.pem").touch()
    monkeypatch.setenv("HTTPS_PROXY", "http://me:secret@proxy.invalid:3128")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "site.pem"))
    options = spec().options()
    assert options["environment"]["HTTPS_PROXY"] == "http://me:secret@proxy.invalid:3128"
    assert f"{tmp_path}/site.pem:{options['environment']['SSL_CERT_FILE']}:ro" in options["volumes"]
    assert "proxy" not in str(spec().launch())


@pytest.mark.parametrize(("network", "passed"), [("host", {"https_proxy"}), (None, {"HF_HUB_OFFLINE"})])
def test_a_proxy_on_loopback_serves_only_a_container_on_the_hosts_network(monkeypatch, network, passed):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:3128")
    env = spec(container={"network_mode": network}).options()["environment"]
    assert env.keys() & {"https_proxy", "HF_HUB_OFFLINE"} == passed
