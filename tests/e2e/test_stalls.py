"""A server that goes silent: it may be compiling, have a dead worker, or hang in one of two ways."""

import shutil
from pathlib import Path

import pytest

from harness.records.failure import Gauges
from tests.support import AT_120

pytestmark = pytest.mark.usefixtures("clock")

ONE_RUNG = {"ladder": {"prompt_tokens": [100]}, "repeats": 1}
STALL = 60
SIGNS = {
    "log": "its log says 'JIT compilation during inference'",
    "build": "its log shows a build that has not ended",
    "compiler": "it is running nvcc",
    "cache": "its compile cache is growing",
    "reading": "a worker is loading code",
}


@pytest.fixture(autouse=True)
def stack(monkeypatch, tmp_path):
    """Replace py-spy with a script that prints the file that this returns."""
    spy, printed, which = tmp_path / "py-spy", tmp_path / "stack", shutil.which
    printed.write_text("Thread 1\n    call (torch/_inductor/output_code.py:1)\n    run (triton/runtime/jit.py:1)\n")
    spy.write_text(f"#!/bin/sh\ncat {printed}\n")
    spy.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda name, **where: str(spy) if name == "py-spy" else which(name, **where))
    return printed


def compiles(sign, steps, then=None):
    """Return a fault that makes each server's first request compile, for 10 seconds in each step."""
    return {"when": "n == 1", "do": "compile", "sign": sign, "steps": steps, "then": then}


@pytest.mark.parametrize("sign", SIGNS)
def test_a_server_that_compiles_for_longer_than_the_stall_passes(rig, sign):
    result = rig.run(compiles(sign, 12), timeouts={"stall": STALL}, **ONE_RUNG)
    assert (result.findings[0].conclusion, result.boots) == ("no-failure", 1)
    assert result.probe_log[0].seconds >= 2 * STALL


@pytest.mark.parametrize("sign", SIGNS)
def test_a_server_that_compiles_for_ever_is_untestable(rig, sign):
    result = rig.run(compiles(sign, 10**6), timeouts={"stall": STALL, "boot": 100}, **ONE_RUNG)
    assert (result.exit_status, result.findings[0].failure, result.boots) == (125, None, 1)
    assert f"({SIGNS[sign]}); if it is only slow, raise timeouts.boot" in result.probe_log[0].detail


def test_a_stack_in_a_compiler_is_a_sign_of_compiling(rig, stack):
    stack.write_text("Thread 1\n    step (torch/_dynamo/symbolic_convert.py:1603)\n")
    result = rig.run({"when": "True", "do": "hang"}, timeouts={"stall": STALL, "boot": 100}, **ONE_RUNG)
    assert (result.exit_status, result.findings[0].failure) == (125, None)
    assert "its stack is in torch/_dynamo/symbolic_convert" in result.probe_log[0].detail


@pytest.mark.parametrize("sign", ["build", "compiler", "cache"])
def test_a_server_that_hangs_after_it_has_compiled_is_hung(rig, sign):
    finding = rig.find(compiles(sign, 2, then="hang"), timeouts={"stall": STALL}, **ONE_RUNG)
    assert (finding.failure.symptom, finding.confirmed) == ("hang", True)


def test_the_notice_of_a_long_wait_is_no_sign_of_compiling(rig):
    assert rig.find(compiles("waiting", 10**6), timeouts={"stall": STALL}, **ONE_RUNG).failure.symptom == "hang"


def test_a_server_that_has_logged_a_fatal_error_is_not_waited_on(rig):
    result = rig.run({"when": "True", "do": "die, and stay healthy"}, timeouts={"stall": "24h"}, **ONE_RUNG)
    failure = result.findings[0].failure
    assert (failure.symptom, failure.exception, failure.gauges, failure.steady) == ("hang", "IndexError", None, True)
    assert max(probe.seconds for probe in result.probe_log) < 600


@pytest.mark.parametrize(
    ("action", "running", "waiting", "words"),
    [
        ("never schedule", 0, 1, "never scheduled (0 running, 1 waiting, KV cache 0% used)"),
        ("hang", 1, 0, "stuck in a step (1 running, 0 waiting, KV cache 0% used)"),
    ],
)
def test_a_hang_says_what_the_gauges_show(rig, action, running, waiting, words):
    failure = rig.find({"when": "True", "do": action}, timeouts={"stall": STALL}, **ONE_RUNG).failure
    assert failure.gauges == Gauges(running=running, waiting=waiting, kv_cache_usage=0)
    assert failure.message.endswith(words)
    assert failure.steady == (action == "never schedule")
    assert words in Path(rig.out, "report.md").read_text()


def test_a_hang_without_gauges_claims_nothing_about_them(rig):
    server = {"args": {"disable-log-stats": True}}
    fault = {"when": "True", "do": "never schedule"}
    failure = rig.find(fault, server=server, timeouts={"stall": STALL}, **ONE_RUNG).failure
    assert (failure.gauges, failure.steady) == (None, False)
    assert failure.message.endswith("while the server stayed up")


@pytest.mark.parametrize(("version", "has_both"), [("0.29.0", False), ("0.33.0.dev9", False), ("0.36.0", True)])
def test_a_release_that_can_is_asked_for_its_own_stacks_and_for_its_engines_health(rig, stack, version, has_both):
    stack.with_name("py-spy").write_text("#!/bin/sh\necho Permission denied >&2; exit 1\n")
    finding = rig.find({"when": "prompt >= 120", "do": "hang"}, env={"STANDIN_VERSION": version}, ladder=AT_120)
    assert ("in stuck_step" in finding.failure.stacks, "idle" in finding.failure.stacks) == (has_both, False)
    assert any("the engine's loop does not answer" in each for each in finding.failure.signals) == has_both
    assert "watchdog" not in finding.launch
    hangs = sum(row.failures for row in finding.tested)
    assert len(rig.seen("health_generate")) == hangs * has_both, "a healthy server is never asked"
