"""A boot's first request, and the sum of k and the prompt, against the stand-in."""

import re
from pathlib import Path

import pytest

import harness
from harness.commands.hunt import options
from tests.forked import command
from tests.support import DRAFT, boundary

FIRST_STEP = "n == 1 and k and prompt == k + 1 and 'CURED' not in env"
SPANNING = {"prompt_tokens": [8, 64]}
BY_K = {"ladder": {"num_speculative_tokens": [5, 15]}, "request": {"prompt_tokens": 16}}


def with_k(k):
    return {"speculative": DRAFT["speculative"] | {"num_speculative_tokens": k}}


def ruling(rig, settings):
    proof = harness.verify(rig.out, settings).proofs[0]
    return proof.ruling, proof.objection and proof.objection.at


@pytest.mark.parametrize("k", [15, 22])
def test_a_failure_that_must_come_first_is_found_confirmed_and_repeated(rig, k):
    result = rig.run(FIRST_STEP, server=with_k(k), ladder=SPANNING)
    (finding,) = result.findings
    assert (finding.failing_ranges, finding.variation, finding.confirmed) == ([(k + 1, k + 1)], "first-request", True)
    assert (finding.matches, finding.sent_first, result.boots) == ("prompt = k + 1", [8, k, k + 1, k + 2, 64], 6)
    report = harness.render(result)
    assert all(said in report for said in ("as the first request", "It must come first", "send nothing before it"))
    assert "@pytest.fixture\ndef server(" in harness.render(result, "pytest"), "each side gets a server of its own"
    assert rig.repro().returncode == 1


def test_a_green_run_takes_one_boot_and_says_what_came_first(rig):
    result = rig.run(server=DRAFT, ladder=SPANNING)
    assert (result.exit_status, result.boots, rig.seen("request")[0]["prompt"]) == (0, 1, 16)
    assert "Tried as a fresh server's first request: 16. The others came after" in harness.render(result)


def test_each_variant_gets_a_first_request(rig):
    fault = f"{FIRST_STEP} and body['temperature']"
    greedy, sampled = rig.run(fault, server=DRAFT, ladder=SPANNING, matrix={"temperature": [0, 1]}).findings
    assert (greedy.conclusion, sampled.fails_at) == ("no-failure", 16)


def test_an_ordinary_failure_at_k_plus_1_is_not_said_to_need_a_fresh_server(rig):
    finding = rig.find("prompt >= 12", server=DRAFT, ladder=SPANNING)
    assert (*boundary(finding), finding.variation, finding.matches) == ("boundary", 11, 12, True, None, None)


def test_fresh_finds_such_a_failure_at_any_rung(rig):
    ladder, fault = {"prompt_tokens": [20, 40, 60]}, "n == 1 and prompt == 40"
    assert rig.find(fault, ladder=ladder).conclusion == "no-failure"
    rig.out = Path("fresh")
    finding = rig.find(fault, ladder=ladder, fresh=True)
    assert (finding.failing_ranges, finding.variation, finding.confirmed) == ([(40, 40)], "first-request", True)


def test_fresh_counts_only_first_requests(rig):
    result = rig.run(ladder={"prompt_tokens": [20, 40]}, fresh=True)
    assert (result.exit_status, result.boots, [row.passes for row in result.findings[0].tested]) == (0, 4, [2, 2])


def test_fresh_is_refused_for_a_server_that_cannot_be_restarted(rig):
    done = command("run", rig.write(fresh=True), "--url", "http://127.0.0.1:9", "--yes")
    assert (done.returncode, "cannot be restarted" in done.stderr) == (2, True)


