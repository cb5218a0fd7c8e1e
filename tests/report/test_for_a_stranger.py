"""`report.md` can be posted unedited: it is short, and its commands run as pasted."""

import json
import re
from pathlib import Path

import pytest

import harness
from harness.records.failure import Failure
from harness.report import excerpt
from tests.support import AT_120, DRAFT, ROOT, commands_in, paste, pasted_launch, until

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
REQUESTS = {
    "random ids": {"request": {"prompt_tokens": 300}},
    "a few ids": {"request": {"prompt_tokens": 20}},
    "prose": {"request": {"prompt_tokens": 300, "text": "natural"}},
    "a file's text": {"request": {"prompt_tokens": 300, "text": "book.txt"}},
    "a needle": {"request": {"prompt_tokens": 300, "max_tokens": 24}, "checks": {"needle": True}},
    "a shared prefix": {"request": {"prompt_tokens": 300, "shared_prefix": 100}},
    "a shared start of a file": {"request": {"prompt_tokens": 300, "shared_prefix": 100, "text": "book.txt"}},
    "a drawn length": {"request": {"prompt_tokens": {"min": 100, "max": 300}}},
    "generated chat": {"request": {"prompt_tokens": 300, "api": "chat"}},
    "tools": {
        "request": {"messages": [{"role": "user", "content": "it's $HOME\n`é`"}], "extra_body": {"tools": [TOOL]}}
    },
    "a literal prompt": {"request": {"prompt": "Once", "stream": False}},
    "embeddings": {"request": {"prompt_tokens": 300, "api": "embeddings"}},
    "a shrunk replay": {"workload": {"replay": "captured.jsonl"}},
}


def in_view(report):
    return re.sub(r"(?s)<details>.*?</details>", "a fold", report)


def content(request):
    body = {name: value for name, value in request["body"].items() if name not in {"cache_salt", "model"}}
    return [request[name] for name in ("path", "prompt", "head", "tail")], body


@pytest.mark.parametrize("kind", REQUESTS)
def test_the_pasted_commands_and_the_script_send_the_request_that_failed(rig, kind):
    Path("book.txt").write_text("Call me a tide. " * 9)
    Path("captured.jsonl").write_text("".join(json.dumps({"prompt": word}) + "\n" for word in ("a", "kill")))
    rig.run("text != 'a'", ladder=None, **REQUESTS[kind])
    report, failed = (rig.out / "report.md").read_text(), list(map(content, rig.seen("request")))
    # Only the server's tokenizer can make a prompt of a private file, so that command is long, and is folded.
    is_folded = REQUESTS[kind].get("request", {}).get("text") == "book.txt"
    launch, request = commands_in(report.replace("<details>", "", is_folded))
    with pasted_launch(launch, Path("pasted.log")):
        before = len(rig.seen("request"))
        assert "EngineCore encountered an issue" in paste(request + ":")
    (sent,) = map(content, rig.seen("request")[before:])
    assert sent in failed
    assert (rig.repro().returncode, content(rig.seen("request")[-1])) == (1, sent)
    assert len(in_view(report).splitlines()) <= 80


@pytest.mark.parametrize(
    ("action", "blocks"),
    [
        ("forget", {"checks": {"needle": True}, "request": {"api": "chat"}}),
        ("babble", {"checks": {"degenerate": True}}),
        ("go blank", {"checks": {"degenerate": True}}),
    ],
)
def test_the_script_judges_the_output(rig, action, blocks):
    rig.run(
        {"when": "prompt >= 301 and 'FIX' not in env", "do": action}, ladder={"prompt_tokens": [300, 301]}, **blocks
    )
    assert (rig.repro().returncode, rig.repro(FIX="1").returncode) == (1, 0)


@pytest.mark.parametrize("prompt", [{"prompt": "Once"}, {"prompt_tokens": 100}])
def test_the_pasted_command_and_the_script_hang_up(rig, prompt):
    fault = {"when": "max_tokens > 1", "do": "crash on a hang-up"}
    rig.run(fault, request={"hang_up_after": 2, **prompt}, env={"STANDIN_DECODE": "50"}, ladder=None)
    launch, request = commands_in((rig.out / "report.md").read_text())
    with pasted_launch(launch, log := Path("pasted.log")):
        paste(request)
        until(lambda: "IndexError" in log.read_text())
    assert rig.repro().returncode == 1


def test_the_title_has_the_options_and_the_table_only_what_differs(rig):
    request = {"temperature": 0.8, "extra_body": {"top_k": 5}}
    report = in_view(harness.render(rig.run("prompt >= 120", server=DRAFT, request=request, ladder=AT_120)))
    assert report.splitlines()[0].endswith("(`model`, `dflash`, `temperature=0.8`, `top_k=5`)")
    _, _, *rows = (line.split("|")[1:-1] for line in report.splitlines() if line.startswith("|"))
    assert all(len({cell.strip() for cell in column}) > 1 for column in zip(*rows, strict=True))
    assert re.findall(r"\b(?:probe|rung|ladder|finding|scenario|journal)s?\b", report) == []


@pytest.mark.parametrize("start", ["VLLM", "MY"])
def test_a_long_launch_and_many_values_still_fit_in_80_lines(rig, start):
    env = {f"{start}_SETTING_{n}": "x" * 70 for n in range(60)}
    result = rig.run("prompt % 2", env=env, ladder={"prompt_tokens": list(range(100, 116))})
    assert len(in_view(harness.render(result)).splitlines()) <= 80


def test_a_load_is_described_and_comes_with_its_script(rig):
    report = harness.render(rig.run("n == 3", ladder=None, workload={"requests": 4, "concurrency": 2}))
    assert "sent 4 requests to `/v1/completions`, 2 at a time" in report
    assert "`repro.sh` sends exactly that" in report


@pytest.mark.parametrize(
    ("log", "frames"),
    [
        ("short-draft-index-error", ["spec_decode/dflash/speculator.py", "in forward_static"]),
        ("top-k-too-large", ["rejection_sampler.py", "in apply_top_k_only"]),
    ],
)
def test_the_excerpt_keeps_the_frame_of_the_feature(log, frames):
    failure = Failure(**dict(harness.explain(ROOT / "tests/logs/real" / f"{log}.log")), symptom="crash")
    lines = excerpt.short_traceback(failure, 4)
    assert ([frame for frame in frames if frame not in "\n".join(lines)], len(lines) <= 14) == ([], True)
    assert lines[-1].startswith(failure.exception)


def test_a_hang_up_is_named_and_is_no_full_answer(rig):
    fault = {"when": "prompt >= 1", "do": "crash on a hang-up"}
    result = rig.run(fault, env={"STANDIN_HANG_UP": "2"}, request={"hang_up_after": 2}, ladder=None)
    report = in_view(harness.render(result))
    assert "client hang-up after 2 tokens" in report.splitlines()[0]
    assert ("in full" in report, "The client hangs up" in report, "Result: FAILS" in report) == (False, True, False)


def test_without_a_failure_the_values_are_named(rig):
    report = harness.render(rig.run(ladder={"prompt_tokens": [100, 200]}, repeats=5))
    assert "tried: 100, 200. The same for each. Passed: 5;" in report
    assert "Failed: 0" not in report
