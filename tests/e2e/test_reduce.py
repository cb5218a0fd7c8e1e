"""`crashladder reduce`, against the stand-in."""

import json
from pathlib import Path

import pytest

import harness
from tests.forked import command
from tests.support import AT_120, boundary

OVERRUN = "k and prompt + max_tokens + k > config(draft['model'])['max_position_embeddings']"
OPTIONS = {"top_k": 5, "top_p": 0.9, "seed": 1, "presence_penalty": 0.1, "stop": ["zzz"], "min_p": 0.1, "user": "a"}
TOP_K = "'top_k' in body and body['temperature'] > 0"


def model(name, **config):
    Path(name).mkdir()
    config = {"model_type": "qwen3", "num_hidden_layers": 32, "max_position_embeddings": 262_144} | config
    Path(name, "config.json").write_text(json.dumps(config))
    Path(name, "model.safetensors").write_bytes(bytes(2_000_000))
    return str(Path(name).absolute())


@pytest.fixture
def reduce(rig, monkeypatch):
    """Run a planted scenario and reduce it. The stand-in's own variables come from outside, so no step drops them."""

    def run_and_reduce(*faults, most=None, **blocks):
        for name, value in rig.env(*faults).items():
            monkeypatch.setenv(name, value)
        assert rig.run(*faults, **blocks).findings[0].failure
        before = len(rig.seen("boot"))
        result = harness.reduce(rig.out, out="small", max_boots=most)
        assert result.reduction.boots + result.boots == len(rig.seen("boot")) - before
        return result, harness.load_scenario("small/scenario.yaml")

    return run_and_reduce


def boots(result):
    return result.reduction.boots + result.boots


def test_a_draft_overrun_at_131k_on_two_gpus_becomes_one_at_512_without_weights(reduce):
    taps = {"dflash_config": {"target_layer_ids": [1, 15, 29]}, "num_target_layers": 32}
    draft = model("draft", max_position_embeddings=131_072, num_hidden_layers=1, **taps)
    server = {
        "model": model("target"),
        "tensor_parallel_size": 2,
        "max_model_len": 200_000,
        "speculative": {"method": "dflash", "model": draft, "num_speculative_tokens": 15},
        "args": {"seed": 1, "max-logprobs": 5},
    }
    request = {"max_tokens": 4, "extra_body": {"user": "a"}}
    result, small = reduce(OVERRUN, server=server, request=request, ladder={"prompt_tokens": [131_053, 131_054]})
    assert (boundary(result.findings[0]), small.request.max_tokens) == (("boundary", 510, 511, True), 1)
    assert small.server.args == {"load-format": "dummy", "hf-overrides": {"num_hidden_layers": 2}}
    assert max(small.server.draft_config["dflash_config"]["target_layer_ids"]) < 2
    assert (small.server.tensor_parallel_size, small.server.max_model_len, small.request.extra_body) == (None, 1024, {})
    assert boots(result) <= 8
    report = harness.render(harness.load_result("small"))
    assert ("| Before | 2 | 4.0 MB | 32 | 131054 |" in report, "| After | 1 | 0.2 kB | 2 | 511 |" in report) == (
        True,
        True,
    )
    assert "The server needs `speculative`." in report
    assert "How it was reduced" in harness.render(result, "html")


@pytest.mark.processes
def test_the_options_that_are_needed_cost_one_boot_and_are_named(reduce):
    result, small = reduce(TOP_K, request={"temperature": 0.8, "extra_body": OPTIONS}, ladder=None)
    assert (small.request.extra_body, small.request.prompt_tokens, small.request.max_tokens) == ({"top_k": 5}, 1, 1)
    assert "The request needs `top_k` and a temperature above 0." in harness.render(result)
    assert len({step.boot for step in result.reduction.steps if "options" in step.name}) == 1
    assert boots(result) <= 5


