"""When a hunt's failure counts as one that an earlier night met."""

import pytest

from harness.probe.failure import Failure
from harness.records.hunt import Find, Span, Trigger
from harness.workflows.hunt.triage import is_known

DEVICE = Failure(symptom="crash", kind="illegal-memory-access", asynchronous=True)
RAISED = Failure(symptom="crash", kind="python-exception", exception="TypeError", function="sample")


def find(failure, length=None, options=()):
    trigger = length and Trigger(options=[list(options)], sizes={"prompt_tokens": length})
    met = {"number": 1, "variant": {}, "boot": 1, "requests": 1, "probing_seconds": 0, "traffic": {}}
    return Find(**met, failure=failure, trigger=trigger)


@pytest.mark.parametrize(
    ("old", "new", "known"),
    [
        (find(RAISED), find(RAISED), True),
        (find(DEVICE), find(DEVICE), False),
        (find(DEVICE, Span(low=17, high=17)), find(DEVICE, Span(low=49, high=49)), False),
        (find(DEVICE, Span(low=17)), find(DEVICE, Span(low=49, high=49)), True),
        (find(DEVICE, Span(low=17)), find(DEVICE, Span(low=17), ["top_k"]), False),
        (find(DEVICE, Span(low=17)), find(RAISED, Span(low=17)), False),
    ],
)
def test_where_the_logs_cannot_tell_only_the_same_traffic_makes_a_failure_known(old, new, known):
    assert is_known(new, [old]) == known