def test_a_boundary_in_k_is_shown_to_follow_the_sum(rig):
    result = rig.run(FIRST_STEP, server=DRAFT, **BY_K)
    (finding,) = result.findings
    assert (*boundary(finding), finding.matches, result.boots) == ("boundary", 14, 15, True, "prompt = k + 1", 5)
    assert "k 14 with a prompt of 15 tokens fails too. So lowering k only moves it." in harness.render(result)
    assert ruling(rig, {"num_speculative_tokens": 5}) == (
        "boundary-moved",
        {"num_speculative_tokens": 5, "prompt_tokens": 6},
    )


def test_a_k_between_the_rungs_is_found_by_the_prompts_length(rig):
    finding = rig.find(FIRST_STEP, server=DRAFT, **BY_K | {"request": {"prompt_tokens": 10}})
    assert (finding.failing_ranges, finding.moved.effect) == ([(9, 9)], "same-failure")


def test_a_sum_that_matches_by_chance_is_refuted(rig):
    result = rig.run("k >= 15", server=DRAFT, **BY_K)
    assert result.findings[0].moved.effect == "served"
    assert "the sum is not shown to be the cause" in harness.render(result)
    assert ruling(rig, {"num_speculative_tokens": 5}) == ("fixed", None)


def test_a_limits_sum_is_tested_for_no_boot(rig):
    Path("draft").mkdir()
    Path("draft/config.json").write_text('{"max_position_embeddings": 512}')
    server = {"speculative": DRAFT["speculative"] | {"model": str(Path("draft").absolute())}}
    blocks = BY_K | {"request": {"prompt_tokens": 500, "max_tokens": 1}}
    result = rig.run("prompt + max_tokens + k > 512", server=server, **blocks)
    (finding,) = result.findings
    assert (*boundary(finding), result.boots) == ("boundary", 11, 12, True, 5)  # two for each side, and the top rung
    assert (finding.moved.k, finding.moved.prompt_tokens, finding.moved.effect) == (11, 501, "same-failure")


def test_a_lower_k_is_no_fix_and_a_cure_is(rig):
    rig.run(FIRST_STEP, server=DRAFT, ladder=SPANNING)
    assert ruling(rig, {"num_speculative_tokens": 5}) == ("boundary-moved", {"prompt_tokens": 6})
    assert ruling(rig, {"env.IDLE": 1})[0] == "still-fails"
    assert ruling(rig, {"env.CURED": 1}) == ("fixed", None)


def test_a_night_with_a_lower_k_is_not_fixed(rig):
    def night(k):
        rig.add("gdn", FIRST_STEP, server=with_k(k), ladder=SPANNING)
        return command("run", "suite")

    assert night(15).returncode == 1
    done = night(5)
    assert (done.returncode, "the boundary of gdn moved" in done.stdout) == (1, True), done.stdout


@pytest.mark.parametrize("written", ["k+1", "k + 1", "K+1"])
def test_a_prompt_follows_k_in_a_ladder(rig, written):
    finding = rig.find(FIRST_STEP, server=DRAFT, **BY_K | {"request": {"prompt_tokens": written}})
    assert (finding.conclusion, finding.matches) == ("always-fails", "prompt = k + 1")
    assert {each["prompt"] for each in rig.seen("request")} == {6, 16}


def test_rungs_and_variants_follow_k(rig):
    blocks = {"ladder": {"prompt_tokens": [30, "k+2", "k-1"]}, "matrix": {"num_speculative_tokens": [5, 9]}}
    findings = rig.run(server=DRAFT, **blocks).findings
    assert [[row.value for row in each.tested if row.rung] for each in findings] == [[4, 7, 30], [8, 11, 30]]
    named = harness.load_scenario(
        rig.write(server=DRAFT, ladder=None, matrix={"variant": {"a": {"prompt_tokens": "k+1"}}})
    )
    assert named.variants == {"a": {"prompt_tokens": "k+1"}}


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ({"ladder": None, "request": {"prompt_tokens": "k+1"}}, "`k+1` needs server.speculative"),
        ({"ladder": {"prompt_tokens": [8, "k+1"]}}, "`k+1` needs server.speculative"),
        ({"server": DRAFT, "ladder": None, "request": {"prompt_tokens": {"min": "k"}}}, "a range takes numbers"),
        ({"server": DRAFT, "ladder": {"prompt_tokens": ["k", 30]}, "scan": True}, "a scan needs numbers"),
    ],
)
def test_a_length_that_cannot_follow_k_is_refused(rig, blocks, cause):
    with pytest.raises(harness.ScenarioError, match=re.escape(cause)):
        harness.load_scenario(rig.write(**blocks))


