"""Damaged scenarios, pastes and replays give a result or one of crashladder's own errors."""

import io
import json
from contextlib import suppress
from pathlib import Path

import pytest

import harness
from harness.scenario.load import as_data
from harness.traffic.input_files import require_readable
from tests.robustness.mutation import damaged_data, damaged_text, seeds
from tests.support import ROOT

SCENARIOS = sorted((ROOT / "scenarios").glob("*.yaml"))
EVERY_BLOCK = {
    "server": {
        "model": "./m",
        "venv": "env",
        "command": ["vllm", "serve"],
        "patch": ["fix.diff"],
        "container": {"volumes": ["./a:/a"], "ulimits": {"memlock": -1}, "gpus": "all", "shm_size": "1g"},
        "speculative": {"method": "ngram", "num_speculative_tokens": 3},
        "target_config": {"num_hidden_layers": 2},
        "args": {"block-size": 16, "hf-overrides": {"a": 1}, "download-dir": "/x", "revision": "r"},
        "env": {"A": "b", "HF_HOME": "/h"},
    },
    "request": {"max_tokens": 30, "extra_body": {"top_k": 2}, "text": "natural"},
    "workload": {"mix": [{"messages": [{"role": "user", "content": "x"}]}, {"script": "echo a", "idle": 1}, {}]},
    "ladder": {"prompt_tokens": [10, "max"]},
    "matrix": {"variant": {"a": {"env.B": 1}, "b": {}}, "temperature": [0, 1]},
    "needs": {"gpus": 1, "gpu_memory": "10g"},
    "timeouts": {"boot": "2m"},
    "look_for": {"kind": "segfault"},
    "expect": [{"variant": "a", "fails_at": {"min": 1, "max": 20}}],
}
PASTES = [
    "export A=1\ndocker run --gpus all -v ~/.cache:/c -e B=$A vllm/vllm-openai:v1 --model m -tp 2 \\\n"
    """  --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' --max-model-len 8k\n""",
    "services:\n  v:\n    image: vllm/vllm-openai\n    command: [m, --port, 1, -O3]\n    environment: {A: 1}\n"
    "    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 2}]}}}\n",
    "INFO non-default args: {'model': 'm', 'max_model_len': 4096, 'speculative_config': {'method': 'mtp'}}\n",
    "kind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai\n    args: [--model, m]\n"
    "    env: [{name: A, value: b}]\n    resources: {limits: {nvidia.com/gpu: 2}}\n",
    "```sh\nM=${1:-m}\nif true; then X=$(nproc); fi\nA=(--seed 1)\nvllm serve $M ${A[@]} 2>&1 | tee log\n```\n",
]


def use(text):
    """Do all that a run does with a scenario before its first boot."""
    Path("s.yaml").write_text(text)
    with suppress(harness.CrashladderError):
        scenario = harness.load_scenario("s.yaml")
        harness.check(scenario).model_dump_json()
        require_readable(scenario)


def test_the_sample_is_valid():
    Path("s.yaml").write_text(json.dumps(EVERY_BLOCK))
    assert len(harness.check(harness.load_scenario("s.yaml")).launches) == 4


def test_damaged_settings():
    shipped = [as_data(harness.load_scenario(file)) for file in SCENARIOS[::4]]
    for dice in seeds(80):
        use(json.dumps(damaged_data(dice.choice([EVERY_BLOCK, EVERY_BLOCK, dice.choice(shipped)]), dice)))


def test_damaged_yaml():
    for dice in seeds(60):
        use(damaged_text(dice.choice(SCENARIOS).read_text(), dice))


@pytest.mark.parametrize("paste", PASTES, ids=range(len(PASTES)))
def test_damaged_pastes(paste):
    assert "model: m" in harness.import_launch(io.BytesIO(paste.encode())).yaml
    for dice in seeds(25):
        with suppress(harness.CrashladderError):
            use(harness.import_launch(io.BytesIO(damaged_text(paste, dice).encode())).yaml)


def test_damaged_replays():
    record = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}}
    for dice in seeds(40):
        line = dice.choice([json.dumps(damaged_data(record, dice)), damaged_text(json.dumps(record), dice)])
        Path("r.jsonl").write_text(line)
        use("server: {model: ./m}\nworkload: {replay: r.jsonl}")
