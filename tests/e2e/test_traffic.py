"""Requests and workloads: each shape of fault is planted in the stand-in, and must be found."""

import asyncio
import sys
from pathlib import Path

import pytest

import harness
from tests.support import boundary, until


def test_a_fault_is_bisected_by_concurrency_and_the_report_says_what_was_in_flight(rig):
    # repro.sh keeps no journal. It sends five requests twice, and then six.
    gather = f"(5 if n <= 10 else 6) if 'REPRO' in env else probed('{rig.out}/journal.jsonl')"
    result = rig.run("in_flight >= 6", ladder={"concurrency": [4, 8]}, env={"STANDIN_GATHER": gather})
    (finding,) = result.findings
    assert boundary(finding) == ("boundary", 5, 6, True)
    assert (finding.failure.sent, finding.failure.at_once) == (6, 6)
    assert "with 6 in flight: " in harness.render(result)
    assert rig.repro(REPRO="1").stdout.endswith("Reproduced.\n")


def test_a_fault_is_bisected_by_request_count_and_stops_the_load_at_once(rig):
    result = rig.run("n == int(env.get('AT', 21))", ladder={"requests": [1, 100]})
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", 20, 21, True, 6)
    assert max(request["n"] for request in rig.seen("request")) == 21
    done = rig.repro()
    assert (done.returncode, "requests 20: served" in done.stdout) == (1, True)
    assert harness.verify(rig.out, {"env.AT": 60}).proofs[0].ruling == "boundary-moved"


def test_a_fault_on_a_cache_hit_is_bisected_by_the_length_of_the_second_step(rig):
    steps = [{"prompt_tokens": 40}, {"idle": "10ms"}, {}]
    blocks = {
        "request": {"shared_prefix": 32},
        "workload": {"steps": steps},
        "matrix": {"prefix_caching": [True, False]},
    }
    cached, uncached = rig.run(
        "cached and prompt >= 119", ladder={"workload.steps.2.prompt_tokens": [118, 120]}, **blocks
    ).findings
    assert (boundary(cached), uncached.conclusion) == (("boundary", 118, 119, True), "no-failure")
    assert cached.tested[0].measures.cache_hit_tokens > 0
    assert not any(request["cached"] for request in rig.seen("request") if request["prompt"] == 40), (
        "each probe is cold"
    )
    assert rig.repro().returncode == 1


def test_a_prefix_that_never_hits_the_cache_does_not_count(rig):
    finding = rig.find(request={"shared_prefix": 8}, workload={"requests": 3}, ladder=None)
    assert finding.conclusion == "inconclusive"
    assert "not seen to hit the prefix cache" in finding.reason


def test_a_fault_at_one_exact_length_is_found_among_background_requests(rig):
    mix = [{"prompt_tokens": 10, "concurrency": 2, "max_tokens": 40}, {"idle": "50ms", "max_tokens": 2}]
    finding = rig.find(
        "prompt == 102 and in_flight > 1",
        workload={"mix": mix},
        env={"STANDIN_GATHER": "3"},
        ladder={"prompt_tokens": [100, 104]},
        scan=True,
    )
    assert (finding.conclusion, finding.failing_ranges) == ("scattered", [(102, 102)])
    # The engine's death ends all three requests, in any order.
    in_flight = {(each.request, each.prompt_tokens) for each in finding.failure.in_flight}
    assert in_flight == {("0:0", 10), ("0:1", 10), ("1:0", 102)}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("text", ["synthetic", "natural", "./book.txt"])
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_prompt_has_its_exact_length_and_is_the_same_for_the_same_seed(rig, api, text, stream):
    Path("book.txt").write_text('Call me "Ishmael".\nÉté, 夏.\n' * 3)
    request = {"api": api, "text": text, "stream": stream, "ask": "Go on.", "extra_body": {"top_p": 0.5}}
    finding = rig.find("prompt == 333", request=request, ladder={"prompt_tokens": [332, 333]}, repeats=1)
    assert boundary(finding) == ("boundary", 332, 333, True)
    assert rig.repro().returncode == 1
    _, first, again = (each for each in rig.seen("request") if each["prompt"] == 333)
    assert (first["head"], first["body"].get("messages")) == (again["head"], again["body"].get("messages"))
    assert (first["body"]["top_p"], first["body"].get("stream", False)) == (0.5, stream)
    if api == "chat":
        content = first["body"]["messages"][0]["content"]
        assert (content.endswith("\n\nGo on."), content.startswith("Call me")) == (True, "book" in text)


def test_a_field_of_the_body_is_an_axis_and_structured_output_may_end_by_itself(rig):
    request = {"extra_body": {"response_format": {"type": "json_object"}}}
    finding = rig.find("body['logprobs'] > 3", request=request, ladder={"extra_body.logprobs": [3, 5]})
    assert boundary(finding) == ("boundary", 3, 4, True)
    assert rig.seen("request")[0]["body"]["ignore_eos"] is False