def test_a_hunt_spends_each_boot_on_another_edge(rig, monkeypatch):
    monkeypatch.setattr(options, "GENERATION", [each for each in options.GENERATION if each.name == "temperature"])
    faults = f"{FIRST_STEP} and body['temperature']", {"when": "n == 1 and prompt == 2 * k + 2", "log": "type"}
    server = with_k(7) | {"max_model_len": 64, "args": {"max-num-seqs": 1}}
    found = harness.hunt(harness.load_scenario(rig.write(*faults, server=server, ladder=None)), out=rig.out, seed=1)
    assert (found.finds[0].boot, found.finds[0].requests) == (1, 1)
    findings = [harness.load_result(found.folder / "bugs" / find.bug).findings[0] for find in found.bugs]
    assert [(each.failing_ranges, each.variation, each.confirmed) for each in findings] == [
        ([(length, length)], "first-request", True) for length in (8, 16)
    ]


@pytest.mark.parametrize(
    "fault", ["n == 1 and 16 + ('P' in env) <= prompt <= 18", "n == 1 and prompt == 16 + ('P' in env)"]
)
def test_a_fix_must_hold_for_the_other_first_requests(rig, fault):
    rig.run(fault, server=DRAFT, ladder=SPANNING)
    assert ruling(rig, {"env.P": 1})[0] == "boundary-moved"
    for env in ({}, {"P": "1"}):
        rig.add("gdn", fault, server=DRAFT, ladder=SPANNING, env=env)
        assert command("run", "suite").returncode == 1


def test_a_fix_must_hold_at_the_passing_k_too(rig):
    rig.run(f"{FIRST_STEP} and not ('P' in env and k == 15)", server=DRAFT, **BY_K)
    assert ruling(rig, {"env.P": 1}) == ("boundary-moved", {"num_speculative_tokens": 14, "prompt_tokens": 15})


@pytest.mark.parametrize(
    "blocks",
    [
        {"workload": {"steps": [{"prompt_tokens": 16}, {"prompt_tokens": 40}]}},
        {"request": {"prompt": [65] * 16}, "workload": {"requests": 3}},
    ],
)
def test_a_lower_k_is_no_fix_for_any_workload(rig, blocks):
    rig.run(FIRST_STEP, server=DRAFT, ladder=None, **blocks)
    assert ruling(rig, {"num_speculative_tokens": 5}) == ("boundary-moved", {"prompt_tokens": 6, "max_tokens": 64})


def test_a_moved_prompt_needs_no_room_for_a_chat_template(rig):
    rig.run("k >= 20", server=with_k(20), ladder=None, request={"api": "chat", "prompt_tokens": 63})
    assert ruling(rig, {"num_speculative_tokens": 5}) == ("fixed", None)


def test_a_variant_with_the_shape_of_a_step_gets_a_fresh_server(rig):
    result = rig.run(FIRST_STEP, server=DRAFT, ladder=None, matrix={"prompt_tokens": [8, 9, "k+1"]})
    assert [each.conclusion for each in result.findings] == ["no-failure", "no-failure", "always-fails"]
    report = harness.render(result)
    assert "It failed as a server's first request" in report


def test_many_repeats_cost_no_more_boots(rig):
    result = rig.run(FIRST_STEP, server=DRAFT, ladder=SPANNING, repeats=10)
    assert (result.findings[0].confirmed, result.boots) == (True, 6)
