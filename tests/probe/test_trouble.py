"""Which error replies are the server declining a request, and which are its failure."""

import json

import pytest

from harness.standalone.replayer.replay import ERROR, REJECTED, refusal


@pytest.mark.parametrize(
    ("status", "message", "ending"),
    [
        (503, "The engine is currently busy and cannot accept new requests.", REJECTED),
        (503, "The engine has reached its prefill token backlog limit.", REJECTED),
        (429, "Too many requests", REJECTED),
        (503, "The engine has faulted and cannot accept new requests.", ERROR),
        (503, "", ERROR),
        (500, "The engine is currently busy and cannot accept new requests.", ERROR),
    ],
)
def test_a_full_queue_is_no_failure(status, message, ending):
    unparsed = json.dumps({"error": {"message": message, "code": status}})  # as repro.sh has it
    assert {refusal(status, body, "HTTP").ending for body in ({"message": message}, unparsed)} == {ending}
