"""Suites against the stand-in: their outcomes, their files, and their history."""

import json
import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from harness.base import fingerprints
from harness.commands.suite import selection
from harness.journal import consistency
from harness.public import views
from harness.report import history_views
from tests.forked import background, command
from tests.support import AT_120, DRAFT, is_alive, until

WIDE = {"prompt_tokens": [100, 120, 5000]}


def night(out, **options):
    return harness.run_suite(["suite"], out=f"results/{out}", **options)


def outcomes(suite):
    return {entry.scenario: entry.outcomes[0] for entry in suite.entries}


def junit(suite):
    cases = ElementTree.parse(suite.folder / "junit.xml").iter("testcase")
    return {case.get("classname"): (case[0].tag, case[0].get("type")) for case in cases}


def test_three_nights_healthy_regressed_fixed(rig):
    rig.add("guard", "env['STANDIN_VERSION'] == '2' and prompt >= 117", server=DRAFT)
    known = {"conclusion": "boundary", "fails_at": {"min": 101, "max": 120}}
    rig.add("known", "env['STANDIN_VERSION'] < '3' and prompt >= 107", ladder=WIDE, expect=known)
    healthy, regressed, fixed = (night(n, settings={"env.STANDIN_VERSION": n}) for n in "123")

    assert (healthy.exit_status, outcomes(healthy)) == (0, {"guard": "as-expected", "known": "as-expected"})
    assert (regressed.exit_status, outcomes(regressed)) == (1, {"guard": "regressed", "known": "as-expected"})
    assert (fixed.exit_status, outcomes(fixed)) == (1, {"guard": "as-expected", "known": "fixed"})
    assert junit(regressed) == {"guard": ("failure", "regressed"), "known": ("system-out", None)}
    assert junit(fixed)["known"] == ("failure", "fixed")
    assert [entry.changes for entry in fixed.entries] == [["fixed"], ["fixed"]]
    assert "## Regressed" in (regressed.folder / "summary.md").read_text()

    assert healthy.entries[0].result.boots == 1
    assert healthy.entries[1].result.boots > regressed.entries[1].result.boots == 4, "the hint, and two rungs above"
    assert [entry.result.boots for entry in fixed.entries] == [1, 1]
    assert 117 in [row.value for row in fixed.entries[0].result.findings[0].tested if row.passes]

    shutil.copytree("results/2", "results/a copy")
    guard = harness.history("results").query("scenario == 'guard'")
    assert list(guard["build"]) == ["1", "2", "3"]
    assert list(guard["change"].fillna("")) == ["", "regressed", "fixed"]
    assert (guard.iloc[1]["last_good"], guard.iloc[1]["first_bad"], guard.iloc[1]["fails_at"]) == ("1", "2", 117)
    shown = command("history", "--chart", "history.png")
    assert "Last good: `1`. First bad: `2`." in shown.stdout
    assert Path("history.png").read_bytes().startswith(b"\x89PNG")
    assert list(harness.compare("results/1", "results/2")["change"]) == ["regressed", "unchanged"]
    assert "| `guard` | fixed | `116 / 117 IndexError` → `no failure` |" in command("compare", "results").stdout
    assert len(json.loads(command("history", "--format", "json").stdout)) == 6


@pytest.mark.parametrize(
    ("faults", "server", "outcome"),
    [
        (["prompt >= 120"], {}, "boundary-moved"),
        ([{"when": "prompt >= 110", "log": "memory"}], {}, "different-failure"),
        ([], {}, "fixed"),
        ([], {"max_model_len": 170}, "not-tested"),
        ([{"when": "prompt == 110", "do": "reject"}], {}, "not-tested"),
        ([], {"command": ["absent"]}, "not-tested"),
    ],
)
def test_fixed_needs_the_old_failing_point_served_in_full(rig, faults, server, outcome):
    expect = {"fails_at": 110, "failure": {"exception": "IndexError"}}
    result = rig.run(*faults, server=server, expect=expect)
    assert result.findings[0].outcome == outcome
    assert result.exit_status != 0


