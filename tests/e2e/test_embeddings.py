"""Whole runs against a pooling server."""

import sys

import pytest

import harness
from tests.support import boundary

POOLING = {"max_model_len": 128, "args": {"runner": "pooling"}}
EMBEDDINGS = {"api": "embeddings"}
SEND_ONE = (
    "import sys, urllib.request as http; "
    "http.build_opener(http.ProxyHandler({})).open(sys.argv[1] + '/v1/embeddings', b'{\"input\": \"abc\"}')"
)


def test_the_rung_max_is_the_whole_length_and_the_repro_repeats_it(rig):
    finding = rig.find("prompt == 128", server=POOLING, request=EMBEDDINGS, ladder={"prompt_tokens": [120, "max"]})
    assert boundary(finding) == ("boundary", 127, 128, True)
    assert finding.matches == "128 prompt > 127 tokens, which is one less than max_model_len"
    first = rig.seen("request")[0]
    assert (first["path"], first["prompt"]) == ("/v1/embeddings", 120)
    assert first["body"].keys() == {"model", "cache_salt", "input"}
    done = rig.repro()
    assert done.returncode == 1, done.stdout + done.stderr
    assert rig.seen("request")[-1]["prompt"] == 128


def test_the_small_request_after_a_script_is_an_embedding(rig):
    script = [sys.executable, "-c", SEND_ONE, "{url}"]
    finding = rig.find(server=POOLING, workload={"script": script}, ladder={})
    assert finding.conclusion == "no-failure"
    assert [request["body"]["input"] for request in rig.seen("request")[:2]] == ["abc", "Hello"]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"request": EMBEDDINGS | {"max_tokens": 8}}, "takes no max_tokens"),
        ({"request": EMBEDDINGS | {"turns": 2}}, "takes no turns"),
        ({"request": EMBEDDINGS | {"extra_body": {"input": "a"}}}, "set this with request.prompt or prompt_tokens"),
        ({"request": EMBEDDINGS, "ladder": {"max_tokens": [1, 8]}}, "takes no max_tokens"),
        ({"request": EMBEDDINGS, "checks": {"degenerate": True}}, "the embeddings API has none"),
    ],
)
def test_settings_for_generated_text_are_refused(rig, blocks, message):
    with pytest.raises(harness.ScenarioError, match=message):
        rig.run(**blocks)
    assert rig.seen("boot") == []