def test_a_cut_that_causes_another_crash_is_rejected(reduce):
    faults = {"when": "'hf-overrides' in flags and ': 2' in flags['hf-overrides']", "log": "type"}, "prompt >= 120"
    result, small = reduce(*faults, server={"model": model("target")}, ladder=AT_120)
    assert (small.server.args["hf-overrides"], result.findings[0].failure.exception) == (
        {"num_hidden_layers": 8},
        "IndexError",
    )
    assert "| `2 layers` | fails another way: `TypeError" in harness.render(result)


@pytest.mark.parametrize(
    ("fault", "ladder"),
    [
        ("prompt >= 120 or 'guard' not in flags", AT_120),
        ("int(flags['size']) >= 3 or 'guard' not in flags", {"args.size": [2, 3]}),
    ],
)
def test_a_step_that_makes_the_passing_side_fail_is_rejected(reduce, fault, ladder):
    result, small = reduce(fault, server={"args": {"guard": True, "idle": 1}}, ladder=ladder)
    assert ("guard" in small.server.args, "idle" in small.server.args) == (True, False)
    assert boundary(result.findings[0]) == ("boundary", *next(iter(ladder.values())), True)
    assert "which passed before, then fails too" in harness.render(result)


@pytest.mark.parametrize("fails", [["zzz", "yyy"], {"7": 1}], ids=["list", "mapping"])
def test_an_axis_whose_values_are_lists_or_mappings_is_reduced(reduce, fails):
    key, passes = ("stop", ["zzz"]) if isinstance(fails, list) else ("logit_bias", {"8": 1})
    ladder = {f"request.extra_body.{key}": [passes, fails]}
    result, small = reduce(f"body.get('{key}') == {fails}", ladder=ladder)
    assert (result.findings[0].fails_at, small.server.args["load-format"]) == (fails, "dummy")


def test_a_mix_becomes_the_one_part_at_the_lowest_concurrency(reduce):
    mix = [{"prompt_tokens": 300}, {"concurrency": 8, "extra_body": {"top_k": 5, "seed": 1}}, {"api": "chat"}]
    gather = {"STANDIN_GATHER": "1"}
    _, small = reduce("'top_k' in body and n >= 5", workload={"mix": mix}, env=gather, ladder=None)
    assert (small.workload.mix, small.workload.total, small.request.extra_body) == ([], 5, {"top_k": 5})


def test_a_cumulative_failure_keeps_the_traffic_that_it_needs(reduce):
    result, small = reduce("n >= 4", ladder=AT_120, repeats=4)
    assert (result.shows_reduced_bug, result.findings[0].confirmed) == (True, True)
    assert small.ladder == {}