def test_last_nights_boundary_is_a_hint_and_never_the_answer(rig):
    rig.add("moves", "prompt >= int(env['EDGE'])", ladder={"prompt_tokens": [116, 120]})
    found = [night(edge, settings={"env.EDGE": edge}).entries[0] for edge in ("119", "120", "118")]
    assert [(entry.result.findings[0].fails_at, *entry.changes) for entry in found] == [
        (119, None),
        (120, "boundary-moved"),
        (118, "boundary-moved"),
    ]


def test_nothing_that_goes_wrong_stops_the_rest_or_passes_for_green(rig, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    Path("step.md").write_text("an earlier step\n")
    rig.add("a-image", server={"image": "absent/image"})
    rig.add("c-healthy")
    rig.add("d-other-machine", needs={"gpus": 64})
    assert night("1").exit_status == 125
    Path("suite/b-broken.yaml").write_text("server: {model: m}\nladder: {'<x>': [1]}")
    suite = night("2")
    assert suite.exit_status == 2
    assert junit(suite) == {
        "a-image": ("error", "not-tested"),
        "b-broken": ("error", "not-tested"),
        "c-healthy": ("system-out", None),
        "d-other-machine": ("skipped", "skipped"),
    }
    page = Path("step.md").read_text()
    assert page.startswith("an earlier step\n")
    assert all(text in page for text in ("2 not tested, 1 as expected, 1 skipped", "b-broken.yaml:2", "64 GPUs"))
    assert harness.history("results/2").set_index("scenario")["outcome"]["b-broken"] == "not-tested"
    assert harness.run_suite(["suite/d-other-machine.yaml"]).exit_status == 125, "nothing was tested"


def test_our_own_bug_in_one_scenario_is_never_status_0_or_1(rig, monkeypatch):
    rig.add("a")
    rig.add("b", "True", ladder=None, request={"messages": [{"role": "user", "content": "Hello"}]})
    monkeypatch.setattr("harness.standalone.replayer.prompts.Composer.filler", lambda *arguments: 1 / 0)
    suite = night("1")
    assert (suite.exit_status, outcomes(suite)) == (70, {"a": "not-tested", "b": "regressed"})


def test_tags_select_and_shards_split(rig):
    for name, tags in (("a", "spark"), ("b", ["spark", "slow"]), ("c", "h200"), ("d", "spark"), ("e", "spark")):
        rig.add(name, tags=tags, needs={"gpus": 64})
    shards = [list(outcomes(night(n, tags=["spark"], skip_tags=["slow"], shard=(n, 2)))) for n in (1, 2)]
    assert shards == [["a", "e"], ["d"]]
    with pytest.raises(harness.UsageError, match="did you mean 'spark'"):
        night("3", tags=["sprak"])
    assert "from 1 to N" in command("run", "suite", "--shard", "0/2").stderr


def test_a_setting_that_spoils_a_scenario_counts_only_if_its_tag_is_chosen(rig):
    rig.add("a", tags="spark", needs={"gpus": 64})
    rig.add("b", tags="cpu", request={"prompt": "Hello"}, ladder=None)
    settings = {"request.prompt_tokens": 9}
    assert list(outcomes(night(1, tags=["spark"], settings=settings))) == ["a"]
    assert outcomes(night(2, tags=["cpu"], settings=settings)) == {"b": "not-tested"}
    Path("suite/c.yaml").write_text("tags: [cpu]\nserver: [")
    assert list(outcomes(night(3, tags=["spark"], settings=settings))) == ["a", "c"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_an_interrupted_suite_has_its_page_and_resumes(rig, jobs):
    rig.add("a")
    rig.add("b", env={"STANDIN_WAIT_FOR": str(Path("go").absolute())})
    run = background("run", "suite", "--out", "night", "--jobs", jobs)
    until(lambda: len(rig.seen("boot")) == 2 and "1 as expected" in Path("night/summary.md").read_text())
    run.send_signal(signal.SIGTERM)
    assert (run.wait(), rig.leftovers()) == (130, [])
    assert "1 not tested, 1 as expected" in Path("night/summary.md").read_text()
    Path("go").touch()
    assert harness.run_suite(["suite"], out="night", resume=True).exit_status == 0
    assert len(rig.seen("boot")) == 3


def test_speed_and_acceptance_are_compared_only_on_like_hardware(rig):
    rig.add("one", server=DRAFT)
    for accepted in ("12", "3"):
        night(accepted, settings={"env.STANDIN_ACCEPTED": accepted})
    (row,) = harness.compare("results/12", "results/3").to_dict("records")
    assert (row["measured_at"], row["acceptance_before"], row["acceptance_after"]) == (120, 0.8, 0.2)

    file = Path("results/3/one/result.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hardware": {"gpus": ["NVIDIA GB10"]}}))
    frame = harness.compare("results/12", "results/3")
    assert (frame["change"][0], frame["acceptance_after"].isna().all()) == ("unchanged", True)
    assert "only on like hardware" in history_views.comparison_page(frame)
    Path("results/12/one/result.json").write_text("{}")
    with pytest.warns(UserWarning, match="12/one could not be read"):
        assert len(harness.history("results")) == 1


