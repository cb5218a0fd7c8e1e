"""No log, however damaged, gives an error that is not crashladder's own, or takes quadratic time."""

import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

import harness
from harness.logs.resolved import resolved_settings
from harness.report.causes import explanation
from tests.logs.test_explain import CRASH, ILLEGAL, ROOT, explain, root
from tests.logs.test_real_logs import FILES

DIGITS = "9" * 5000
DUMP = "Dumping scheduler output: "
ENGINE = "Initializing a V1 LLM engine "
ODD_LINES = [
    f"{DUMP}req_id=a,prompt_token_ids_len={DIGITS},num_computed_tokens={DIGITS} num_scheduled_tokens={{a: {DIGITS}}}",
    f"{DUMP}scheduled_cached_reqs=req_ids=['a'],num_computed_tokens=[{DIGITS}],num_output_tokens=[{DIGITS}]",
    f"coredump: #0 0x1 _ZN{DIGITS[:50]}k",
    f"{ENGINE}(v{DIGITS[:90]}.1) 'cudagraph_capture_sizes': [{DIGITS}] num_spec_tokens={DIGITS}",
    f"GPU KV cache size: {DIGITS} tokens, Setting attention block size to {DIGITS}",
    json.dumps({"message": "KeyError: \ud83d", "processName": "\ud83d", "level": [None]}),
    '{"log": "KeyError: 1", "pid": ' + DIGITS + "}",
    '{"log": ' + "[" * 900 + '"KeyError: 1"' + "]" * 900 + "}",
]
LOGS = [file.read_bytes()[-6000:] for file in FILES]
PIECES = st.binary(max_size=8) | st.sampled_from([f"\n{line}\n".encode() for line in ODD_LINES] + [DIGITS.encode()])


@pytest.mark.parametrize("line", ODD_LINES, ids=range(len(ODD_LINES)))
def test_an_odd_line_hides_no_fault_and_gives_no_number(tmp_path, line):
    cause = explain(f"{line}\n{ILLEGAL}\n")
    assert (json.loads(cause.model_dump_json())["kind"], cause.scheduled) == ("illegal-memory-access", ())
    assert explain(line).model_dump_json()
    (log := tmp_path / "server.log").write_text(line)
    assert resolved_settings(log).keys() <= {"model_runner"}


@given(st.sampled_from(LOGS), st.lists(st.tuples(st.integers(0, 6000), st.integers(0, 300), PIECES), max_size=6))
def test_a_mutated_log_is_explained_or_refused(log, edits):
    for start, length, piece in edits:
        log = log[:start] + piece + log[start + length :]
    with suppress(harness.UsageError):
        cause = harness.explain(io.BytesIO(log))
        assert cause.kind in explanation(cause)
        assert harness.Failure.model_validate_json(cause.model_dump_json()[:-1] + ', "symptom": "crash"}').signature


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        (DUMP + "num_scheduled_tokens={", "a"),
        (DUMP, "req_id=a,prompt_token_ids_len=1 "),
        (DUMP + "scheduled_cached_reqs=", "num_computed_tokens=[1"),
        ('  File "', "vllm/"),
        ("fault ", "kernel, "),
        ("fault ", ENGINE),
    ],
)
def test_a_line_that_would_take_hours_in_quadratic_time_is_read(tmp_path, start, unit):
    line = start + unit * (900_000 // len(unit)) + '", line 1, in f\n'
    assert root(line + CRASH) == ROOT
    (log := tmp_path / "server.log").write_text(line)
    assert resolved_settings(log) == {}
