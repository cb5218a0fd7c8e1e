"""`--diagnose` repeats a CUDA failure with blocking launches, to find its true frame, and with a core dump."""

import json

import pytest

import harness
from harness.report.remarks import closing
from tests.support import AT_120

BLOCKING = "env.get('CUDA_LAUNCH_BLOCKING') == '1' and 'enforce-eager' in flags"


@pytest.mark.processes
def test_diagnose_gives_the_true_frame_and_the_kernel_for_a_boot_each(rig):
    faults = [{"when": f"prompt >= 120 and {BLOCKING}", "log": "index"}, {"when": "prompt >= 120", "log": "illegal"}]
    plain = rig.run(*faults, ladder=AT_120)
    assert "--diagnose looks for the true one" in closing(plain, "run")
    for _ in range(2):
        result = rig.run(*faults, options={"resume": True, "diagnose": True}, ladder=AT_120)
        assert result.boots == plain.boots + 2
    (finding,) = result.findings
    assert (finding.diagnosis.effect, finding.diagnosis.failure.function) == ("other-failure", "forward_static")
    assert (finding.other_failures, finding.tested) == ([], plain.findings[0].tested), "it is no evidence"
    assert "this frame can be trusted" in harness.render(result)
    assert finding.diagnosis.kernel == "gather_kernel"


def test_diagnose_says_when_the_failure_goes_away(rig):
    result = rig.run(
        {"when": f"prompt >= 120 and not ({BLOCKING})", "log": "illegal"}, options={"diagnose": True}, ladder=AT_120
    )
    assert (result.findings[0].diagnosis.effect, result.exit_status) == ("served", 1)
    assert result.findings[0].diagnosis.boots == 3
    assert "the failure went away" in harness.render(result)
    assert json.loads((rig.out / "result.json").read_text())["findings"][0]["diagnosis"]["served"] >= 2


def test_diagnose_trusts_no_frame_of_an_unrelated_failure(rig):
    faults = [{"when": f"prompt >= 120 and {BLOCKING}", "log": "memory"}, {"when": "prompt >= 120", "log": "illegal"}]
    report = harness.render(rig.run(*faults, options={"diagnose": True}, ladder=AT_120))
    assert ("can be trusted" in report, "may be innocent" in report) == (False, True)


@pytest.mark.parametrize(("log", "kind"), [("illegal", "illegal-memory-access"), ("assert", "device-side-assert")])
def test_a_core_dump_names_the_kernel_of_a_fault_that_needs_cuda_graphs(rig, tmp_path, log, kind):
    fault = {"when": "prompt >= 120 and 'enforce-eager' not in flags", "log": log}
    result = rig.run(fault, options={"diagnose": True}, ladder=AT_120)
    found = result.findings[0].diagnosis
    assert (found.effect, found.kernel) == ("served", "gather_kernel")
    assert (found.core_dump.effect, found.core_dump.boots, found.core_dump.failure.kind) == ("same-failure", 1, kind)
    assert "the kernel that faulted is `gather_kernel`" in harness.render(result)
    assert "gather_kernel" in (rig.out / "report.html").read_text()
    assert result.findings[0].other_failures == []
    assert list(tmp_path.rglob("*.nvcudmp")) == []


@pytest.mark.parametrize(
    ("first", "blocking", "kernel"),
    [("index", "index", None), ("assert", "named assert", "select_rows"), ("named assert", "assert", None)],
)
def test_no_core_dump_without_a_device_fault_or_once_the_kernel_is_known(rig, first, blocking, kernel):
    faults = [{"when": f"prompt >= 120 and {BLOCKING}", "log": blocking}, {"when": "prompt >= 120", "log": first}]
    plain = rig.run(*faults, ladder=AT_120)
    result = rig.run(*faults, options={"resume": True, "diagnose": True}, ladder=AT_120)
    found = result.findings[0].diagnosis
    assert (result.boots - plain.boots, found.core_dump, found.kernel) == (1, None, kernel)
    assert ("`select_rows`" in harness.render(result)) == ("named assert" in (first, blocking))


def test_a_dump_is_kept_where_the_scenario_says_and_a_silent_one_names_no_kernel(rig, tmp_path):
    env = {"CUDA_COREDUMP_FILE": str(tmp_path / "kept"), "STANDIN_QUIET_DUMP": "1"}
    result = rig.run({"when": "prompt >= 120", "log": "illegal"}, options={"diagnose": True}, ladder=AT_120, env=env)
    assert (result.findings[0].diagnosis.kernel, (tmp_path / "kept").exists()) == (None, True)
    assert "the log does not show the same fault" in harness.render(result)