def test_the_site_file_names_the_launcher_and_the_caches(rig, monkeypatch, tmp_path):
    Path("launch").write_text('#!/bin/sh\nexport IMAGE=$1; shift; exec "$@"\n')
    Path("launch").chmod(0o755)
    Path("models/m").mkdir(parents=True)
    Path("site.yaml").write_text(f"launcher: {tmp_path}/launch {{image}}\ncache: ./site-cache\n")
    monkeypatch.setenv("CRASHLADDER_SITE", "site.yaml")
    monkeypatch.delenv("CRASHLADDER_CACHE")
    server = {"image": "some/image:1", "model": "/models/m", "container": {"volumes": ["./models:/models"]}}
    file = rig.write("prompt >= 120", server=server, env={"MY_TOKEN": "not-in-ps"}, ladder=AT_120)
    assert command("run", file, "--out", rig.out).returncode == 1
    boot = rig.seen("boot")[0]
    assert (boot["env"]["IMAGE"], boot["argv"][0]) == ("some/image:1", f"{tmp_path}/models/m")
    assert boot["env"]["VLLM_CACHE_ROOT"].startswith(f"{tmp_path}/site-cache/")
    assert (boot["env"]["MY_TOKEN"], "MY_TOKEN" in harness.load_result(rig.out).findings[0].launch) == (
        "not-in-ps",
        False,
    )
    facts = harness.load_result(rig.out).findings[0].environment
    assert (facts.image, facts.digest) == ("some/image:1", None)
    assert rig.repro().returncode == 1
    Path("site.yaml").write_text("\nlaunchr: x")
    assert "site.yaml:2: launchr: unknown key 'launchr'; did you mean 'launcher'?" in command("run", file).stderr


def test_a_night_that_refuses_the_crashing_request_is_neither_green_nor_a_baseline(rig):
    faults = [{"when": "prompt >= 120 and env['MODE'] == 'refuse'", "do": "reject"}, "prompt >= 120"]
    rig.add("guard", *faults, expect={"conclusion": "no-failure"}, ladder=AT_120)
    _, refusing, again = (night(n, settings={"env.MODE": mode}) for n, mode in enumerate(("crash", "refuse", "crash")))
    assert (refusing.exit_status, junit(refusing)["guard"]) == (125, ("error", "not-tested"))
    page = (refusing.folder / "summary.md").read_text()
    assert ("`120` could not be tested" in page, "could not be read" in page) == (True, False)
    assert (again.entries[0].changes, again.entries[0].result.boots) == (["unchanged"], 2)
    assert list(harness.compare("results")["change"]) == ["unchanged"]
    assert command("run", "suite/guard.yaml", "--set", "env.MODE=refuse", "--git-bisect").returncode == 125


@pytest.mark.parametrize(
    ("allowed", "outcome", "status"), [([], "different-failure", 1), ({"kind": "out-of-memory"}, "as-expected", 0)]
)
def test_another_failure_beside_the_expected_one_must_be_expected_too(rig, allowed, outcome, status):
    faults = [{"when": "prompt < 50", "log": "memory"}, "prompt >= 120"]
    result = rig.run(
        *faults, ladder={"prompt_tokens": [10, 119, 120]}, expect={"fails_at": 120, "other_failures": allowed}
    )
    assert (result.findings[0].outcome, result.exit_status) == (outcome, status)


