"""Which settings, which version and which variant a failure needs."""

import subprocess
from pathlib import Path

import pytest

import harness
from tests.support import CRASHLADDER, DRAFT, STANDIN, boundary, command


def test_minimize_sorts_thirty_settings_in_far_fewer_boots(rig):
    args = {f"flag-{n}": n for n in range(24)} | {"compilation-config.level": 3, "enforce-eager": True}
    faults = [
        {"when": "'MY_BOOT' not in env", "do": "die at boot", "log": "type"},
        {"when": "k and 'flag-7' in flags and 'enforce-eager' not in flags", "log": "assert"},
        "k and 'flag-7' in flags and env.get('VLLM_USE_V2_MODEL_RUNNER') != '1'",
    ]
    env = {"MY_BOOT": "1", "MY_IDLE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    server = DRAFT | {"args": args, "tensor_parallel_size": 2}
    # The stand-in's own variables are what plants the faults, so they come from outside the scenario.
    with pytest.MonkeyPatch.context() as outside:
        for name, value in rig.env(*faults).items():
            outside.setenv(name, value)
        result = rig.run(*faults, server=server, env=env, ladder=None, options={"minimize": True})
        again = rig.run(*faults, server=server, env=env, ladder=None, options={"minimize": True, "resume": True})
        assert harness.run(harness.load_scenario(rig.out / "minimal.yaml"), out="minimal").findings[0].confirmed

    found = result.findings[0].minimized
    effects = {setting.name: setting.effect for setting in found.settings if not setting.name.startswith("STANDIN")}
    assert {name: effect for name, effect in effects.items() if effect != "same-failure"} == {
        "speculative": "served",
        "--flag-7 7": "served",
        "--enforce-eager": "other-failure",
        "MY_BOOT=1": "untested",
        "VLLM_HOST_IP=127.0.0.1": "untested",
    }
    assert {control.name: control.effect for control in found.controls} == {
        "no speculation": "served",
        "no prefix caching": "same-failure",
        "TP 1": "same-failure",
        "the V2 model runner": "served",
    }
    assert again.boots == result.boots <= 24
    assert all(boot["env"]["VLLM_HOST_IP"] == "127.0.0.1" for boot in rig.seen("boot"))
    assert harness.load_scenario(rig.out / "minimal.yaml").server.args == {"flag-7": 7, "enforce-eager": True}
    assert "| **`--flag-7 7`** | needed |" in harness.render(result)


def versions(count):
    return {"command": [[*STANDIN, "--version", str(number), "--model"] for number in range(count)]}


@pytest.mark.parametrize(
    ("fault", "passes", "fails", "said"), [(">= 11", 10, 11, "first broken"), ("< 5", 5, 4, "first fixed")]
)
def test_a_list_of_versions_is_bisected_for_a_regression_or_a_fix(rig, fault, passes, fails, said):
    broken = {"when": "flags['version'] in ('0', '8', '15')", "do": "die at boot", "log": "type"}
    result = rig.run(broken, f"int(flags['version']) {fault}", ladder=versions(16))
    (finding,) = result.findings
    assert (finding.conclusion, finding.passes_at[-2], finding.fails_at[-2]) == ("boundary", str(passes), str(fails))
    assert (finding.confirmed, finding.failure.symptom) == (True, "crash")
    assert result.boots <= 10
    assert said in harness.render(result)


def test_versions_that_all_pass_are_all_tried_and_one_that_dies_at_boot_can_be_the_failure(rig, tmp_path):
    assert rig.run(ladder=versions(4)).boots == 4
    rig.out = tmp_path / "second"
    finding = rig.find({"when": "int(flags['version']) >= 2", "do": "die at boot"}, ladder=versions(4))
    assert (finding.passes_at[-2], finding.fails_at[-2], finding.failure.symptom) == ("1", "2", "boot")


def test_git_bisect_finds_the_planted_commit_and_skips_one_that_cannot_start(rig, tmp_path):
    def git(*words):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.run(["git", *who, *words], cwd="repo", capture_output=True, text=True, check=False).stdout

    Path("repo").mkdir()
    git("init", "-q")
    for number in range(9):
        lines = [
            "import os, runpy",
            f"os.environ['COMMIT'] = '{number}'",
            f"runpy.run_path({STANDIN[-1]!r}, run_name='__main__')",
        ]
        Path("repo/serve.py").write_text("import missing" if number == 4 else "\n".join(lines))
        git("add", "serve.py")
        git("commit", "-qm", f"commit {number}")
    server = {"command": [*STANDIN[:-1], str(tmp_path / "repo" / "serve.py")]}
    file = rig.write("int(env['COMMIT']) >= 6 and prompt >= 110", server=server, expect={"conclusion": "boundary"})
    git("bisect", "start", "HEAD", "HEAD~8")
    git("bisect", "run", *CRASHLADDER, "run", file, "--git-bisect", "--out", rig.out)
    log = git("bisect", "log").splitlines()
    assert [line.rpartition("] ")[2] for line in log if line.startswith(("# skip", "# first bad"))] == [
        "commit 4",
        "commit 6",
    ]
    assert {harness.load_result(folder).boots for folder in rig.out.iterdir()} == {1}


@pytest.mark.parametrize("arguments", [["absent.yaml"], ["cpu-short-draft", "--no-such-flag"]])
def test_a_mistake_aborts_a_git_bisection(arguments):
    assert command("run", *arguments, "--git-bisect").returncode == 255


LAYOUTS = {"tp8": {"tensor-parallel-size": 8}, "dp8": {"data_parallel_size": 8, "args.enable-expert-parallel": True}}


def test_a_named_variant_changes_several_settings(rig):
    expect = [{"variant": "dp8", "conclusion": "boundary"}, {"variant": "tp8", "conclusion": "no-failure"}]
    fault = "flags.get('data-parallel-size') == '8' and 'enable-expert-parallel' in flags and prompt >= 120"
    result = rig.run(fault, matrix={"variant": LAYOUTS}, expect=expect)
    tp, dp = result.findings
    assert (tp.variant, tp.conclusion, boundary(dp)) == ({"variant": "tp8"}, "no-failure", ("boundary", 119, 120, True))
    assert result.exit_status == 0
    assert harness.load_scenario(rig.out / "scenario.yaml") == harness.load_scenario(rig.file)
    one = harness.check(harness.load_scenario(rig.file, {"variant": "dp8", "data_parallel_size": 2}))
    assert ["--data-parallel-size 2 --enable-expert" in launch.command for launch in one.launches] == [True]


@pytest.mark.parametrize(
    ("matrix", "said"),
    [
        ({"variant": {"a": {"tensor_paralel_size": 2}}}, "did you mean 'tensor_parallel_size'"),
        ({"variant": {"a": {"prompt_tokens": 2}}}, "prompt_tokens is varied twice"),
        ({"variant": ["a"]}, "unknown variant"),
    ],
)
def test_a_mistake_in_a_named_variant_is_named(rig, matrix, said):
    with pytest.raises(harness.ScenarioError, match=said):
        harness.load_scenario(rig.write(matrix=matrix))
