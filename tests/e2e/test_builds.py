"""`server.vllm` and ladders over it, with real git, real uv and real wheels of the stand-in."""

import subprocess
from pathlib import Path

import pytest

import harness
from harness.base.errors import UntestableError
from harness.runtime.docker.runtime import DockerRuntime
from tests.forked import command
from tests.project import SERVER, WHEELS, Project, installed
from tests.support import boundary

RELEASES = {"0.9.0": 0, "0.10.0": 1, "0.10.1": 2, "0.11.0rc1": 3, "0.11.0": 4, "0.12.0": 5, "0.13.0": 6}


@pytest.fixture
def project(tmp_path, monkeypatch):
    return lambda count, **options: Project(tmp_path / "project", count, **options).use(monkeypatch)


def numbers_booted(rig):
    return [int(boot["env"]["STANDIN_VERSION"].partition("dev")[2].partition("+")[0]) for boot in rig.seen("boot")]


def test_the_planted_commit_among_200_takes_at_most_12_installs(rig, project, monkeypatch):
    made = project(200, missing=range(9, 200, 10))
    with made.served() as (url, downloads):
        made.use(monkeypatch, wheels=url)
        result = rig.run("vllm.NUMBER >= 137", server=SERVER, ladder=made.between(0, 199))
    (finding,) = result.findings
    assert boundary(finding) == ("boundary", made.commits[136], made.commits[137], True)
    assert len(downloads) == len(installed()[0]) == len(set(numbers_booted(rig))) <= 12
    assert (finding.not_tried, finding.environment.commit) == ([], made.commits[137])
    assert (
        f"The first bad commit is `{made.commits[137][:12]}`, `Change 137 (#1137)` "
        "(https://github.com/vllm-project/vllm/pull/1137)."
    ) in harness.render(result)
    assert f"/{made.commits[137]}`." in harness.render(result), "the reader is told how to install it"
    assert rig.repro().returncode == 1


def test_a_fix_names_the_commits_that_were_skipped_beside_it(rig, project):
    made = project(8, missing=(3, 4))
    result = rig.run("vllm.NUMBER < 4", server=SERVER, ladder=made.between(7, 0))
    turn = result.findings[0].turn
    assert (turn.kind, turn.before.commit, turn.after.commit) == ("fixed", made.commits[2], made.commits[5])
    assert [build.subject for build in turn.skipped] == ["Change 3 (#1003)", "Change 4 (#1004)"]
    assert "or else one of the 2 skipped before it" in harness.render(result)


@pytest.mark.parametrize(("fault", "conclusion"), [("False", "no-failure"), ("True", "always-fails")])
def test_ends_that_agree_stop_it(rig, project, fault, conclusion):
    made = project(30)
    finding = rig.find(fault, server=SERVER, ladder=made.between(0, 29))
    assert (finding.conclusion, finding.turn, set(numbers_booted(rig))) == (conclusion, None, {0, 29})


def test_a_commit_that_is_named_between_the_ends_is_tried(rig, project):
    made = project(6)
    finding = rig.find("vllm.NUMBER in (2, 3)", server=SERVER, ladder={"vllm": [made.commits[n] for n in (0, 3, 5)]})
    assert finding.failing_ranges == [(made.commits[2], made.commits[3])]
    assert "name one" in command("hunt", rig.file, "--set", "vllm=main~2..main").stderr


def test_python_commits_are_laid_over_one_wheel_even_those_without_their_own(rig, project):
    made = project(16, is_compiled=lambda number: number == 0, missing=(9, 14, 15))
    result = rig.run("vllm.NUMBER >= 9", server=SERVER, ladder={"vllm": "main~15..main"})
    (finding,) = result.findings
    assert boundary(finding) == ("boundary", made.commits[8], made.commits[9], True)
    (wheel,), laid = installed()
    assert (len(laid), next(wheel.glob("lib/*/*/vllm/model.py")).read_text()) == (
        len(rig.seen("boot")) - 2,
        "PYTHON = 13",
    )
    assert (finding.environment.laid_over, finding.build.name) == (made.commits[13], made.commits[9][:12])
    assert "laid over the wheel of" in harness.render(result)
    assert command("cache", "--prune").returncode == 0
    assert installed() == [[], []]


def test_a_local_commit_can_be_verified_unless_it_needs_a_build(rig, project):
    made = project(2)
    rig.run("vllm.NUMBER == 1", server=SERVER | {"vllm": made.commits[1][:8]}, ladder=None)
    made.git("reset", "-q", "--hard")
    for file, text, ruling in (("vllm/model.py", "PYTHON = 2", "fixed"), ("csrc/k", "3", "not-tested")):
        (made.repository / file).write_text(text)
        made.git("commit", "-qam", "Mine")
        (proof,) = harness.verify(rig.out, {"vllm": made.git("rev-parse", "--short", "HEAD")}).proofs
        assert proof.ruling == ruling
    assert "has no wheel" in proof.reason


def test_releases_between_two_come_from_the_tags_and_lead_on_to_commits(rig, project, monkeypatch):
    made = project(7, tags=RELEASES).use(monkeypatch, checkout=None)
    file = rig.write("vllm.NUMBER >= 3", server=SERVER, ladder={"vllm": ["v0.12.0", "0.9.0"]})
    done = command("run", file, "--out", rig.out, "--runtime", "process")
    assert (done.returncode, "The first bad release is 0.11.0." in done.stdout) == (1, True)
    assert not Path("cache/clones").exists()
    hint = done.stdout.partition("run it again with: ")[2].split()[:2]
    assert f"The first bad commit is {made.commits[3][:12]}" in command("run", file, *hint).stdout
    assert harness.verify(rig.out, {"vllm": "0.10.0"}).proofs[0].ruling == "fixed"


