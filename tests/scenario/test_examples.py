"""The shipped scenarios have the reported launches, and a wheel carries them."""

import json
import shlex
import subprocess
import sys
import zipfile

import pytest

import harness
from harness.scenario import examples, serve
from tests.standin import parse_flags
from tests.support import ROOT, corpus


def flags_of(words):
    return {name: json.loads(v) if str(v).startswith("{") else v for name, v in parse_flags(words).items()}


def shipped_flags(name):
    server = harness.load_scenario(examples.find(name)).server
    return flags_of([server.model, *serve.flags(server)])


def test_the_workaround_differs_from_the_report_only_in_the_drafts_config():
    report, workaround = (harness.load_scenario(examples.find(f"h200-short-draft{end}")) for end in ("", "-workaround"))
    assert workaround.server == report.server.model_copy(update={"draft_config": {"max_position_embeddings": 393216}})
    assert "does not make every draft safe" in harness.check(workaround).warnings[0].message


def test_the_h200_launch_is_the_reported_one():
    assert shipped_flags("h200-short-draft") == {
        "model": "RedHatAI/Muse-Glimmer-30B-FP8-block",
        "tensor-parallel-size": "2",
        "max-model-len": "393216",
        "enable-prefix-caching": True,
        "hf-overrides": {"text_config": {"max_position_embeddings": 393216}},
        "speculative-config": {
            "method": "dflash",
            "model": "z-lab/Muse-Glimmer-30B-DFlash2",
            "num_speculative_tokens": 15,
        },
    }


@pytest.mark.parametrize("file", [f for f in corpus("launches") if f.stem in {"57941", "42084"}], ids=lambda f: f.name)
def test_the_launches_have_every_flag_of_the_pasted_reports(file):
    text = file.read_text().partition("vllm serve")[2].replace("\\\n", " ").splitlines()[0]
    reported = flags_of(shlex.split(text))
    shipped = shipped_flags({"57941": "h200-short-draft", "42084": "spark-gdn-gather"}[file.stem])
    if file.stem == "42084":  # it mounts its models, and picks its own address
        reported["speculative-config"]["model"] = shipped["speculative-config"]["model"]
        reported = {name: value for name, value in reported.items() if name not in {"model", "host", "port"}}
    assert {name: shipped.get(name) for name in reported} == reported


def test_a_wheel_carries_the_examples(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    where = "from harness.scenario.examples import shipped; print(*shipped().values(), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", where], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert found.stdout.split() == [f"{tmp_path}/harness/scenario/shipped/{name}.yaml" for name in examples.shipped()]
