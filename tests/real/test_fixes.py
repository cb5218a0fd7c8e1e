"""vLLM #57941 on real vLLM: what fixes it, and which settings it needs."""

import difflib
from pathlib import Path

import pytest

import harness
from harness.scenario import examples

FILE = "vllm/model_executor/models/qwen3_dflash.py"
SHORT = "max_position=config.max_position_embeddings,"


@pytest.fixture(scope="module")
def run(cpu, tmp_path_factory):
    return harness.run(
        harness.load_scenario(examples.find("cpu-short-draft")), out=tmp_path_factory.mktemp("run")
    ).folder


def patch(cpu, new):
    (source,) = cpu.glob(f"venv/lib/*/site-packages/{FILE}")
    before = source.read_text()
    lines = (text.splitlines(keepends=True) for text in (before, before.replace(SHORT, new)))
    Path("fix.diff").write_text("".join(difflib.unified_diff(*lines, f"a/{FILE}", f"b/{FILE}")))
    return {"patch": "fix.diff"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "ruling"),
    [
        ({"draft_config.max_position_embeddings": 8192}, "fixed"),
        ("max_position=max(config.max_position_embeddings, vllm_config.model_config.max_model_len),", "fixed"),
        ({"max_model_len": 512}, "refused"),
        (f"{SHORT}  # as before", "still-fails"),
    ],
    ids=["config", "patch", "lowered", "idle-patch"],
)
def test_verify_says_fixed_only_for_a_longer_table(cpu, run, change, ruling):
    found = harness.verify(run, patch(cpu, change) if isinstance(change, str) else change)
    print((found.folder / "verify.md").read_text())
    assert (found.proofs[0].ruling, found.boots) == (ruling, 2)


@pytest.mark.long
def test_minimize_finds_the_settings_that_matter(cpu):
    result = harness.run(harness.load_scenario(examples.find("cpu-short-draft"), {"prompt_tokens": 497}), minimize=True)
    found = result.findings[0].minimized
    print(harness.render(result).partition("## Launch")[0], result.boots, "boots")
    effects = {setting.name.partition("=")[0].partition(" ")[0]: setting.effect for setting in found.settings}
    assert {name: effects[name] for name in WITHOUT} == WITHOUT
    assert {control.name: control.effect for control in found.controls} == {
        "no speculation": "served",
        "no prefix caching": "same-failure",
        "the V1 model runner": "served",
    }


WITHOUT = {
    "speculative": "served",
    "--compilation-config": "served",
    "--enforce-eager": "other-failure",
    "VLLM_USE_V2_MODEL_RUNNER": "same-failure",
    "TRITON_INTERPRET": "untested",
    "CUDA_VISIBLE_DEVICES": "untested",
}
