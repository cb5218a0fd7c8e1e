"""Which outcomes count against vLLM."""

import pytest

from harness.probe.failure import Failure
from harness.probe.outcome import Outcome
from harness.probe.triage import Circumstances, triage
from harness.scenario.schema import FailurePattern


def failed(symptom="crash", kind="python-exception", message="boom", **fields):
    return Outcome(status="failure", failure=Failure(symptom=symptom, kind=kind, message=message), **fields)


def looking_for(**pattern):
    return {"look_for": FailurePattern(**pattern)}


REFUSAL, UUID = failed("boot", "config-error"), failed(message="invalid literal for int() with base 10: 'GPU-1'")
SHORT = Outcome(status="pass", stopped_early=True)


@pytest.mark.parametrize(
    ("outcome", "circumstances", "status", "lasting"),
    [
        (failed(), {}, "failure", False),
        (failed(), {"memory_guard": "too little left"}, "untestable", True),
        (Outcome(status="pass"), {"memory_guard": "too little left"}, "untestable", True),
        (failed(), {"log_error": "No space left on device"}, "untestable", False),
        (SHORT, {}, "pass", False),
        (SHORT, {"varies_output_length": True}, "rejected", False),
        (UUID, {"gpus_by_uuid": True}, "untestable", False),
        (UUID, {}, "failure", False),
        (failed(killed=True), {}, "untestable", False),
        (failed(killed=True), {"killed_before": True}, "failure", False),
        (REFUSAL, {}, "untestable", True),
        (REFUSAL, looking_for(symptom="boot"), "untestable", True),
        (REFUSAL, looking_for(kind="config-error", message="another"), "untestable", True),
        (REFUSAL, looking_for(kind="config-error"), "failure", False),
        (failed("boot"), {}, "failure", False),
        (failed("boot"), {"git_bisect": True}, "untestable", True),
        (failed("boot"), {"git_bisect": True} | looking_for(symptom="boot"), "failure", False),
        (failed(), {"git_bisect": True}, "failure", False),
    ],
)
def test_triage(outcome, circumstances, status, lasting):
    judged = triage(outcome, Circumstances(**circumstances))
    assert (judged.status, judged.lasting) == (status, lasting)


@pytest.mark.parametrize(("kind", "wanted"), [("python-exception", True), ("segfault", False)])
def test_a_failure_gets_its_xids_and_says_whether_it_is_looked_for(kind, wanted):
    judged = triage(failed(), Circumstances(xids=(31,), **looking_for(kind=kind)))
    assert (judged.wanted, judged.failure.xids) == (wanted, (31,))
