"""Findings for the tables of the rulings."""

from harness.records.failure import Failure
from harness.records.result import Finding, ValueRow

DEVICE = Failure(symptom="crash", kind="illegal-memory-access", asynchronous=True)
RAISED = Failure(symptom="crash", kind="python-exception", exception="TypeError", function="sample")
SEARCH = {"variant": {}, "axis": "prompt_tokens"}


def row(value, passes=2, **fields):
    none = {"failures": 0, "other_failures": 0, "restarts": 0, "seconds": None, "note": ""}
    return ValueRow(value=value, rung=True, passes=passes, **none | fields)


def boundary(fails_at, failure=RAISED, **fields):
    edge = {"conclusion": "boundary", "passes_at": fails_at - 1, "fails_at": fails_at, "failure": failure}
    rates = dict.fromkeys(("failure_rate", "boot_rate"), {"failures": 2, "trials": 2})  # noqa: RUF024
    return Finding(**SEARCH, **edge, **rates, **{"known": True, "outcome": "regressed"} | fields)


def clean(*values, **fields):
    own = {"conclusion": "no-failure", "outcome": "as-expected", "tested": list(map(row, values))}
    return Finding(**SEARCH, **own | fields)
