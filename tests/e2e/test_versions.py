"""Finding the version or commit that broke or fixed something."""

import subprocess
from pathlib import Path

import pytest

import harness
from tests.forked import command
from tests.support import STANDIN


def versions(count):
    return {"command": [["env", *STANDIN, "--version", str(number), "--model"] for number in range(count)]}


@pytest.mark.parametrize(
    ("fault", "passes", "fails", "said"), [(">= 11", 10, 11, "first broken"), ("< 5", 5, 4, "first fixed")]
)
def test_a_list_of_versions_is_bisected_for_a_regression_or_a_fix(rig, fault, passes, fails, said):
    broken = {"when": "flags['version'] in ('0', '8', '15')", "do": "die at boot", "log": "type"}
    result = rig.run(broken, f"int(flags['version']) {fault}", ladder=versions(16))
    (finding,) = result.findings
    assert (finding.conclusion, finding.passes_at[-2], finding.fails_at[-2]) == ("boundary", str(passes), str(fails))
    assert (finding.confirmed, finding.failure.symptom) == (True, "crash")
    assert result.boots <= 10 + finding.small_values_fail, "a fix is tried around the edge, on a boot of its own"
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
    server = {"command": ["env", *STANDIN[:-1], str(tmp_path / "repo" / "serve.py")]}
    file = rig.write("int(env['COMMIT']) >= 6 and prompt >= 110", server=server, expect={"conclusion": "boundary"})
    git("bisect", "start", "HEAD", "HEAD~8")
    answers, said = {0: "good", 1: "bad", 125: "skip"}, ""  # as `git bisect run` reads an exit status
    steps = {}  # each run folder, in order, with its answer
    while "is the first bad commit" not in said:
        answer = answers[command("run", file, "--git-bisect", "--out", rig.out).returncode]
        steps |= dict.fromkeys(set(rig.out.iterdir()) - steps.keys(), answer)
        said = git("bisect", answer)
    log = git("bisect", "log").splitlines()
    assert [line.rpartition("] ")[2] for line in log if line.startswith(("# skip", "# first bad"))] == [
        "commit 4",
        "commit 6",
    ]
    # Git's order after a skip depends on the hashes. Until a commit has failed, the failure's rate is unknown.
    first_bad = list(steps.values()).index("bad")
    expected = [3 if answer == "good" and step < first_bad else 1 for step, answer in enumerate(steps.values())]
    assert [harness.load_result(folder).boots for folder in steps] == expected


@pytest.mark.parametrize("arguments", [["absent.yaml"], ["cpu-short-draft", "--no-such-flag"]])
def test_a_mistake_aborts_a_git_bisection(arguments):
    assert command("run", *arguments, "--git-bisect").returncode == 255
