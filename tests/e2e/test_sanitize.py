"""`--sanitize`, against a stand-in whose bad access is silent without it. tests/real/ has the real checks."""

import json
from pathlib import Path

import pytest

import harness
from harness.builds import wheels
from harness.commands.hunt import options
from tests.forked import command
from tests.support import AT_120, STANDIN, boundary

PAST_THE_EDGE = "prompt >= int(env.get('EDGE', 120))"
SILENT = {"when": PAST_THE_EDGE, "do": "read out of bounds"}
LOUD = f"{PAST_THE_EDGE} and 'QUIET' not in env"
SERVER = {"command": STANDIN}  # without `env` before it, so that its Python can be asked
SANITIZED = SERVER | {"sanitize": True}
CURED = {"env.EDGE": 9000}


def ruling(rig, settings, **options):
    found = harness.verify(rig.out, settings, **options)
    return found.proofs[0].ruling, found.exit_status


def test_a_silent_fault_is_bisected_and_then_tried_on_stock_vllm(rig):
    assert rig.run(SILENT, server=SERVER).exit_status == 0
    done = command("run", rig.file, "--sanitize", "--out", "sanitized")
    result = harness.load_result("sanitized")
    (finding,) = result.findings
    failure = finding.failure
    assert (done.returncode, *boundary(finding), result.boots) == (1, "boundary", 119, 120, True, 4)
    assert (failure.kind, failure.kernel, failure.tensor) == ("out-of-bounds", "rotary_embedding", "cos_sin_cache")
    assert (failure.file, failure.line, failure.size) == ("vllm/model_executor/models/qwen3_dflash.py", 264, 100)
    assert (failure.index, finding.stock.effect) == (120, "served")
    report = Path("sanitized/report.md").read_text()
    assert report.startswith("# [Bug]: Out-of-bounds access to `cos_sin_cache` in `rotary_embedding` at")
    assert "the fault is silent" in report
    assert "It saw no slots, so those are not tested." in report
    assert "/sanitizer/" not in report, "the author's cache is no part of the launch"
    eager = ["--enforce-eager" in boot["argv"] for boot in rig.seen("boot")]
    assert eager == [False, True, True, True, False]


def test_the_report_says_how_stock_vllm_dies(rig):
    dies_unless_sanitized = f"{PAST_THE_EDGE} and 'PYTHONPATH' not in env"
    result = rig.run(dies_unless_sanitized, SILENT, server=SANITIZED, ladder=AT_120)
    assert "fails on stock vLLM. The engine dies: `IndexError" in harness.render(result)


def test_a_crash_that_needs_the_sanitizer_is_not_put_down_to_vllm_alone(rig):
    result = rig.run(f"{PAST_THE_EDGE} and 'PYTHONPATH' in env", server=SANITIZED, ladder=AT_120)
    assert "the sanitizer or its eager mode may be the cause" in harness.render(result)


def test_a_pass_says_how_much_was_checked(rig):
    result = rig.run(server=SANITIZED)
    sent = sum(request["prompt"] for request in rig.seen("request"))
    assert (result.exit_status, result.boots) == (0, 1)
    assert 0 < result.findings[0].looked.counts["positions"] <= sent
    assert "Triton's kernels were not checked" in harness.render(result)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"troubles": ["no such function"]}, "does not know this vLLM: no such function"),
        ({"looked": {"positions": 0}}, "looked at nothing"),
        ({"looked": {"untraced Triton accesses": 5}}, "looked at nothing"),
        ({"looked": "much"}, "does not answer"),
    ],
)
def test_a_sanitizer_that_proves_nothing_is_not_green(rig, answer, said):
    result = rig.run(server=SANITIZED, env={"STANDIN_SANITIZER": json.dumps(answer)})
    assert (result.exit_status, said in harness.render(result)) == (125, True)
    assert result.boots <= 2


def test_a_death_after_the_reply_is_a_crash_and_no_silence_of_the_sanitizer(rig):
    finding = rig.find({"when": PAST_THE_EDGE, "do": "answer, then die"}, server=SANITIZED, ladder=AT_120)
    assert (*boundary(finding), finding.failure.symptom) == ("boundary", 119, 120, True, "crash")


