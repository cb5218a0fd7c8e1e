"""How `gpu_paths` is refused, launched and reported. tests/real/ has what it does inside vLLM."""

from pathlib import Path

import pytest

import harness
from harness.standalone.inside import TRITON
from tests.support import AT_120, STANDIN

SERVER = {"command": STANDIN, "gpu_paths": True}


def installed(*packages):
    """Return the variable that makes the server's Python see these packages."""
    for name, version in (*packages, ("triton", TRITON)):
        info = Path(f"site/{name}-{version}.dist-info")
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": str(Path("site").absolute())}


def test_another_release_is_refused_by_name(rig):
    with pytest.raises(harness.ScenarioError, match=r"knows vLLM 0\.20\.0 and 0\.29\.0, and not 0\.31\.0"):
        harness.load_scenario(rig.write(server={"vllm": "0.31.0", "gpu_paths": True}))


@pytest.mark.parametrize(("version", "said"), [("0.31.0+cpu", "is 0.31.0+cpu"), ("0.29.0", "is 0.29.0, for a GPU")])
def test_another_install_is_refused_before_any_boot(rig, version, said):
    result = rig.run(server=SERVER, env=installed(("vllm", version)))
    assert (result.exit_status, result.boots, said in result.findings[0].reason) == (125, 0, True)


def test_the_sanitizer_keeps_the_graphs_and_every_report_says_that_no_gpu_ran(rig):
    fault = {"when": "prompt >= 120 and 'CURED' not in env", "do": "read out of bounds"}
    result = rig.run(fault, server=SERVER | {"sanitize": True}, env=installed(("vllm", "0.29.0+cpu")), ladder=AT_120)
    assert not any("--enforce-eager" in boot["argv"] for boot in rig.seen("boot"))
    verified = harness.verify(rig.out, {"env.CURED": 1})
    for report in (harness.render(result), (verified.folder / "verify.md").read_text()):
        assert ("No GPU ran" in report, "eager mode" in report) == (True, False)
    assert "gpu_paths/graphs.py" in (rig.out / "repro.sh").read_text()
    with pytest.raises(harness.UsageError, match="other code"):
        harness.verify(rig.out, {"gpu_paths": False})


def test_what_only_a_gpu_has_is_no_bug_of_vllm(rig):
    fault = {"when": "prompt >= 120", "log": "no cuda"}
    result = rig.run(fault, server=SERVER, env=installed(("vllm", "0.29.0+cpu")), ladder=AT_120)
    assert (result.exit_status, result.findings[0].failure) == (125, None)
    assert "cannot imitate" in harness.render(result)


def test_a_death_at_boot_may_be_the_imitations_own(rig):
    result = rig.run({"when": "True", "do": "die at boot"}, server=SERVER, env=installed(("vllm", "0.29.0+cpu")))
    assert (result.exit_status, result.boots, "would not start" in result.findings[0].reason) == (125, 1, True)
