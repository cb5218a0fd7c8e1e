"""The sanitizer in real vLLM and real Triton."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import harness
from harness.base.files import cache_root
from harness.builds import wheels
from harness.scenario import examples
from harness.standalone import inside
from harness.standalone.inside import sanitizer
from tests.real.test_standalone import run_in_vllms_repository
from tests.support import boundary, repro

pytestmark = pytest.mark.real

SILENT = {"args.compilation-config": None}  # the stock rotary operator
SAID = {
    "the next row": "copy_row reads column 10 of table, which has 10 columns",
    "the row before": "copy_row reads column -1 of table, which has 10 columns",
    "far outside the storage": "copy_row reads row 1073741824 of table, which has 4 rows",
    "past the view": "copy_row reads row 2 of table, which has 2 rows",
    "the padding of a view": "copy_row reads column 8 of table, which has 8 columns",
    "a store": "copy_row writes element 4 of out, which has 4 elements",
    "a tile that is too wide": "add_to_tile updates column 10 of table, which has 10 columns",
    "a swap": "swap updates element 1073741824 of table, which has 16 elements",
    "one row too many": "walk_down writes row 4 of table, which has 4 rows",
    "past a table as one row": "read_flat reads element 40 of table, which has 40 elements",
    "the next row by its address": (
        "read_by_address reads column 10 of a tensor whose address is in a table, which has 10 columns"
    ),
    "a block pointer with a wrong shape": "square_tile reads row 4 of table, which has 4 rows",
    "a far position": "rotary_embedding reads row 1099511627776 of cos_sin_cache, which has 8 rows",
    "many positions": "rotary_embedding reads row 8 of cos_sin_cache, which has 8 rows",
    "a placeholder": "embedding looks up token -1 of the vocabulary, which has 8 tokens",
    "a far slot": "reshape_and_cache writes slot 1099511627776 of kv_cache, which has 96 slots",
    "a long sequence": "attention reads column 2 of block_table, which has 2 columns",
    "a block": "attention reads block 3 of kv_cache, which has 3 blocks",
    "NaN": "1 of 2 logits are NaN",
}


def short_draft(settings):
    return harness.load_scenario(examples.find("cpu-short-draft"), {"timeouts.linger": 0} | settings)


def test_each_planted_fault_is_named_and_stopped_and_nothing_else_is(cpu):
    for name, text in inside.files(["sanitizer"]).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    env = os.environ | short_draft({}).server.env | {"PYTHONPATH": str(Path.cwd())}
    words = [cpu / "venv/bin/python", Path(__file__).with_name("sanitizer_cases.py")]
    done = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    said = json.loads(done.stdout.splitlines()[-1])
    assert {name: message for name, message in said.items() if message} == SAID
    assert len(said) - len(SAID) == 12


def test_the_silent_short_draft_is_found_repeated_and_fixed(cpu):
    """At a temperature, stock vLLM would die of a gap in the interpreter, so the fix is tried with sampling too."""
    result = harness.run(short_draft(SILENT | {"sanitize": True}), out="run")
    (finding,) = result.findings
    failure = finding.failure
    assert (*boundary(finding), result.boots, finding.stock.effect) == ("boundary", 496, 497, True, 3, "served")
    assert (failure.kind, failure.kernel, failure.index, failure.size) == (
        "out-of-bounds",
        "rotary_embedding",
        512,
        512,
    )
    assert failure.file == "vllm/model_executor/models/qwen3_dflash.py"
    assert all(finding.looked.counts.values())
    done = repro("run", TMPDIR="/tmp")  # vLLM's sockets need a short path
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Reproduced."), done.stdout + done.stderr


@pytest.mark.long
def test_a_longer_draft_is_a_fix_and_the_compiled_operator_is_not(cpu):
    harness.run(short_draft({}), out="run")
    changes = ({"draft_config.max_position_embeddings": 8192}, SILENT)
    fixed, hidden = (harness.verify("run", each, sanitize=True).proofs[0] for each in changes)
    assert (fixed.ruling, hidden.ruling) == ("fixed", "different-failure")
    assert hidden.rows[0].after.failure.kind == "out-of-bounds"


@pytest.mark.long
def test_the_exported_test_shows_the_silent_fault(cpu):
    result = harness.run(short_draft(SILENT | {"sanitize": True}), out="run")
    Path("test_silent.py").write_text(harness.render(result, "pytest"))
    folders = {"TARGET_DIR": f"{cpu}/models/target", "DRAFT_DIR": f"{cpu}/models/dflash-512"}
    assert run_in_vllms_repository("test_silent.py", "0.29.0", **folders) == ["PASSED", "FAILED"]


@pytest.mark.long
def test_a_gap_of_the_interpreter_is_never_a_bug_of_vllm(cpu):
    sampled = SILENT | {"temperature": 0.8, "ladder.prompt_tokens": [16]}
    stock = harness.run(short_draft(sampled), out="stock")
    assert (stock.exit_status, "Triton's interpreter cannot run" in harness.render(stock)) == (125, True)
    assert harness.run(short_draft(sampled | {"sanitize": True}), out="sanitized").exit_status == 0


@pytest.mark.long
def test_a_server_with_another_triton_gets_the_tested_one(cpu):
    other = cache_root() / "tests" / "triton-3.7.1"
    wheels.uv({}, "pip", "install", "--python", f"{cpu}/venv/bin/python", "--target", str(other), "triton==3.7.1")
    settings = SILENT | {"sanitize": True, "env.PYTHONPATH": str(other), "ladder.prompt_tokens": [16]}
    result = harness.run(short_draft(settings), out="run")
    assert (result.exit_status, result.findings[0].looked.counts[sanitizer.ACCESSES] > 0) == (0, True)


@pytest.mark.long
def test_a_vllm_that_it_does_not_know_is_not_tested(cpu):
    file = "model_executor/layers/vocab_parallel_embedding.py"
    old = next(cpu.glob(f"venv/lib/*/site-packages/vllm/{file}")).read_text()
    Path("a").write_text(old)
    Path("b").write_text(old.replace("input_", "ids_"))
    labels = ["--label", f"a/vllm/{file}", "--label", f"b/vllm/{file}"]
    Path("renamed.diff").write_bytes(subprocess.run(["diff", "-u", *labels, "a", "b"], capture_output=True).stdout)
    settings = SILENT | {"sanitize": True, "patch": str(Path("renamed.diff").absolute()), "ladder.prompt_tokens": [16]}
    result = harness.run(short_draft(settings), out="run")
    assert (result.exit_status, "has no argument input_" in harness.render(result)) == (125, True)
