"""The shipped scenarios have the reported launches, fit the releases that they run on, and are in the wheel."""

import json
import re
import shlex
import subprocess
import sys
import zipfile

import pytest

import harness
from harness.releases import facts
from harness.releases.facts import Sort
from harness.scenario import axes, examples, release, serve
from harness.scenario.speculative import tidy_speculative
from tests.standin import parse_flags
from tests.support import ROOT, corpus

NEWEST = facts.newest().release
# The class that each family of checkpoints needs, by its name. The first match counts.
CLASSES = {
    "DFlash2": "DFlash2DraftModel",
    "DFlash": "DFlashDraftModel",
    "Muse-Glimmer": "MuseGlimmerForConditionalGeneration",
    r"Qwen3\.\d-\d+B-A": "Qwen3_5MoeForConditionalGeneration",
    r"Qwen3\.\d": "Qwen3_5ForConditionalGeneration",
    r"Qwen2\.5": "Qwen2ForCausalLM",
}
UNTAGGED = {"spark-gdn-gather": "0.20.1"}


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


def classes_used(server):
    models = filter(None, (server.model, (server.draft or {}).get("model")) if server.image else ())
    return {next(name for family, name in CLASSES.items() if re.search(family, model)) for model in models}


@pytest.mark.parametrize("name", examples.shipped())
def test_a_scenario_fits_its_own_release_and_if_it_runs_nightly_the_newest(name):
    scenario = harness.load_scenario(examples.find(name))
    tag = re.search(r":v([\d.]+)", scenario.server.image or "")
    versions = [
        tag[1] if tag else scenario.server.vllm or UNTAGGED[name],
        *([NEWEST] if {"gpu", "hunt"} & {*scenario.tags} else []),
    ]
    for server in axes.servers(scenario):
        on = [server.model_copy(update={"vllm": version, "image": None}) for version in versions]
        assert [complaint for each in on for complaint in release.refused(each)] == []
        assert list(release.ignored(on[0])) == []
        assert all(classes_used(server) <= facts.shipped()[version][Sort.MODEL_CLASS] for version in versions)
    assert NEWEST not in versions or scenario.server.env.get("VLLM_USE_V2_MODEL_RUNNER", "1") == "1"


def test_no_speculative_key_or_method_of_a_release_is_taken_for_a_typo():
    configs = [{"method": name} for name in facts.ever(Sort.SPECULATIVE_METHOD)]
    # vLLM has the key tensor_parallel_size only in order to refuse it, and fills in the others by itself.
    internal = re.compile(r"tensor_parallel_size|(?:target|draft)_(?:model|parallel)_config|resolved_.*")
    configs += [{name: None} for name in facts.ever(Sort.SPECULATIVE_KEY) if not internal.fullmatch(name)]
    assert list(map(tidy_speculative, configs)) == configs


def test_a_wheel_carries_the_examples(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    where = "from harness.scenario.examples import shipped; print(*shipped().values(), sep='\\n')"
    found = subprocess.run([sys.executable, "-c", where], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert found.stdout.split() == [f"{tmp_path}/harness/scenario/shipped/{name}.yaml" for name in examples.shipped()]
