"""`repro.sh`, run against the stand-in by a Python that has nothing of ours."""

import json

import pytest

import harness
from tests.support import AT_120, DRAFT

SAME = ("prompt", "head", "max_tokens")


def test_it_sends_the_very_requests_that_passed_and_failed(rig):
    rig.run("prompt >= 120", ladder=AT_120)
    ours = [[request[key] for key in SAME] for request in rig.seen("request")]
    done = rig.repro()
    theirs = [[request[key] for key in SAME] for request in rig.seen("request")][len(ours) :]
    assert [request[0] for request in theirs] == [119, 119, 120]
    assert all(request in ours for request in theirs)
    assert (done.returncode, done.stderr) == (1, "")
    assert "prompt_tokens 119: served\nprompt_tokens 120: FAILED" in done.stdout
    boot = rig.seen("boot")[-1]
    assert (boot["argv"][-3], boot["env"]["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")


@pytest.mark.parametrize(
    ("state", "status", "said"),
    [("fixed", 0, "Not reproduced."), ("other", 125, "its log lacks"), ("refusing", 125, "was not exercised")],
)
def test_it_says_so_when_something_else_happens(rig, state, status, said):
    faults = [
        {"when": "prompt >= 120 and env.get('STATE') == 'other'", "log": "memory"},
        {"when": "prompt >= 120 and env.get('STATE') == 'refusing'", "do": "reject"},
        "prompt >= 120 and 'STATE' not in env",
    ]
    rig.run(*faults, ladder=AT_120)
    done = rig.repro(STATE=state)
    assert (done.returncode, said in done.stdout) == (status, True)


def test_a_server_axis_gets_two_launches_that_share_no_compiled_code(rig):
    refusal = {"when": "k >= 3", "do": "die at boot", "log": "refusal"}
    rig.run(refusal, server=DRAFT, ladder={"num_speculative_tokens": [2, 3]}, look_for={"kind": "config-error"})
    assert rig.repro().returncode == 1
    passing, failing = rig.seen("boot")[-2:]
    assert (passing["argv"][2][-2:], failing["argv"][2][-2:]) == ("2}", "3}")
    assert passing["env"]["VLLM_CACHE_ROOT"] != failing["env"]["VLLM_CACHE_ROOT"]


@pytest.mark.parametrize(
    ("fault", "blocks"),
    [
        ("n == 4", {"ladder": None, "repeats": 6}),
        ({"when": "prompt >= 120", "do": "answer, then die"}, {"ladder": AT_120}),
        ({"when": "prompt >= 120", "do": "error"}, {"ladder": AT_120}),
        ("True", {"ladder": None, "request": {"messages": [{"role": "user", "content": "it's\nEND_OF_CLIENT\n"}]}}),
    ],
)
def test_each_kind_of_failure_is_repeated(rig, fault, blocks):
    rig.run(fault, **blocks)
    assert rig.repro().stdout.endswith("Reproduced.\n")


def test_a_secret_comes_from_the_readers_own_environment(rig):
    env = {"VLLM_TEXT": "$${PATH}", "TEAM": "only-mine too"}
    rig.run("prompt >= 120", server={"args": {"api-key": "only-mine"}}, env=env, ladder=AT_120)
    assert "only-mine" not in (rig.out / "repro.sh").read_text()
    assert rig.repro().stdout == "first set what this file leaves out: API_KEY TEAM\n"
    assert rig.repro(API_KEY="the reader's", TEAM="theirs").returncode == 1
    assert [rig.seen("boot")[-1]["env"][name] for name in ("VLLM_TEXT", "TEAM")] == ["${PATH}", "theirs"]


def test_a_run_without_a_failure_has_no_script(rig):
    result = rig.run()
    assert not (rig.out / "repro.sh").exists()
    with pytest.raises(harness.UsageError, match="no failure to repeat"):
        harness.render(result, "sh")


@pytest.mark.parametrize(("first", "then"), [("hang", "crash"), ("exit", "error")])
def test_a_failure_that_logs_nothing_is_known_by_its_symptom(rig, first, then):
    faults = [{"when": "'OTHER' in env", "do": then}, {"when": "True", "do": first}]
    rig.run(*faults, ladder=None, timeouts={"stall": 1})
    assert (rig.repro().returncode, rig.repro(OTHER="1").returncode) == (1, 125)


@pytest.mark.parametrize(("log", "status"), [("bad index", 1), ("peer", 125)])
def test_the_script_knows_a_runtime_error_by_its_line_too(rig, log, status):
    rig.run({"when": "prompt >= 120", "log": "bad k"}, ladder={"prompt_tokens": [119, 120]})
    assert rig.repro(STANDIN_FAULTS=json.dumps([{"when": "prompt >= 120", "log": log}])).returncode == status


@pytest.mark.processes
def test_a_server_that_dies_between_two_sends_has_failed(rig):
    fault = {"when": "prompt >= 120", "do": "answer, then die", "after": 0.05}
    rig.run(fault, ladder=None, request={"prompt_tokens": 120}, workload={"steps": [{}, {"idle": 0.7}]})
    assert rig.repro().returncode == 1


def test_a_stream_of_empty_chunks_is_a_hang(rig):
    rig.run({"when": "True", "do": "send empty chunks"}, ladder=None, timeouts={"stall": 1})
    assert rig.repro().returncode == 1
