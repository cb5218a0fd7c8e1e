"""Logs of real vLLM servers, one file in `real/` for each case.

A file has a header, a blank line, and then the whole log. The header's `#` lines say how the log was made. Its other
lines give the expected `kind`, `exception`, `function` and `message`, and a field that is left out must be empty.
The headers are model-labelled, from reading each log. Paths of the machine that ran vLLM are replaced by neutral ones.

To support a new crash, add its log here and a pattern to `harness/logs/kinds.py`.
"""

import io
from pathlib import Path

import pytest

import harness
from harness.records.failure import Failure

FIELDS = ("kind", "exception", "function", "message")
FILES = sorted(Path(__file__).with_name("real").iterdir())


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_cause_is_the_one_in_the_header(file):
    header, _, log = file.read_bytes().partition(b"\n\n")
    expected = dict(line.split(": ", 1) for line in header.decode().splitlines() if not line.startswith("#"))
    cause = harness.explain(io.BytesIO(log))
    assert {field: value for field in FIELDS if (value := getattr(cause, field))} == expected


@pytest.mark.parametrize(
    ("name", "in_step"),
    [
        ("short-draft-index-error", True),
        ("top-k-zero", True),
        ("http-500-from-a-live-engine", False),
        ("killed-worker", False),
    ],
)
def test_an_exception_in_the_step_is_known_by_the_engines_traceback_or_a_workers(name, in_step):
    cause = harness.explain(Path(__file__).with_name("real") / f"{name}.log")
    assert Failure(**dict(cause), symptom="crash").is_recoverable == in_step
