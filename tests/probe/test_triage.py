"""Which outcomes count against vLLM."""

import pytest

from harness.probe.triage import Circumstances, triage
from harness.records.failure import Failure
from harness.records.outcome import Outcome
from harness.scenario.schema import FailurePattern


def failed(symptom="crash", kind="python-exception", message="boom", **fields):
    return Outcome(status="failure", failure=Failure(symptom=symptom, kind=kind, message=message), **fields)


def looking_for(**pattern):
    return {"look_for": FailurePattern(**pattern)}


REFUSAL, UUID = failed("boot", "config-error"), failed(message="invalid literal for int() with base 10: 'GPU-1'")
TOO_OLD = failed("boot", "host-error", "The NVIDIA driver on your system is too old")
NO_SHM, ECC = (
    failed("boot", "host-error", "Insufficient space in /dev/shm"),
    failed("crash", "host-error", "CUDA error: uncorrectable ECC error encountered"),
)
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
        (TOO_OLD, {}, "untestable", True),
        (TOO_OLD, looking_for(symptom="boot"), "untestable", True),
        (TOO_OLD, looking_for(kind="python-exception"), "untestable", True),
        (TOO_OLD, looking_for(kind="config-error"), "untestable", True),
        (NO_SHM, looking_for(kind="config-error", message="max_model_len"), "untestable", True),
        (ECC, {}, "untestable", False),
        (ECC, looking_for(message="CUDA error"), "untestable", False),
        (ECC, looking_for(kind="illegal-memory-access"), "untestable", False),
        (failed(kind="gpu-fault"), {"xids": (31, 48)}, "untestable", False),
        (failed(kind="gpu-fault"), {"xids": (31, 79)}, "failure", False),
    ],
)
def test_triage(outcome, circumstances, status, lasting):
    judged = triage(outcome, Circumstances(**circumstances))
    assert (judged.status, judged.lasting) == (status, lasting)


@pytest.mark.parametrize(("kind", "wanted"), [("python-exception", True), ("segfault", False)])
def test_a_failure_gets_its_xids_and_says_whether_it_is_looked_for(kind, wanted):
    judged = triage(failed(), Circumstances(xids=(31,), **looking_for(kind=kind)))
    assert (judged.wanted, judged.failure.xids) == (wanted, (31,))


@pytest.mark.parametrize(
    ("outcome", "pattern", "kind"),
    [
        (TOO_OLD, {"kind": "host-error"}, "host-error"),
        (NO_SHM, {"kind": "config-error"}, "config-error"),
        (TOO_OLD, {"message": "too old"}, "python-exception"),
        (ECC, {"kind": "python-exception", "message": "ECC"}, "python-exception"),
    ],
)
def test_a_host_error_that_the_scenario_names_counts_under_the_kind_that_it_had(outcome, pattern, kind):
    judged = triage(outcome, Circumstances(**looking_for(**pattern)))
    assert (judged.status, judged.wanted, judged.failure.kind) == ("failure", True, kind)


def test_a_host_error_that_is_expected_counts():
    assert triage(ECC, Circumstances(expected=(FailurePattern(message="ECC"),))).status == "failure"


def test_a_host_error_is_not_vllm_refusing_its_settings():
    seen = Circumstances(**looking_for(message="/dev/shm"))
    assert (triage(NO_SHM, seen).refused, triage(REFUSAL, seen).refused) == (False, True)
