"""The output of `docker inspect`, and the variables that a paste keeps in another file."""

import json

import pytest

import harness
from tests.importer.test_import import imported, server

CONTAINER = {
    "Id": "ab" * 32,
    "Path": "vllm",
    "Args": ["serve", "/models/m"],
    "HostConfig": {
        "NetworkMode": "spark_default",
        "IpcMode": "host",
        "ShmSize": 67108864,
        "Runtime": "runc",
        "DeviceRequests": [{"Driver": "", "Count": 0, "DeviceIDs": ["0", "1"]}],
        "Ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}],
    },
    "Mounts": [{"Type": "bind", "Source": "/srv/models", "Destination": "/models", "RW": False}],
    "Config": {
        "Image": "vllm/vllm-openai:v0.36.0",
        "Env": ["VLLM_LOGGING_LEVEL=DEBUG", "HF_TOKEN=hf_" + "a1B2" * 8, "PATH=/usr/bin", "NV_CUDA_LIB_VERSION=13"],
        "Entrypoint": ["vllm", "serve"],
        "Cmd": ["/models/m", "-tp", "2", "--hf-overrides", '{"a": "$HOME"}'],
    },
}


@pytest.mark.parametrize("form", ["{}", "It dies.\n```json\n{}\n```\n", "$ docker inspect vllm\n{}"])
@pytest.mark.parametrize("indent", [4, None])
def test_a_running_container_is_a_launch(form, indent):
    paste = form.format(json.dumps([CONTAINER], indent=indent, sort_keys=bool(indent)))
    found = server(paste)
    assert (found["image"], found["model"], found["tensor_parallel_size"]) == (
        CONTAINER["Config"]["Image"],
        "/models/m",
        2,
    )
    assert found["container"] == {
        "gpus": "device=0,1",
        "ipc": "host",
        "ulimits": {"memlock": {"soft": "-1", "hard": "-1"}},
        "volumes": ["/srv/models:/models:ro"],
    }
    assert found["env"] == {"VLLM_LOGGING_LEVEL": "DEBUG"}
    assert ("a1B2" in imported(paste).yaml, "NV_CUDA_LIB_VERSION" in str(imported(paste).left_out)) == (False, True)


def test_a_shell_command_in_it_is_read():
    config = CONTAINER["Config"] | {"Entrypoint": ["bash", "-c"], "Cmd": ["exec vllm serve org/m --max-model-len 8k"]}
    assert server(json.dumps(CONTAINER | {"Config": config}))["max_model_len"] == 8000


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (json.dumps(CONTAINER)[:200], "cut short"),
        (json.dumps({"Id": "sha256:" + "1" * 64, "Config": {}}), "no container"),
    ],
)
def test_what_is_no_whole_container_is_refused(text, said):
    with pytest.raises(harness.UsageError, match=said):
        imported(text)


def test_a_file_of_variables_is_not_dismissed():
    found = imported("services:\n  v:\n    image: vllm/vllm-openai\n    env_file: .env\n    command: --model org/m\n")
    assert any("docker compose config" in each for each in found.cautions)