def test_a_conversation_grows_by_its_replies(rig):
    finding = rig.find("len(body['messages']) >= 7", ladder={"turns": [3, 4]}, request={"max_tokens": 9})
    assert boundary(finding) == ("boundary", 3, 4, True)
    assert finding.failure.in_flight[0].request == "0, turn 4"
    assert rig.seen("request")[-1]["body"]["messages"][1] == {"role": "assistant", "content": "No idea. "}


def test_a_client_hangs_up_in_mid_stream(rig):
    fault = {"when": "prompt >= 101", "do": "crash on a hang-up"}
    blocks = {"request": {"hang_up_after": 2}, "ladder": {"prompt_tokens": [100, 101]}}
    finding = rig.find(fault, env={"STANDIN_HANG_UP": "2"}, **blocks)
    assert boundary(finding) == ("boundary", 100, 101, True)
    assert len(rig.seen("hung up")) == len(rig.seen("request"))


def test_a_rate_does_not_wait_for_replies(rig):
    steps = [{"requests": 3, "rate": 40}, {"duration": 0.1, "rate": 40}]
    env = {"STANDIN_GATHER": "3 if n <= 3 else 1"}
    assert rig.find(workload={"steps": steps}, env=env, ladder=None, repeats=1).conclusion == "no-failure"
    assert [request["in_flight"] for request in rig.seen("request")[:3]] == [3, 3, 3]


def test_idle_time_is_no_hang(rig, clock, monkeypatch):
    async def sleep(seconds, really=asyncio.sleep):
        if seconds != 1000:
            return await really(seconds)
        clock.skip(seconds)
        looks = len(rig.seen("look"))
        return until(lambda: len(rig.seen("look")) >= looks + 2)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    result = rig.run(workload={"steps": [{}, {"idle": 1000, "requests": 1}]}, ladder=None, repeats=1)
    assert (result.findings[0].conclusion, result.probe_log[0].seconds >= 1000) == ("no-failure", True)


SCRIPT = """
import json, os, sys, urllib.request
body = {"model": os.environ["CRASHLADDER_MODEL"], "prompt": "x" * int(sys.argv[2])}
urllib.request.urlopen(sys.argv[1] + "/v1/completions", json.dumps(body).encode()).read()
"""


def script(first=""):
    Path("theirs.py").write_text(first + SCRIPT)
    return {"script": [sys.executable, "theirs.py", "{url}", "{prompt_tokens}"]}


def test_the_reporters_own_script_is_bisected(rig):
    assert boundary(rig.find("prompt >= 120", workload=script(), ladder={"prompt_tokens": [119, 120]})) == (
        "boundary",
        119,
        120,
        True,
    )
    assert rig.repro().returncode == 1
    Path("theirs.py").write_text("pass")
    with pytest.raises(harness.UsageError, match="has been edited"):
        harness.verify(rig.out)


@pytest.mark.parametrize(
    ("code", "checks", "conclusion"),
    [("pass", {}, "inconclusive"), ("exit(3)", {}, "inconclusive"), ("exit(3)", {"script": True}, "always-fails")],
)
def test_a_script_that_fails_or_sends_nothing_blames_nobody_unless_asked(rig, code, checks, conclusion):
    assert (
        rig.find(workload={"script": [sys.executable, "-c", code]}, checks=checks, ladder=None).conclusion == conclusion
    )


# Lets 100 s pass in silence, and goes on once a condition holds.
SILENCE = """
import time
from pathlib import Path
with open("clock", "a") as clock:
    clock.write("." * 1000)
while not {}:
    time.sleep(0.02)
"""


def test_a_slow_script_is_no_hang_but_a_stuck_engine_under_it_is(rig, clock, tmp_path):
    quick = {"ladder": None, "repeats": 1, "timeouts": {"stall": 30}}
    until_tried = SILENCE.format("""'"request"' in Path("record.jsonl").read_text()""")
    assert rig.find(workload=script(first=until_tried), **quick).conclusion == "no-failure"
    assert rig.seen("request")[0]["tail"] == "Hello"
    rig.out = tmp_path / "stuck"
    assert rig.find({"when": "True", "do": "hang"}, workload=script(), **quick).failure.symptom == "hang"


def test_a_script_that_ends_while_the_stacks_are_read_is_no_hang(rig, clock, monkeypatch):
    def stacks(instance):
        Path("read").touch()
        until(lambda: len(rig.seen("request")) >= 2)  # the script's own, and the one that follows every script
        return ""

    monkeypatch.setattr("harness.runtime.process.ServerProcess.stacks", stacks)
    workload = {"steps": [script(first=SILENCE.format('Path("read").exists()')), {"idle": 0.5, "requests": 1}]}
    finding = rig.find(workload=workload, ladder=None, repeats=1, timeouts={"stall": 30})
    assert (finding.conclusion, len(rig.seen("boot"))) == ("no-failure", 1)


def test_a_hang_under_load_is_noticed_after_one_prompts_time(rig):
    blocks = {
        "workload": {"concurrency": 100},
        "request": {"prompt_tokens": 400},
        "ladder": None,
        "timeouts": {"stall": 1},
    }
    finding = rig.find({"when": "True", "do": "hang"}, **blocks, options={"max_boots": 1, "max_time": 100})
    assert finding.failure.symptom == "hang"
