"""Whole runs against the stand-in, through the Python API."""

import csv
import json

import pytest

import harness
from tests.support import AT_120, DRAFT, NO_SAMPLE, boundary, journal

K_LADDER = {"num_speculative_tokens": [1, 8]}


@pytest.mark.processes
def test_a_length_is_bisected_and_confirmed_on_a_fresh_server(rig):
    result = rig.run("prompt >= 113")
    (finding,) = result.findings
    assert boundary(finding) == ("boundary", 112, 113, True)
    failure = finding.failure
    assert (failure.symptom, failure.kind, failure.exception) == ("crash", "python-exception", "IndexError")
    assert (failure.function, failure.message) == ("forward_static", "index out of range in self")
    assert result.exit_status == 1

    requests = rig.seen("request")
    assert (requests[-1]["prompt"], requests[-1]["n"]) == (113, 1)
    assert result.probes == len(requests), "every generation request is in the journal"
    assert result.boots == len(rig.seen("boot")) <= 1 + sum(request["prompt"] >= 113 for request in requests)


def test_the_run_folder_has_every_file_and_renders_again(rig):
    result = rig.run("prompt >= 120", ladder=AT_120)
    saved = json.loads((rig.out / "result.json").read_text())
    assert (saved["format"], saved["scenario"], saved["boots"]) == (1, "planted", result.boots)
    assert saved["findings"][0]["failure_rate"] == {"failures": 2, "trials": 2}
    rows = list(csv.DictReader((rig.out / "probes.csv").open()))
    assert [int(row["value"]) for row in rows] == [request["prompt"] for request in rig.seen("request")]
    report = (rig.out / "report.md").read_text()
    assert "119 passes and 120 fails (confirmed)" in report.splitlines()[2]
    assert "IndexError" in (rig.out / "logs" / "boot-1" / "server.log").read_text()
    assert harness.render(harness.load_result(rig.out)) == report
    assert harness.load_scenario(rig.out / "scenario.yaml") == harness.load_scenario(rig.file)


@pytest.mark.processes
def test_k_is_bisected_with_one_boot_for_each_value_and_a_second_for_each_side(rig):
    finding = rig.find("k >= 6", server=DRAFT, ladder=K_LADDER)
    assert boundary(finding) == ("boundary", 5, 6, True)
    booted = [json.loads(boot["argv"][2])["num_speculative_tokens"] for boot in rig.seen("boot")]
    assert sorted(booted) == sorted([*set(booted), 5, 6])
    caches = {k: boot["env"]["VLLM_CACHE_ROOT"] for k, boot in zip(booted, rig.seen("boot"), strict=True)}
    assert len(set(caches.values())) == len(caches) == len({b["env"]["VLLM_CACHE_ROOT"] for b in rig.seen("boot")})


def test_k_of_0_means_no_speculation(rig):
    finding = rig.find("k >= 1", server=DRAFT, ladder={"num_speculative_tokens": [0, 1]})
    assert boundary(finding) == ("boundary", 0, 1, True)
    assert ["--speculative-config" in boot["argv"] for boot in rig.seen("boot")[:2]] == [True, False]


def test_a_healthy_server_is_booted_once_and_every_rung_is_repeated(rig):
    result = rig.run(ladder={"prompt_tokens": [10, 20, 30]}, repeats=3)
    assert (result.findings[0].conclusion, result.boots, result.exit_status) == ("no-failure", 1, 0)
    assert all(row.passes >= 3 for row in result.findings[0].tested)
    assert result.findings[0].resolved["prefix_caching"] is True
    assert "63% of the time could have been missed" in harness.render(result)


def test_a_live_server_is_shared_between_variants_that_differ_only_in_the_request(rig):
    result = rig.run(matrix={"max_tokens": [1, 2]})
    assert [finding.variant for finding in result.findings] == [{"max_tokens": 1}, {"max_tokens": 2}]
    assert result.boots == 1


def test_an_axis_of_words_goes_in_its_written_order(rig):
    finding = rig.find("flags['backend'] == 'b'", ladder={"server.args.backend": ["c", "a", "b"]})
    assert boundary(finding) == ("boundary", "a", "b", True)


def test_without_a_ladder_the_one_point_is_tried(rig):
    finding = rig.find("True", ladder=None, request={"messages": [{"role": "user", "content": "Hello"}]})
    assert (*boundary(finding), finding.axis) == ("always-fails", None, None, True, None)
    assert rig.seen("request")[0]["body"]["messages"] == [{"role": "user", "content": "Hello"}]


