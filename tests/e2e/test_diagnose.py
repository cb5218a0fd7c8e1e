"""`--diagnose` repeats a CUDA failure with blocking launches, to find its true frame."""

import json

import harness
from harness.report.remarks import closing
from tests.support import AT_120

BLOCKING = "env.get('CUDA_LAUNCH_BLOCKING') == '1' and 'enforce-eager' in flags"


def test_diagnose_gives_the_true_frame_for_one_boot(rig):
    faults = [{"when": f"prompt >= 120 and {BLOCKING}", "log": "index"}, {"when": "prompt >= 120", "log": "illegal"}]
    plain = rig.run(*faults, ladder=AT_120)
    assert "--diagnose looks for the true one" in closing(plain)
    for _ in range(2):
        result = rig.run(*faults, options={"resume": True, "diagnose": True}, ladder=AT_120)
        assert result.boots == plain.boots + 1
    (finding,) = result.findings
    assert (finding.diagnosis.effect, finding.diagnosis.failure.function) == ("other-failure", "forward_static")
    assert (finding.other_failures, finding.tested) == ([], plain.findings[0].tested), "it is no evidence"
    assert "this frame can be trusted" in harness.render(result)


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
