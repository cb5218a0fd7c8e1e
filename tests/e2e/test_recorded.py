"""A recording is replayed with its times, from the requests in flight outward, and is posted without its text."""

import json
from pathlib import Path

import pytest

import harness
from tests.public.marks import Marks, for_posting
from tests.recording import FOLDER
from tests.support import NO_SAMPLE

TIMED = {"workload": {"replay": "timed.jsonl", "timed": True}, "ladder": None}


def write(*lines):
    """Write a timed replay. Each line is a time and a prompt, and perhaps more fields."""
    records = [
        {"url": "/v1/completions", "sent_at": at, "body": {"prompt": prompt, "max_tokens": 2}} | dict(*more)
        for at, prompt, *more in lines
    ]
    Path("timed.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return TIMED


def recorded(production, marks, *last):
    """Return the blocks that replay 200 private chats, and then these, which were in flight at a crash."""
    production.start()
    for _ in range(200):
        production.serve(marks.chat(), "/v1/chat/completions")
    for exchange in [production.begin(body, "/v1/chat/completions") for body in last]:
        exchange.answer(500)
    production.kill()
    Path("imported.yaml").write_text(harness.import_launch(FOLDER).yaml)
    return {
        "workload": {"replay": harness.load_scenario("imported.yaml").workload.replay, "timed": True},
        "ladder": None,
    }


def test_a_killer_in_flight_is_found_without_the_other_requests_and_posted_without_its_text(rig, production):
    marks = Marks(1)
    result = rig.run(
        "prompt > 600", **recorded(production, marks, marks.chat(), marks.chat("long " * 120), marks.chat())
    )
    shrunk = result.findings[0].shrunk
    assert (shrunk.lines, shrunk.of, shrunk.generated.fails_alike) == ([202], 203, True)
    assert result.boots <= 5  # or 4, if the others were answered before the crash
    assert len(rig.seen("request")) < 20
    marks.assert_none_in(for_posting(rig.out))
    assert rig.repro().returncode == 1


def test_a_crash_that_needs_the_real_text_says_so_and_posts_none(rig, production):
    marks = Marks(2)
    word = marks.weak("the word that kills")
    Path("word").write_text(word)
    fault = f"__import__('pathlib').Path({str(Path('word').absolute())!r}).read_text() in text"
    result = rig.run(fault, **recorded(production, marks, marks.chat(word + " ")))
    assert (result.findings[0].shrunk.lines, result.findings[0].shrunk.generated.fails_alike) == ([201], False)
    assert "It needs the recorded text" in harness.render(result)
    marks.assert_none_in(for_posting(rig.out))


def test_it_widens_only_as_far_as_the_crash_needs(rig):
    earlier = [(number, "long ago") for number in range(60)]
    lines = [(500, "arm"), (500.01, "other"), (500.02, "other"), (500.03, "fire", {"in_flight": True})]
    fault = "(text == 'arm' and env.update(ARMED='1')) or (text == 'fire' and 'ARMED' in env)"
    assert rig.find(fault, **write(*earlier, *lines)).shrunk.lines == [61, 64]
    assert len("long ago") not in {request["prompt"] for request in rig.seen("request")}


def test_a_replay_is_green_only_once_all_of_it_has_been_sent(rig):
    lines = [(number / 1000, "x" * number, {"in_flight": number == 20}) for number in range(1, 21)]
    assert rig.run(**write(*lines), repeats=1, checks=NO_SAMPLE).exit_status == 0
    prompts = [request["prompt"] for request in rig.seen("request")]
    assert (prompts[0], set(prompts)) == (20, set(range(1, 21)))


@pytest.mark.processes
def test_requests_overlap_as_they_did_and_do_so_in_the_script_too(rig):
    slow = {"body": {"prompt": "slow", "max_tokens": 40, "stream": True}, "in_flight": True}
    blocks = write((7, "slow", slow), (7.3, "second", {"in_flight": True}))
    finding = rig.find("in_flight == 2", env={"STANDIN_DECODE": "50"}, **blocks)
    assert (finding.shrunk.lines, finding.shrunk.generated.fails_alike, rig.repro().returncode) == ([1, 2], True, 1)
    first, second = rig.seen("request")[-2:]
    assert second["age"] - first["age"] > 0.1


@pytest.mark.processes
def test_a_client_hangs_up_as_it_did_and_does_so_in_the_script_too(rig):
    impatient = {"body": {"prompt": "a b", "max_tokens": 9, "stream": True}, "hung_up_after": 0.3}
    fault = {"when": "True", "do": "crash on a hang-up"}
    finding = rig.find(fault, env={"STANDIN_HANG_UP": "2"}, **write((0, "", impatient)))
    assert (finding.confirmed, finding.failure.symptom, rig.repro().returncode) == (True, "crash", 1)


def test_a_request_that_hangs_is_found_although_its_client_gave_up(rig):
    blocks = write((0, "stuck", {"hung_up_after": 0.1, "in_flight": True}))
    finding = rig.find({"when": "text == 'stuck'", "do": "never schedule"}, **blocks)
    assert (finding.failure.symptom, finding.confirmed) == ("hang", True)


@pytest.mark.processes
def test_a_reply_that_now_comes_before_the_hang_up_is_no_fix(rig):
    impatient = {"body": {"prompt": "a b", "max_tokens": 40, "stream": True}, "hung_up_after": 2}
    fault = {"when": "'FIX' not in env", "do": "crash on a hang-up"}
    rig.run(fault, env={"STANDIN_DECODE": "10"}, repeats=1, **write((0, "", impatient)))
    faster = {"env.STANDIN_DECODE": "80"}
    rulings = [harness.verify(rig.out, faster | fix).proofs[0].ruling for fix in ({}, {"env.FIX": 1})]
    assert (rulings, rig.repro(STANDIN_DECODE="80").returncode) == (["still-fails", "fixed"], 1)


def test_the_script_does_not_take_a_refusal_for_a_hang_up(rig):
    rig.run("prompt > 150", **write((0, "x" * 200, {"hung_up_after": 5})))
    assert rig.repro(STANDIN_FAULTS=json.dumps([{"when": "prompt > 150", "do": "reject"}])).returncode == 125


def test_generated_text_is_tried_again_with_a_reply_that_cannot_end_early(rig):
    finding = rig.find("max_tokens == 2 and (text == 'goes on' or body.get('ignore_eos'))", **write((0, "goes on")))
    assert (finding.shrunk.generated.fails_alike, finding.shrunk.generated.requests[0]["body"]["ignore_eos"]) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ((None, "b"), "`sent_at` beside its `body`"),
        (("2", "b"), "`sent_at` beside its `body`"),
        ((float("nan"), "b"), "`sent_at` beside its `body`"),
        ((0.5, "b"), "not before that of the line above"),
        ((90_000, "b"), "within a day"),
        ((2, "b", {"hung_up_after": "1s"}), "`hung_up_after`"),
    ],
)
def test_a_time_that_cannot_be_read_is_refused_by_its_line_before_a_boot(rig, second, cause):
    with pytest.raises(harness.UsageError, match=f"timed.jsonl:2: .*{cause}"):
        rig.run(**write((1, "a"), second))
    assert rig.seen("boot") == []


@pytest.mark.parametrize("workload", [{"concurrency": 2}, {"rate": 1}, {"duration": 1}, {"replay": None}])
def test_timed_goes_only_with_a_replay_and_no_other_pace(rig, workload):
    with pytest.raises(harness.ScenarioError, match="timed"):
        rig.run(workload=write((0, "a"))["workload"] | workload, ladder=None)


def test_a_run_without_a_ladder_speaks_of_none(rig):
    shown = []
    rig.run("prompt > 600", request={"prompt_tokens": 700}, ladder=None, options={"on_progress": shown.append})
    assert any("the request (as written, " in (each.line or "") for each in shown)
    assert "**Always fails (confirmed).**" in (rig.out / "report.md").read_text()