def test_a_server_that_is_not_ours_cannot_be_sanitized(rig):
    done = command("run", rig.write(), "--sanitize", "--url", "http://127.0.0.1:9", "--yes")
    assert (done.returncode, "crashladder must start it" in done.stderr) == (2, True)


@pytest.mark.parametrize(("block", "kind"), [("look_for", "non-finite"), ("known", "out-of-bounds")])
def test_its_faults_cannot_be_looked_for_without_the_sanitizer(rig, block, kind):
    with pytest.raises(harness.UsageError, match="only the sanitizer sees"):
        rig.run(SILENT, **{block: {"kind": kind}})


def test_two_kernels_are_two_bugs(rig):
    other = SILENT | {"when": "prompt == 100", "kernel": "other"}
    finding = rig.find(other, SILENT, server=SANITIZED, look_for={"kernel": "rotary_embedding"})
    assert (finding.fails_at, [each.kernel for each in finding.other_failures]) == (120, ["other"])


def test_only_verify_with_the_sanitizer_sees_that_a_crash_is_merely_hidden(rig):
    rig.run(LOUD, SILENT, server=SERVER | {"args": {"enforce-eager": True}}, ladder=AT_120)
    done = command("verify", rig.out, "--set", "env.QUIET=1")
    assert (done.returncode, "which verify --sanitize looks for" in done.stdout) == (0, True)
    assert ruling(rig, {"env.QUIET": 1}, sanitize=True) == ("different-failure", 1)
    assert ruling(rig, {"env.QUIET": 1, "sanitize": True}) == ("different-failure", 1)
    done = command("verify", rig.out, "--sanitize", "--set", "env.EDGE=9000", "--out", "verified")
    assert (done.returncode, "The sanitizer checked" in done.stdout) == (0, True)
    assert json.loads(Path("verified/verify.json").read_text())["boots"] == 2


def test_the_sanitizers_eager_mode_is_no_fix(rig):
    rig.run(f"{PAST_THE_EDGE} and 'enforce-eager' not in flags", server=SERVER, ladder=AT_120)
    assert ruling(rig, {"env.NOTHING": 1}, sanitize=True) == ("still-fails", 1)
    assert ruling(rig, {}, sanitize=True) == ("still-fails", 1)
    assert ruling(rig, CURED, sanitize=True) == ("fixed", 0)


def test_a_change_that_blinds_the_sanitizer_is_no_fix(rig):
    rig.run(SILENT, server=SANITIZED, ladder=AT_120)
    assert ruling(rig, {"env.NOTHING": 1}) == ("still-fails", 1)
    assert ruling(rig, CURED) == ("fixed", 0)
    blind = json.dumps({"fault": None, "looked": {"positions": 0, "logits": 5}})
    assert ruling(rig, {"env.STANDIN_SANITIZER": blind}) == ("not-tested", 125)
    with pytest.raises(harness.UsageError, match="would only hide"):
        harness.verify(rig.out, {"sanitize": False})


def test_a_night_without_the_sanitizer_does_not_call_its_fault_fixed(rig):
    rig.add("silent", SILENT, server=SANITIZED, ladder=AT_120)
    settings = ({}, {"sanitize": False, "env.OTHER": 1}, CURED)
    suites = [harness.run_suite(["suite"], out=f"results/{n}", settings=each) for n, each in enumerate(settings)]
    assert [suite.entries[0].result.findings[0].outcome for suite in suites] == [
        "regressed",
        "not-tested",
        "as-expected",
    ]


def test_the_script_shows_the_fault_until_it_is_gone(rig):
    rig.run(SILENT, server=SANITIZED, ladder=AT_120)
    done = rig.repro()
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Reproduced."), done.stdout
    assert "rotary_embedding reads row 120 of cos_sin_cache" in done.stdout
    assert rig.repro(EDGE="9000").returncode == 0
    assert rig.repro(EDGE="9000", STANDIN_SANITIZER='{"troubles": ["another vLLM"]}').returncode == 125
    assert rig.repro(EDGE="9000", STANDIN_SANITIZER='{"looked": {"logits": 5}}').returncode == 125