def test_no_two_probes_can_share_a_cached_prefix(rig):
    assert rig.find("cached", repeats=4, checks=NO_SAMPLE).conclusion == "no-failure"
    requests = rig.seen("request")
    assert len({request["body"]["cache_salt"] for request in requests}) == len(requests)
    assert len({tuple(request["head"]) for request in requests}) == len(requests)


def test_requests_generate_every_token_and_may_leave_sampling_to_the_server(rig):
    rig.run(request={"temperature": None, "max_tokens": 7})
    body = rig.seen("request")[0]["body"]
    assert (body["ignore_eos"], body["max_tokens"], "temperature" in body) == (True, 7, False)


def test_a_workload_is_sent_concurrently(rig):
    result = rig.run(
        ladder=None, workload={"requests": 6, "concurrency": 3}, env={"STANDIN_GATHER": "3"}, checks=NO_SAMPLE
    )
    assert len(rig.seen("request")) == 6 * result.probes
    assert max(request["in_flight"] for request in rig.seen("request")) >= 3


def test_a_400_is_never_a_crash(rig):
    result = rig.run(ladder={"prompt_tokens": [100, 9000]})
    finding = result.findings[0]
    assert (finding.conclusion, finding.untested, result.exit_status, result.boots) == ("no-failure", [9000], 0, 1)
    assert "maximum context length" in harness.render(result)


def test_a_rung_that_is_too_long_does_not_hide_what_lies_below_it(rig):
    finding = rig.find("prompt >= 128", server={"max_model_len": 194}, ladder={"prompt_tokens": [126, 9000]})
    assert boundary(finding) == ("boundary", 127, 128, True)


def test_where_every_rung_is_rejected_nothing_is_concluded(rig):
    result = rig.run(ladder={"prompt_tokens": [9000, 9500]})
    assert (result.findings[0].conclusion, result.exit_status) == ("inconclusive", 125)
    assert "maximum context length" in result.findings[0].reason


def test_output_that_was_silently_shortened_is_no_pass(rig):
    finding = rig.find(ladder={"prompt_tokens": [100, 8190]}, env={"STANDIN_SHORTEN": "1"})
    assert finding.untested == [8190]
    assert finding.tested[-1].note == "2 of 64 tokens were generated"


@pytest.mark.parametrize(("rungs", "lowest"), [([100, "max"], 100), (["max"], 936)])
def test_the_rung_max_is_the_longest_that_the_server_takes(rig, rungs, lowest):
    finding = rig.find(server={"max_model_len": 1000}, ladder={"prompt_tokens": rungs})
    assert (finding.conclusion, finding.tested[0].value, finding.tested[-1].value) == ("no-failure", lowest, 936)


def test_a_refusal_is_stepped_around_unless_it_is_looked_for(rig):
    refusal = {"when": "k in (4, 5)", "do": "die at boot", "log": "refusal"}
    finding = rig.find(refusal, "k >= 5", server=DRAFT, ladder=K_LADDER)
    assert (*boundary(finding), finding.untested, finding.gap) == ("boundary", 3, 6, True, [4, 5], True)
    assert finding.other_failures == []


def test_a_refusal_that_is_looked_for_is_a_failure_at_boot(rig):
    refusal = {"when": "k >= 3", "do": "die at boot", "log": "refusal"}
    finding = rig.find(refusal, server=DRAFT, ladder=K_LADDER, look_for={"kind": "config-error"})
    assert boundary(finding) == ("boundary", 2, 3, True)
    assert (finding.failure.symptom, finding.failure.message) == ("boot", "this configuration is not supported")


@pytest.mark.parametrize(
    ("log", "conclusion", "status", "boots"), [("refusal", "inconclusive", 125, 1), ("memory", "always-fails", 1, 2)]
)
def test_a_server_that_never_starts_is_not_booted_for_every_rung(rig, log, conclusion, status, boots):
    result = rig.run({"when": "True", "do": "die at boot", "log": log}, ladder={"prompt_tokens": [1, 2, 3, 4]})
    assert (result.findings[0].conclusion, result.exit_status, result.boots) == (conclusion, status, boots)


def test_a_slow_boot_is_not_blamed_on_vllm(rig):
    result = rig.run({"when": "True", "do": "never serve"}, timeouts={"boot": 1})
    assert result.exit_status == 125
    assert "timeouts.boot" in result.findings[0].reason


def test_a_rung_whose_boot_timed_out_is_no_success(rig):
    result = rig.run({"when": "k == 8", "do": "never serve"}, server=DRAFT, ladder=K_LADDER, timeouts={"boot": 4})
    assert (result.findings[0].conclusion, result.findings[0].untested, result.exit_status) == (
        "inconclusive",
        [8],
        125,
    )