def test_two_scenarios_of_one_name_keep_their_own_histories(rig):
    rig.add("x", ladder=None).rename("suite/a.yaml")
    rig.add("x", "True", ladder=None)
    night("1")
    assert [(entry.scenario, entry.changes) for entry in night("2").entries] == [
        ("x", ["unchanged"]),
        ("x-2", ["unchanged"]),
    ]


@pytest.mark.processes
def test_workers_and_scripts_end_with_a_killed_suite_and_it_resumes_at_once(rig):
    script = ["sh", "-c", "test -e go || { echo $$ >>scripts; exec sleep 100; }"]
    for name in "ab":
        rig.add(name, workload={"mix": [{"script": script}, {}]}, ladder=None, repeats=1)
    run = background("run", "suite", "--out", "night", "--jobs", 2)
    scripts = until(lambda: Path("scripts").exists() and len(pids := Path("scripts").read_text().split()) == 2 and pids)
    assert "another crashladder is running" in command("run", "suite", "--out", "night", "--resume").stderr
    run.send_signal(signal.SIGKILL)
    run.wait()
    Path("go").touch()
    assert outcomes(harness.run_suite(["suite"], out="night", resume=True)) == dict.fromkeys("ab", "as-expected")
    assert not any(is_alive(int(pid)) for pid in scripts)


@pytest.mark.processes
def test_a_script_ends_with_a_killed_run(rig):
    rig.write(workload={"script": ["sh", "-c", "echo $$ >script; exec sleep 100"]}, ladder=None)
    run = background("run", rig.file, "--out", rig.out)
    script = int(until(lambda: Path("script").exists() and Path("script").read_text()))
    run.send_signal(signal.SIGKILL)
    run.wait()
    until(lambda: not is_alive(script))
    command("run", rig.file, "--out", rig.out, "--resume", "--max-boots", 1, "--max-time", "1ms")  # clears the server


def test_no_file_stops_a_suite(rig, monkeypatch):
    rig.add("good")
    Path("suite/home.yaml").write_text("server: {model: m, venv: ~.venv}")
    Path("suite/bug.yaml").write_text("")
    Path("suite/loop.yaml").symlink_to("loop.yaml")
    os.mkfifo("suite/pipe.yaml")
    load = selection.load_scenario
    monkeypatch.setattr(
        selection, "load_scenario", lambda path, given: 1 / 0 if path.stem == "bug" else load(path, given)
    )
    suite = night("one")
    assert outcomes(suite) == {"good": "as-expected"} | dict.fromkeys(("home", "bug", "loop"), "not-tested")
    assert len(junit(suite)) == 4


def counted(monkeypatch, owner, name):
    """Return a list that gets an item at each call of a function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def test_each_run_is_made_public_as_often_however_many_scenarios_follow_it(rig, monkeypatch):
    for name in "abcd":
        rig.add(name, ladder=None)
    made_public = counted(monkeypatch, views, "_view_of")
    night(1)
    assert len(made_public) == 2 * 4, "once for its own report, and once for the summary"


def test_a_history_checks_one_scenario_and_the_shell_once(rig, monkeypatch):
    rig.add("a", ladder=None)
    for number in range(3):
        monkeypatch.setenv("JOB", f"job-x{number}y7z9q")  # so that no two runs share what hides their values
        night(number)
    monkeypatch.setenv("JOB", "another-x7y7z9q")
    consistency._scenario_of.cache_clear()
    scenarios = counted(monkeypatch, consistency.Scenario, "model_validate")
    variables = counted(monkeypatch, fingerprints, "is_listed_variable")
    assert len(harness.history("results")) == 3
    assert (len(scenarios), len(variables)) == (1, len(os.environ))
    assert fingerprints.of_value("another-x7y7z9q") in fingerprints.of_this_host()