def test_a_silent_fault_is_reduced(rig):
    rig.run(SILENT, server=SANITIZED | {"args": {"seed": 1}}, request={"max_tokens": 9}, ladder=AT_120)
    result = harness.reduce(rig.out, out="reduced")
    (finding,) = result.findings
    assert (result.shows_reduced_bug, finding.fails_at, finding.stock.effect) == (True, 120, "served")
    assert ("seed" in result.settings["server"]["args"], result.settings["request"]["max_tokens"]) == (False, 1)


def test_a_hunt_meets_it_on_its_first_boot_though_an_error_comes_first(rig, monkeypatch):
    monkeypatch.setattr(options, "GENERATION", [each for each in options.GENERATION if each.name in {"top_k", "stop"}])
    error = {"when": "'top_k' in body and prompt < 120", "do": "error"}
    server = SANITIZED | {"max_model_len": 300, "args": {"max-num-seqs": 2}}
    found = harness.hunt(
        harness.load_scenario(rig.write(error, SILENT, server=server, ladder=None)), out=rig.out, seed=1
    )
    assert [(find.bug, find.boot) for find in found.bugs] == [
        ("indexerror-in-forward_static", 1),
        ("out-of-bounds-in-rotary_embedding", 1),
    ]
    summary = (rig.out / "summary.md").read_text()
    assert all(each in summary for each in ("the fault is silent", "The sanitizer checked", "security policy"))


def test_triton_is_brought_only_where_it_is_interpreted(rig, monkeypatch):
    installs = []
    monkeypatch.setattr(wheels, "uv", lambda variables, *words: installs.append(words[-1]))
    for number, env in enumerate(({}, {"TRITON_INTERPRET": "1"}, {"TRITON_INTERPRET": "1"})):
        harness.run(harness.load_scenario(rig.write(server=SANITIZED, env=env)), out=f"run-{number}")
        assert installs == (["triton==3.9.0"] if number else [])


def test_without_the_right_triton_nothing_boots(rig):
    result = rig.run(server=SANITIZED, env={"TRITON_INTERPRET": "1"})
    assert (result.exit_status, result.boots, "needs Triton 3.9.0" in harness.render(result)) == (125, 0, True)


def test_a_fault_is_not_lost_if_the_server_then_dies(rig):
    failure = rig.find(SILENT | {"then": "crash"}, server=SANITIZED, ladder=AT_120).failure
    assert (failure.symptom, failure.kind, failure.index) == ("crash", "out-of-bounds", 120)
    assert "IndexError" in failure.signals[-1]
    assert rig.repro().returncode == 1


def test_a_verification_cannot_be_resumed_without_its_sanitizer(rig):
    rig.run(LOUD, SILENT, server=SERVER, ladder=AT_120)
    assert ruling(rig, {"env.QUIET": 1}, sanitize=True, out="verified") == ("different-failure", 1)
    with pytest.raises(harness.UsageError, match="sanitize"):
        harness.verify(rig.out, {"env.QUIET": 1}, out="verified", resume=True)


@pytest.mark.parametrize("blocks", [{}, {"expect": {"fails_at": 120}}])
def test_a_night_does_not_take_eager_mode_for_a_fix(rig, blocks):
    rig.add("graphs", f"{PAST_THE_EDGE} and 'enforce-eager' not in flags", server=SERVER, ladder=AT_120, **blocks)
    if not blocks:
        harness.run_suite(["suite"], out="results/0")
    suite = harness.run_suite(["suite"], out="results/1", settings={"sanitize": True, "env.OTHER": 1})
    assert (suite.exit_status != 0, "eager mode" in suite.entries[0].result.findings[0].fix_doubt) == (True, True)


def test_a_matrix_over_the_sanitizer_can_be_verified(rig):
    rig.run(SILENT, server=SERVER, ladder=AT_120, matrix={"sanitize": [False, True]})
    assert [proof.ruling for proof in harness.verify(rig.out, CURED).proofs] == ["fixed", "unharmed"]


def test_check_shows_the_eager_launch(rig):
    done = command("check", rig.write(server=SANITIZED | {"args": {"enforce-eager": False}}))
    assert (" --enforce-eager" in done.stdout, "--no-enforce-eager" in done.stdout) == (True, False)
