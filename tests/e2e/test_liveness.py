"""Each way in which a server can die, hang, or only seem to."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness.runtime.machine import ports
from tests.support import boundary

NARROW = {"ladder": {"prompt_tokens": [100, 101]}, "timeouts": {"stall": 30}}

pytestmark = pytest.mark.usefixtures("clock")


def fault(action):
    return {"when": "prompt >= 101", "do": action}


@pytest.mark.parametrize(
    ("action", "symptom", "kind", "sign"),
    [
        ("crash", "crash", "python-exception", "an error event in the stream"),
        ("exit", "crash", "unknown", "exited with status 0"),
        ("SIGSEGV", "crash", "segfault", "SIGSEGV"),
        ("SIGKILL", "crash", "unknown", "SIGKILL"),
        ("restart", "crash", "unknown", "process start time changed"),
        ("hang", "hang", "unknown", "no progress"),
        ("die, and stay healthy", "hang", "python-exception", "no progress"),
        ("error", "request-error", "python-exception", "the engine stayed up"),
    ],
)
def test_every_kind_of_failure_is_bisected_alike(rig, action, symptom, kind, sign):
    finding = rig.find(fault(action), **NARROW)
    assert boundary(finding) == ("boundary", 100, 101, True)
    assert (finding.failure.symptom, finding.failure.kind) == (symptom, kind)
    assert sign in " ".join(finding.failure.signals)
    assert finding.failure.restarted == (action == "restart")


def test_an_api_server_that_outlives_its_engine_is_a_crash(rig):
    finding = rig.find(fault("crash"), env={"VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}, **NARROW)
    assert (*boundary(finding), finding.failure.symptom) == ("boundary", 100, 101, True, "crash")


@pytest.mark.parametrize(("action", "symptom"), [("answer, then hang", "hang"), ("answer, then die", "crash")])
def test_a_request_that_returns_200_and_breaks_the_engine_gets_the_blame(rig, action, symptom):
    finding = rig.find(fault(action), **NARROW)
    assert (*boundary(finding), finding.failure.symptom) == ("boundary", 100, 101, True, symptom)
    assert finding.answered_first


def may_read_stacks():
    """Return True if the kernel lets py-spy read a process that is not its child."""
    with subprocess.Popen(["sleep", "60"]) as sibling:
        read = subprocess.run([sys.executable, "-S", "-c", f"open('/proc/{sibling.pid}/mem')"], check=False)
        sibling.kill()
    return read.returncode == 0


def test_a_hang_has_the_stack_of_each_process(rig):
    if not may_read_stacks():
        pytest.skip("this user may not read the memory of another process")
    stacks = rig.find(fault("hang"), **NARROW).failure.stacks
    assert ("misbehave" in stacks, "start_engine" in stacks) == (True, True)


def test_a_hang_says_why_it_has_no_stacks(rig, monkeypatch):
    spy, which = Path("py-spy").absolute(), shutil.which
    spy.write_text("#!/bin/sh\necho 'Permission Denied: try again as root' >&2; exit 1\n")
    spy.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda name, **where: str(spy) if name == "py-spy" else which(name, **where))
    assert rig.find(fault("hang"), **NARROW).failure.stacks == "No stacks: Permission Denied: try again as root"


def test_a_signal_from_outside_is_not_blamed_on_vllm(rig):
    result = rig.run(fault("SIGTERM"), **NARROW)
    assert (result.exit_status, result.findings[0].failure) == (125, None)
    assert "something else stopped the server" in result.findings[0].reason


def test_one_sigkill_is_tried_again(rig, tmp_path):
    once = f"prompt == 101 and not __import__('os').path.exists('{tmp_path}/x') and open('{tmp_path}/x', 'w')"
    result = rig.run({"when": once, "do": "SIGKILL"}, **NARROW)
    assert (result.findings[0].conclusion, result.exit_status, result.boots) == ("no-failure", 0, 2)


@pytest.mark.parametrize("flags", [{}, {"disable-log-stats": True}], ids=["by counters", "by estimate"])
def test_a_slow_prefill_is_no_hang(rig, flags):
    result = rig.run(
        server={"max_model_len": 400_000, "args": flags},
        env={"STANDIN_PREFILL": "1400"},
        ladder={"prompt_tokens": ["8k", "350k"]},
        timeouts={"stall": 30},
        repeats=1,
    )
    assert max(probe.seconds for probe in result.probe_log) >= 250
    assert (result.findings[0].conclusion, result.findings[0].tested[-1].value) == ("no-failure", 350_000)


def test_a_stranger_on_the_port_is_never_taken_for_our_server(rig, monkeypatch):
    with socket.create_server((ports.LOOPBACK, 0), reuse_port=True) as stranger:
        choices = [stranger.getsockname()[1]]
        free_port = ports.free_port
        monkeypatch.setattr(ports, "free_port", lambda: choices.pop() if choices else free_port())
        result = rig.run()
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert (result.findings[0].conclusion, result.boots) == ("no-failure", 2)


def test_the_memory_guard_stops_the_server_and_blames_nobody(rig, monkeypatch):
    def memory():
        swollen = any(request["prompt"] == 101 for request in rig.seen("request")[-1:]) and len(rig.seen("boot")) == 1
        return (1 if swollen else 50) * 2**30

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * 2**30))
    monkeypatch.setattr("harness.standalone.supervisor.memory.available_memory", memory)
    finding = rig.find(fault("hang"), ladder=NARROW["ladder"], timeouts={"stall": "24h"})
    assert (finding.failure, finding.untested) == (None, [101])
    assert finding.conclusion == "inconclusive"
    assert "memory guard stopped the server with 1.0 GiB" in finding.tested[-1].note
