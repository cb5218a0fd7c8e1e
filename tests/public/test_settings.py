"""Which values of variables and flags are shown."""

import shlex

import pytest

import harness
from harness.public.door import Door
from harness.scenario.load import as_data
from tests.support import ROOT


@pytest.fixture
def settings():
    return Door({}).settings


@pytest.mark.parametrize(
    "assignment",
    [
        "VLLM_ATTENTION_BACKEND=FLASHINFER",
        "NCCL_SOCKET_IFNAME=enp1s0f0np0",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "TORCH_CUDA_ARCH_LIST=12.1a",
        "CUDA_VISIBLE_DEVICES=0,1",
        "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE=163840",
        "VLLM_HOST_IP=127.0.0.1",
        "MY_PLUGIN_THREADS=16",
        "MY_PLUGIN_DEBUG=true",
    ],
)
def test_a_variable_that_is_known_to_be_safe_is_shown(settings, assignment):
    name, _, value = assignment.partition("=")
    assert settings.variable(name, value) == value


@pytest.mark.parametrize(
    "assignment",
    [
        "TEAM=heron",
        "VLLM_API_KEY=swordfish",
        "REDIS_PWD=123456",
        "VLLM_HOST_IP=10.0.0.7",
        "MASTER_ADDR=spark-2",
        "VLLM_PLUGIN_STORE=s3://acme-models/x",
        "CARD=4111111111111111",
    ],
)
def test_any_other_variable_stands_as_its_name(settings, assignment):
    name, _, value = assignment.partition("=")
    assert settings.variable(name, value) == f"${{{name}}}"


def test_a_command_keeps_its_listed_flags_and_the_numbers_in_free_form_settings(settings):
    def command(team, model, store):
        config = f'{{"kv_role": "kv_both", "kv_connector_extra_config": {{"model": "{model}", "port": 6379}}}}'
        words = f"env TEAM={team} vllm serve Qwen/Qwen3-8B --kv-cache-dtype fp8_e4m3 --store={store} -tp 2"
        return [*shlex.split(words), "--kv-transfer-config", config]

    assert list(settings.words(command("heron", "osprey", "kestrel"))) == command("${TEAM}", "${MODEL}", "${STORE}")


def test_two_values_under_one_name_get_two_variables(settings):
    assert [settings.variable("TEAM", each) for each in ("heron", "osprey", "heron")] == [
        "${TEAM}",
        "${TEAM_2}",
        "${TEAM}",
    ]


@pytest.mark.parametrize("file", sorted((ROOT / "scenarios").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_shipped_scenario_loses_nothing(file):
    data = as_data(harness.load_scenario(file))
    door = Door(data)
    assert (door.scenario, door.references) == (data, set())
