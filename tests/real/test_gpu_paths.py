"""`gpu_paths` and twins on real vLLM. Those on 0.20.0 are long, since it takes 6 GB."""

import difflib
from pathlib import Path

import pytest

import harness
from harness.base.files import cpu_rig
from harness.scenario import examples
from tests.real.test_standalone import run_in_vllms_repository
from tests.reported_shapes import local_models
from tests.support import boundary, command, repro

pytestmark = pytest.mark.real

BY_K = {"ladder.num_speculative_tokens": [5, 15], "prompt_tokens": 16}
BY_SHAPE = "        uniform_decode = self._is_uniform_decode(\n"
NO_PROMPTS_IN_A_DECODE_GRAPH = (
    "v1/worker/gpu_model_runner.py",
    BY_SHAPE,
    "        batch = self.input_batch\n"
    "        in_prompt = batch.num_computed_tokens_cpu[:num_reqs] < batch.num_prompt_tokens[:num_reqs]\n"
    "        if force_uniform_decode is None and in_prompt.any():\n"
    "            force_uniform_decode = False\n" + BY_SHAPE,
)
CLAMPED_TOKEN = (
    "v1/sample/rejection_sampler.py",
    "    return recovered_token_ids\n",
    "    return recovered_token_ids.clamp(max=vocab_size - 1)\n",
)
# What 0.32.0 does.
MAMBA_BLOCKS = (
    "v1/worker/gpu/model_states/mamba_hybrid.py",
    "num_computed_tokens - 1) // self.cache_config.block_size",
    "num_computed_tokens - 1) // self.cache_config.mamba_block_size",
)


def example(name, settings=()):
    return harness.load_scenario(examples.find(name), {"timeouts.linger": 0} | dict(settings))


def patch(venv, file, old, new):
    """Write a patch that replaces one piece of a file in an installed vLLM."""
    before = next(cpu_rig().glob(f"{venv}/lib/*/site-packages/vllm/{file}")).read_text()
    assert before.count(old) == 1
    sides = (text.splitlines(keepends=True) for text in (before, before.replace(old, new)))
    path = Path(f"{Path(file).stem}.diff").absolute()
    path.write_text("".join(difflib.unified_diff(*sides, f"a/vllm/{file}", f"b/vllm/{file}")))
    return {"patch": str(path)}


def twin_of(name, *options):
    done = command("twin", name, *local_models(name), *options)
    assert done.returncode == 0, done.stderr
    Path("twin.yaml").write_text(done.stdout)
    return "twin.yaml"


def test_the_twin_of_the_h200_scenario_finds_the_short_draft(cpu):
    (finding,) = harness.run(harness.load_scenario(twin_of("h200-short-draft")), out="run").findings
    assert (*boundary(finding), finding.failure.tensor) == ("boundary", 1129, 1130, True, "cos_sin_cache")
    done = repro("run", TMPDIR="/tmp")  # vLLM's sockets need a short path
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Reproduced."), done.stdout + done.stderr


@pytest.mark.long
def test_the_mamba_block_table_is_overrun_until_its_upstream_fix(cpu):
    (finding,) = harness.run(example("cpu-mamba-block-table"), out="run").findings
    assert (*boundary(finding), finding.failure.kernel) == (
        "boundary",
        512,
        513,
        True,
        "precopy_mamba_align_fused_kernel",
    )
    verified = harness.verify("run", patch("venv", *MAMBA_BLOCKS), sanitize=True)
    assert (verified.proofs[0].ruling, verified.proofs[0].reason) == ("fixed", "")


@pytest.mark.long
def test_the_gdn_assert_must_come_first_and_only_its_cause_is_a_fix(cpu):
    result = harness.run(example("cpu-gdn-gather"), out="run")
    (finding,) = result.findings
    assert (finding.failing_ranges, finding.variation, finding.confirmed) == ([(16, 16)], "first-request", True)
    assert (finding.failure.function, result.boots) == ("embedding", 6)
    assert "No GPU ran" in harness.render(result)
    assert repro("run", TMPDIR="/tmp").returncode == 1

    lower_k = harness.verify("run", {"num_speculative_tokens": 5}).proofs[0]
    assert (lower_k.ruling, lower_k.objection.at) == ("boundary-moved", {"prompt_tokens": 6})
    clamped = harness.verify("run", patch("venv-0.20.0", *CLAMPED_TOKEN), sanitize=True).proofs[0]
    assert (clamped.ruling, clamped.rows[0].after.failure.kind) == ("different-failure", "non-finite")
    cured = harness.verify("run", patch("venv-0.20.0", *NO_PROMPTS_IN_A_DECODE_GRAPH), sanitize=True).proofs[0]
    assert (cured.ruling, cured.reason) == ("fixed", "")


@pytest.mark.long
def test_the_gdn_assert_follows_k_plus_1(cpu):
    result = harness.run(example("cpu-gdn-gather", BY_K), out="run")
    (finding,) = result.findings
    assert (*boundary(finding), finding.matches, result.boots) == ("boundary", 14, 15, True, "prompt = k + 1", 5)
    assert (finding.moved.k, finding.moved.prompt_tokens, finding.moved.effect) == (14, 15, "same-failure")


@pytest.mark.long
def test_the_exported_test_of_a_twin_shows_its_fault(cpu):
    result = harness.run(harness.load_scenario(twin_of("h200-short-draft")), out="run")
    Path("test_twin.py").write_text(harness.render(result, "pytest"))
    folders = dict.fromkeys(("TARGET_DIR", "DRAFT_DIR"), f"{cpu}/models/blank")
    assert run_in_vllms_repository("test_twin.py", "0.29.0", **folders) == ["PASSED", "FAILED"]


@pytest.mark.long
def test_a_hunt_meets_the_gdn_assert_in_its_first_request(cpu):
    launch = harness.Scenario(name="launch", server=example("cpu-gdn-gather").server)
    found = harness.hunt(launch, out="hunt", seed=1, max_time=300)
    first = found.finds[0]
    assert (first.boot, first.requests, first.fate, first.failure.function) == (1, 1, "bug", "embedding")
    # The bug's own run gets only the last third of the time, so it is finished as the hunt's summary says.
    run = found.folder / "bugs" / first.bug
    (finding,) = harness.run(harness.load_scenario(run / "scenario.yaml"), out=run, resume=True).findings
    assert (finding.failing_ranges, finding.variation, finding.confirmed) == ([(16, 16)], "first-request", True)


@pytest.mark.long
def test_the_twin_of_the_spark_scenario_finds_the_nan(cpu):
    one_variant = {"vllm": "0.20.0", "variant": "k-plus-1", "prefix_caching": True}
    result = harness.run(harness.load_scenario(twin_of("spark-gdn-gather"), one_variant), out="run")
    (finding,) = result.findings
    assert (finding.conclusion, finding.failure.kind, finding.matches) == (
        "always-fails",
        "non-finite",
        "prompt = k + 1",
    )
    assert (finding.stock.failure.function, finding.answered_first) == ("embedding", False)
