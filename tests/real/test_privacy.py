"""Real vLLM logs a replay of private chats and dies of one, and nothing private is posted."""

import json
from pathlib import Path

import pytest

import harness
from harness.scenario import examples
from tests.public.marks import Marks, for_posting
from tests.support import repro

LOGGING = {"args.enable-log-requests": True, "args.enable-log-outputs": True, "env.VLLM_LOGGING_LEVEL": "DEBUG"}


@pytest.mark.long
def test_no_chat_and_no_secret_is_posted_from_a_server_that_logs_requests(cpu):
    marks = Marks(0)
    chats = [marks.chat("long " * 110 * (line == 8)) | {"temperature": 0} for line in range(1, 11)]
    Path("chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    hidden = {"API_KEY": marks.weak("api-key"), "OWNER": marks.weak("a plugin's key"), "TEAM": marks.weak("a variable")}
    given = {"args.api-key": hidden["API_KEY"], "args.additional-config": {"owner": hidden["OWNER"]}}
    given |= {"env.TEAM": hidden["TEAM"], "prompt_tokens": 1, "replay": "chats.jsonl"}
    result = harness.run(harness.load_scenario(examples.find("cpu-short-draft"), LOGGING | given), out="run")
    (finding,) = result.findings
    assert (finding.shrunk.lines, finding.shrunk.generated.fails_alike) == ([8], True)
    logged = {place for place, _ in marks.found_in({"log": Path("run/logs/boot-1/server.log").read_text()})}
    assert {"a chat", "a telephone", "a system prompt", "a request's id", "a plugin's key"} <= logged

    outputs = for_posting("run")
    marks.assert_none_in(outputs)
    assert "IndexError: index out of range in self" in outputs["report.md"]
    Path("chats.jsonl").unlink()
    Path("run/shrunk.jsonl").unlink()
    done = repro("run", TMPDIR="/tmp", **dict.fromkeys(hidden, "the-readers-own"))
    assert done.returncode == 1, done.stdout + done.stderr