def test_two_failures_are_both_reported_and_never_share_a_bracket(rig):
    finding = rig.find({"when": "prompt >= 118", "log": "memory"}, {"when": "prompt >= 104", "log": "illegal"})
    assert (*boundary(finding), finding.failure.kind) == ("boundary", 103, 104, True, "illegal-memory-access")
    assert finding.failure.asynchronous
    assert [(other.kind, other.values) for other in finding.other_failures] == [("out-of-memory", [120])]


def test_another_failure_does_not_pass_for_the_one_looked_for(rig):
    result = rig.run(
        {"when": "prompt >= 120", "log": "memory"}, look_for={"kind": "illegal-memory-access"}, ladder=AT_120
    )
    finding = result.findings[0]
    assert (finding.conclusion, finding.failure, result.exit_status) == ("inconclusive", None, 1)
    assert finding.other_failures[0].kind == "out-of-memory"


def test_a_failure_that_needs_earlier_requests_is_cumulative(rig):
    finding = rig.find("n == 5", ladder=None, repeats=8)
    assert (finding.conclusion, finding.confirmed, len(finding.history)) == ("cumulative", True, 5)


def test_a_scan_finds_a_period(rig):
    finding = rig.find("prompt % 8 == 5", scan=True)
    assert (finding.conclusion, finding.period) == ("scattered", 8)
    assert finding.failing_ranges == [(101, 101), (109, 109), (117, 117)]


@pytest.mark.parametrize(
    ("expect", "status"),
    [
        ({"conclusion": "boundary", "fails_at": {"min": 110, "max": 120}, "failure": {"exception": "IndexError"}}, 0),
        ({"fails_at": 119}, 1),
        ({"conclusion": "no-failure"}, 1),
    ],
)
def test_with_expect_the_status_says_whether_it_was_met(rig, expect, status):
    assert rig.run("prompt >= 120", expect=expect, ladder=AT_120).exit_status == status


def test_a_crash_that_no_expectation_accounts_for_is_status_1(rig):
    expect = [{"variant": {"max_tokens": 1}, "conclusion": "no-failure"}]
    assert rig.run("max_tokens == 2", ladder=None, matrix={"max_tokens": [1, 2]}, expect=expect).exit_status == 1


def test_a_crash_in_a_run_cut_short_breaks_an_expectation(rig):
    assert rig.run("prompt >= 110", expect={"conclusion": "no-failure"}, options={"max_boots": 1}).exit_status == 1


def test_a_range_claims_only_the_values_that_were_tried(rig):
    result = rig.run("102 <= prompt <= 118", ladder={"prompt_tokens": [101, 102, 119]})
    assert result.findings[0].failing_ranges == [(102, 118)]
    assert "values tried from 102 to 118" in harness.render(result)


def test_an_expectation_is_never_met_by_a_run_that_could_not_test(rig):
    result = rig.run(server={"command": ["no-such-program"]}, expect={"conclusion": "no-failure"})
    assert (result.exit_status, result.boots) == (125, 0)
    assert "no-such-program was not found" in result.findings[0].reason


def test_the_process_runtime_says_what_it_ignores_and_refuses_to_vary_it(rig):
    options = {"runtime": "process"}
    assert rig.run(server={"image": "a"}, options=options).notes[0] == "the process runtime ignores server.image"
    with pytest.raises(harness.UsageError, match="image cannot be varied"):
        rig.run(ladder={"image": ["a", "b"]}, options=options)


@pytest.mark.processes
def test_servers_bind_to_loopback_and_report_nothing_home(rig):
    rig.run(env={"VLLM_NO_USAGE_STATS": "0"})
    boot = rig.seen("boot")[0]
    assert boot["argv"][-4:-1] == ["--host", "127.0.0.1", "--port"]
    assert boot["env"]["VLLM_NO_USAGE_STATS"] == "1"


def test_each_probe_is_on_disk_before_its_outcome(rig):
    rig.run(checks=NO_SAMPLE)
    order = [event["event"] for event in journal(rig.out) if event["event"] in {"probe", "outcome"}]
    assert order == ["probe", "outcome"] * len(rig.seen("request"))


def test_progress_gives_the_bracket_and_what_is_to_come(rig):
    shown = []
    rig.run("prompt >= 110", options={"on_progress": shown.append})
    booting = next(progress for progress in shown if progress.line == "boot 2: booting")
    assert (booting.bracket, booting.boots) == ("100 passes, 120 fails", 2)
    assert booting.boots_left >= 1
    assert booting.seconds_left > 0


def test_a_value_that_has_killed_outright_gets_credit_for_its_passes(rig):
    finding = rig.find("prompt >= 101 and n > 1", ladder={"prompt_tokens": [100, 101]})
    assert (finding.conclusion, finding.answered_first) == ("cumulative", False)