def test_a_fix_that_refuses_to_start_gives_the_last_release_with_the_bug(rig, project):
    project(7, tags=RELEASES)
    refusal = {"when": "vllm.NUMBER >= 4", "do": "die at boot", "log": "refusal"}
    result = rig.run(refusal, "True", server=SERVER, options=WHEELS, ladder={"vllm": ["0.9.0", "0.13.0"]})
    (finding,) = result.findings
    assert boundary(finding) == ("always-fails", None, "0.10.1", True)
    assert "The last release that was seen to have it is `0.10.1`." in harness.render(result)
    assert finding.turn.after.version == "0.11.0"


def test_a_release_branch_starts_where_it_parts_and_a_merge_is_one_commit(rig, project):
    made = project(6)
    side = made.git("commit-tree", "-m", "Cherry-pick", "-p", made.commits[2], f"{made.commits[2]}^{{tree}}")
    made.git("tag", "v0.1.0", side)
    merge = made.git("commit-tree", "-m", "Merge", "-p", "main", "-p", side, "main^{tree}")
    made.git("branch", "merged", merge)
    result = rig.run("vllm.NUMBER >= 4", server=SERVER, ladder={"vllm": "v0.1.0..main"})
    assert (result.findings[0].fails_at, min(numbers_booted(rig))) == (made.commits[4], 2)
    assert "0.1.0 is on another branch" in result.notes[-1]
    rig.out = Path("second")
    finding = rig.find(server=SERVER, ladder={"vllm": f"{made.commits[4]}..merged"}, scan=True)
    assert [row.value for row in finding.tested] == [*made.commits[4:], merge]


def test_a_resumed_run_keeps_its_commits_and_its_nightly(rig, project):
    made = project(9)
    for blocks in ({"ladder": {"vllm": "main~8..moves"}}, {"server": SERVER | {"vllm": "nightly"}, "ladder": None}):
        rig.out, blocks = Path(f"run-{len(blocks)}"), {"server": SERVER} | blocks
        made.git("update-ref", "refs/heads/moves", made.commits[6])
        made.publish(6, "nightly")
        assert not rig.run("3 <= vllm.NUMBER < 8", options=WHEELS | {"max_boots": 1}, **blocks).finished
        made.git("update-ref", "refs/heads/moves", made.commits[8])
        made.publish(8, "nightly")
        assert rig.find("3 <= vllm.NUMBER < 8", options=WHEELS | {"resume": True}, **blocks).confirmed
    assert max(numbers_booted(rig)) == 6
    assert harness.verify(rig.out, {"vllm": "nightly"}).proofs[0].ruling == "fixed", "before is the run's own commit"


@pytest.mark.parametrize(
    ("site", "ladder", "said"),
    [
        ({"wheels": "./absent"}, "main~2..main", "vllm.wheels in the site file"),
        ({}, "main~2..mian", "has no commit mian"),
        ({"checkout": "./project"}, "main~2..main", "not a git repository"),
        ({"checkout": None, "repository": "./absent"}, "main~2..main", "name a checkout"),
        ({}, ["0.1.0", "0.2.0"], "has no tag v0.1.0"),
    ],
)
def test_a_source_that_fails_ends_the_run_at_once_with_the_cause(rig, project, monkeypatch, site, ladder, said):
    project(3).use(monkeypatch, **site)
    subprocess.run(["git", "init", "-q"], check=True)  # around it all, and never to be taken for the checkout
    result = rig.run(server=SERVER, ladder={"vllm": ladder})
    assert (result.exit_status, result.boots, said in result.stopped_because) == (125, 0, True)


def test_a_scenario_that_no_build_can_start_gives_up_after_three(rig, project):
    made = project(60)
    finding = rig.find(server=SERVER | {"command": ["/absent"]}, ladder=made.between(0, 59))
    assert (finding.conclusion, "/absent" in finding.reason, len(installed()[0])) == ("inconclusive", True, 3)


def test_a_scenario_for_an_image_runs_a_commit_with_its_volumes_as_paths(rig, project):
    made = project(1)
    Path("models/m").mkdir(parents=True)
    server = SERVER | {"image": "some/image", "model": "/models/m", "container": {"volumes": ["./models:/models"]}}
    done = command("run", rig.write(server=server, ladder=None), "--set", f"vllm={made.commits[0]}")
    assert (done.returncode, str(Path("models/m").absolute()) in rig.seen("boot")[0]["argv"]) == (0, True)


def test_a_missing_model_is_reported_before_any_build_is_installed(rig, project):
    made = project(4)
    result = rig.run(server=SERVER | {"model": "/absent/model"}, ladder=made.between(0, 3))
    assert "the model /absent/model does not exist" in harness.render(result)
    assert (result.exit_status, installed()) == (125, [[], []])


def test_a_model_that_its_volume_lacks_is_reported_before_the_image_is_pulled(rig, tmp_path):
    server = {"image": "tiny/image", "model": "/models/absent", "container": {"volumes": [f"{tmp_path}:/models"]}}
    assert f"as {tmp_path}/absent does not exist" in harness.render(rig.run(server=server))
    with pytest.raises(UntestableError, match="no Docker engine"):  # the image's Python needs no model
        DockerRuntime({}).python(harness.load_scenario(rig.file).server, ["-V"])