def test_a_replay_ends_as_one_request_that_needs_no_file(reduce):
    lines = [{"prompt": "a"}, {"prompt": "kill", "temperature": 1, **OPTIONS}, {"prompt": "b"}]
    Path("captured.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    _, small = reduce("'top_k' in body", workload={"replay": "captured.jsonl"}, ladder=None)
    assert (small.workload.replay, small.request.extra_body) == (None, {"top_k": 5})
    assert (len(small.request.prompt), small.request.prompt == "kill") == (4, False), "it has generated text"


def test_a_check_of_the_output_keeps_real_weights(reduce):
    fault = {"when": "prompt >= 300", "do": "forget"}
    blocks = {"checks": {"needle": True}, "ladder": {"prompt_tokens": [299, 300]}}
    result, small = reduce(fault, server={"model": model("target"), "tensor_parallel_size": 2}, **blocks)
    assert (small.server.args, small.checks.needle, small.server.tensor_parallel_size) == ({}, True, None)
    assert result.findings[0].failure.symptom == "wrong-output"


def test_device_faults_that_cannot_be_told_apart_are_said_to_be(reduce):
    fault = {"when": TOP_K, "log": "illegal"}
    result, small = reduce(fault, request={"temperature": 1, "extra_body": {"top_k": 5, "seed": 1}}, ladder=None)
    assert small.request.extra_body == {"top_k": 5}
    assert "cannot tell two such device faults apart" in harness.render(result)


def test_the_budget_holds_and_a_resume_goes_further(rig, reduce):
    server = {"args": {"needed": 1, "idle": 1}}
    result, small = reduce("prompt >= 120 and 'needed' in flags", most=3, server=server, ladder=AT_120)
    assert (boots(result), result.findings[0].confirmed, "idle" in small.server.args) == (3, True, True)
    assert "Not every step was tried" in harness.render(result)
    done = command("reduce", rig.out, "--out", "small", "--resume")
    assert (done.returncode, "Boot time" in done.stdout) == (0, True), done.stderr
    assert set(harness.load_scenario("small/scenario.yaml").server.args) == {"needed", "load-format"}
    before = len(rig.seen("boot"))
    assert harness.reduce(rig.out, out="small", resume=True).reduction.complete
    assert len(rig.seen("boot")) == before
    assert harness.verify("small", {"args.needed": None}).proofs[0].ruling == "fixed"


def test_nothing_is_claimed_if_the_failure_has_gone(rig, monkeypatch):
    rig.run("prompt >= 120 and 'FIXED' not in env", ladder=AT_120)
    monkeypatch.setenv("FIXED", "1")
    before = len(rig.seen("boot"))
    done = command("reduce", rig.out, "--out", "small")
    assert (done.returncode, "does not come again here" in done.stderr) == (125, True)
    assert (len(rig.seen("boot")) - before, Path("small/report.md").exists()) == (2, False)


def test_what_cannot_be_reduced_is_refused_and_nothing_is_overwritten(rig):
    rig.run(ladder=AT_120)
    with pytest.raises(harness.UsageError, match="no failure to reduce"):
        harness.reduce(rig.out)
    healthy, rig.out = rig.out, Path("failed")
    rig.run("True", ladder=None)
    before = (healthy / "journal.jsonl").read_text()
    for resume, said in ((False, "holds a run already"), (True, "reduce did not make")):
        with pytest.raises(harness.UsageError, match=said):
            harness.reduce(rig.out, out=healthy, resume=resume)
    assert (healthy / "journal.jsonl").read_text() == before


@pytest.mark.parametrize("length", [1500, 4000])
def test_a_shorter_request_with_a_look_alike_is_not_handed_over(reduce, length):
    faults = [{"when": when, "log": "illegal"} for when in ("prompt >= 1500", "prompt == 1")]
    result, small = reduce(*faults, ladder=None, request={"prompt_tokens": length})
    assert (result.shows_reduced_bug, small.request.prompt_tokens >= 1500) == (True, True)


@pytest.mark.parametrize(
    ("own", "other", "since"), [("no output", "no layer", 1), ("illegal", "illegal", 1), ("illegal", "illegal", 600)]
)
def test_a_smaller_server_with_a_look_alike_is_not_handed_over(reduce, own, other, since):
    faults = [
        {"when": f"flags.get('load-format') == 'dummy' and prompt >= {since}", "log": other},
        {"when": "prompt >= 1500", "log": own},
    ]
    result, small = reduce(*faults, ladder=None, request={"prompt_tokens": 1500}, server={"model": model("big")})
    assert (result.shows_reduced_bug, small.request.prompt_tokens, "load-format" in small.server.args) == (
        True,
        1500,
        False,
    )


def test_progress_shows_the_length_that_is_sent(rig):
    draft = {"method": "dflash", "model": model("draft", max_position_embeddings=4096), "num_speculative_tokens": 15}
    server = {"model": model("target"), "speculative": draft}
    rig.run(OVERRUN, server=server, ladder={"prompt_tokens": [4017, 4018]})
    lines = []
    small = harness.reduce(rig.out, max_boots=4, on_progress=lambda progress: lines.append(progress.line or ""))
    crashes = [line.split()[1] for line in lines if "CRASH" in line]
    assert (str(small.findings[0].fails_at) in crashes, "4018" in crashes) == (True, False)
