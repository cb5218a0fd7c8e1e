"""A broken host gives no verdict on vLLM, in any command."""

import harness
from tests.forked import command
from tests.support import AT_120, boundary

OLD_DRIVER = {"when": "'OLD' in env", "do": "die at boot", "log": "driver"}


def test_an_old_driver_is_not_tested_in_a_bisection_and_in_a_suite(rig):
    file = rig.add("old", OLD_DRIVER, env={"OLD": "1"}, look_for={"symptom": "boot"})
    for arguments in ((file, "--git-bisect"), ("suite",)):
        done = command("run", *arguments)
        assert (done.returncode, "upgrade the NVIDIA driver" in " ".join(done.stdout.split())) == (125, True)
    assert len(rig.seen("boot")) == 2


def test_an_ecc_error_moves_no_boundary_and_a_broken_host_rules_on_no_fix(rig):
    once = {"when": f"open({str(rig.record)!r}).read().count('\"request\"') == 1", "log": "ecc"}
    result = rig.run(once, "prompt > 119", OLD_DRIVER, ladder=AT_120)
    assert (*boundary(result.findings[0]), result.findings[0].other_failures) == ("boundary", 119, 120, True, [])
    assert result.probe_log[0].detail.startswith("host-error: CUDA error: uncorrectable ECC")
    (proof,) = harness.verify(rig.out, {"env.OLD": 1}).proofs
    assert (proof.ruling, "upgrade the NVIDIA driver" in proof.reason) == ("not-tested", True)
