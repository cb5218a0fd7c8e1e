"""A report posts the plainest prompt, but only if that was seen to fail, and a true verdict comes first."""

from pathlib import Path

import pytest

import harness
from harness.traffic.plan import PLAIN_SEED
from tests.support import AT_120, boundary, commands_in, journal, paste, pasted_launch

IS_PLAIN = "len(set(body['prompt'])) == 1"


def plain_probes(rig):
    return [event for event in journal(rig.out) if event["event"] == "probe" and event["probe"]["seed"] == PLAIN_SEED]


def test_it_is_posted_if_it_fails_too_and_costs_no_boot(rig):
    result = rig.run("prompt >= 120", ladder=AT_120)
    assert (boundary(result.findings[0]), result.boots) == (("boundary", 119, 120, True), 2)
    launch, request = commands_in(harness.render(result))
    plain = f"[{result.cases[0].tokens[0]}] * 120"
    assert [plain in text for text in (request, harness.render(result, "sh"), harness.render(result, "pytest"))] == [
        True
    ] * 3
    with pasted_launch(launch, Path("pasted.log")):
        assert "EngineCore encountered an issue" in paste(request)
    assert rig.repro().returncode == 1
    assert result.cases[0].failing.seed != PLAIN_SEED, "verify and reduce keep a prompt that is like the others"


def test_a_failure_that_needs_other_words_keeps_them_and_its_verdict(rig):
    result = rig.run(f"prompt >= 120 and not {IS_PLAIN}", ladder=AT_120)
    (finding,) = result.findings
    assert (boundary(finding), finding.variation, result.boots) == (("boundary", 119, 120, True), None, 3)
    assert (finding.failure_rate.failures, finding.failure_rate.trials) == (2, 2)
    assert (len(plain_probes(rig)), "] * 120" in harness.render(result)) == (8, False)
    assert rig.repro().returncode == 1


def test_its_passes_count_if_it_fails_by_chance(rig):
    result = rig.run(f"prompt >= 120 and (n == 3 or not {IS_PLAIN})", ladder=AT_120)
    rate = result.findings[0].failure_rate
    assert (rate.trials - rate.failures >= 2, "] * 120" in harness.render(result)) == (True, False)


def test_it_is_not_tried_for_a_device_fault_which_may_differ_from_boot_to_boot(rig):
    assert rig.find({"when": "prompt >= 120", "log": "illegal"}, ladder=AT_120).confirmed
    assert plain_probes(rig) == []


def test_the_exports_of_the_longest_prompt_are_small(rig):
    fault = f"prompt >= 393216 and not {IS_PLAIN}"
    rig.run(fault, ladder=None, request={"prompt_tokens": 393216}, server={"args": {"max-model-len": 400_000}})
    sizes = [(rig.out / name).stat().st_size for name in ("journal.jsonl", "report.md", "repro.sh", "replay.py")]
    assert (max(sizes) < 60_000, rig.repro().returncode, rig.seen("request")[-1]["prompt"]) == (True, 1, 393216)


@pytest.mark.parametrize("ending", [{"log": "type"}, {"do": "SIGKILL"}])
def test_its_passes_do_not_count_if_something_else_ends_them(rig, ending):
    other = {"when": f"{IS_PLAIN} and n == 4", **ending}
    finding = rig.find(f"prompt >= 120 and not {IS_PLAIN}", other, ladder=AT_120)
    assert (boundary(finding), finding.variation) == (("boundary", 119, 120, True), None)
    assert [row.passes for row in finding.tested if row.value == 120] == [0]


def test_it_is_not_tried_where_the_seed_also_draws_the_length(rig):
    assert rig.find("True", ladder=None, request={"prompt_tokens": {"min": 100, "max": 200}}).confirmed
    assert plain_probes(rig) == []
