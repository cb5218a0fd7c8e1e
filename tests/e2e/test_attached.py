"""A server that crashladder did not start."""

import os
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

import harness
from harness.runtime.node.ports import free_port, listeners
from tests.forked import command
from tests.support import AROUND_113, AT_120, STANDIN, boundary, is_alive, until


class Theirs:
    """The stand-in, as somebody else runs it."""

    def __init__(self, rig):
        self.rig = rig
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = rig.file.with_name("their.log")
        self.pidfile = rig.file.with_name("their.pid")
        self.shell = None

    def serve(self, flags="tiny/model"):
        return f"{shlex.join(STANDIN)} {flags} --host 127.0.0.1 --port {self.port} >>{self.log} 2>&1"

    def start(self, *faults, lives=1):
        script = f"for life in $(seq {lives}); do {self.serve()} & echo $! >{self.pidfile}; wait; done"
        self.shell = subprocess.Popen(["sh", "-c", script], env=os.environ | self.rig.env(*faults))
        until(lambda: listeners(self.port))

    def restart_command(self, *faults, flags="tiny/model"):
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.rig.env(*faults).items())
        again = f"eval exec {shlex.quote(self.serve(flags))}"
        return f"kill -9 $(cat {self.pidfile}); export {variables}; ({again}) & echo $! >{self.pidfile}"

    def stop(self):
        if self.shell:
            self.shell.send_signal(signal.SIGSTOP)
            # A life that has only just begun is not on record yet, and would be left behind.
            lives = [each.pid for each in psutil.process_iter(["ppid"]) if each.info["ppid"] == self.shell.pid]
            for life in lives:
                until(lambda pid=life: not is_alive(pid) or pid in [boot["pid"] for boot in self.rig.seen("boot")])
            self.shell.kill()
            self.shell.wait()
        for pid in self.rig.running():
            with suppress(ProcessLookupError):  # one that has crashed ends by itself
                os.kill(pid, signal.SIGKILL)
        until(lambda: not self.rig.running())
        for boot in self.rig.seen("boot"):
            Path(boot["segment"]).unlink(missing_ok=True)


@pytest.fixture
def theirs(rig):
    server = Theirs(rig)
    yield server
    server.stop()


def test_it_needs_consent(rig, theirs):
    theirs.start()
    done = command("run", rig.write(), "--url", theirs.url)
    assert (done.returncode, rig.seen("request")) == (2, [])
    assert "--yes" in done.stderr


def test_a_healthy_server_is_left_running(rig, theirs):
    theirs.start()
    assert command("run", rig.write(), "--url", f"{theirs.url}/v1/chat/completions", "--yes").returncode == 0
    assert httpx.get(f"{theirs.url}/health").status_code == 200


def test_a_supervised_server_is_waited_for_and_bisected(rig, theirs):
    theirs.start("prompt >= 113", lives=10)
    attach = harness.Attach(theirs.url, log_command=f"cat {theirs.log}")
    finding = rig.find(options={"runtime": attach}, ladder=AROUND_113)
    assert (*boundary(finding), finding.failure.exception) == ("boundary", 112, 113, True, "IndexError")


def test_an_old_crash_in_its_log_is_not_taken_for_the_new_one(rig, theirs):
    theirs.log.write_text("RuntimeError: CUDA error: an illegal memory access was encountered\n")
    theirs.start("prompt >= 120", lives=5)
    finding = rig.find(
        options={"runtime": harness.Attach(theirs.url, log_command=f"tail -n 300 {theirs.log}")}, ladder=AT_120
    )
    assert (finding.failure.exception, finding.other_failures) == ("IndexError", [])


@pytest.mark.parametrize("action", ["crash", "hang"])
def test_a_server_that_does_not_come_back_ends_the_search_with_its_bracket(rig, clock, theirs, action):
    theirs.start({"when": "prompt >= 113", "do": action})
    result = rig.run(options={"runtime": harness.Attach(theirs.url)}, timeouts={"boot": 2, "stall": 30})
    assert (*boundary(result.findings[0]), result.exit_status) == ("inconclusive", 100, 120, False, 1)
    assert "no new server answered" in result.findings[0].reason
    assert is_alive(rig.seen("boot")[0]["pid"]) == (action == "hang")


def test_a_restart_command_gets_past_a_hang(rig, clock, theirs):
    fault = {"when": "prompt >= 101", "do": "hang"}
    theirs.start(fault)
    attach = harness.Attach(theirs.url, restart_command=theirs.restart_command(fault))
    finding = rig.find(options={"runtime": attach}, ladder={"prompt_tokens": [100, 101]}, timeouts={"stall": 30})
    assert (*boundary(finding), finding.failure.symptom) == ("boundary", 100, 101, True, "hang")


def test_k_is_varied_only_through_a_restart_command_that_takes_the_flags(rig, theirs):
    theirs.start()
    blocks = {"server": {"speculative": {"method": "ngram"}}, "ladder": {"num_speculative_tokens": [1, 4]}}
    with pytest.raises(harness.UsageError, match="CRASHLADDER_ARGS"):
        rig.run(options={"runtime": harness.Attach(theirs.url, restart_command="true")}, **blocks)
    restart = theirs.restart_command("k >= 3", flags="FLAGS").replace("FLAGS", "'\"$CRASHLADDER_ARGS\"'")
    attach = harness.Attach(theirs.url, restart_command=restart, log_command=f"cat {theirs.log}")
    assert boundary(rig.find(options={"runtime": attach}, **blocks)) == ("boundary", 2, 3, True)


def test_the_logs_of_several_nodes_are_followed_at_once(rig, theirs):
    theirs.start("prompt >= 120", lives=5)
    attach = harness.Attach(theirs.url, log_command=f"cat {theirs.log}; seq 2000")
    assert rig.find(options={"runtime": attach}, ladder=AT_120).failure.exception == "IndexError"


def test_mistakes_in_reaching_it_are_named_at_once(rig, theirs):
    theirs.start()
    with pytest.raises(harness.UsageError, match="is not a URL"):
        harness.Attach("http://127.0.0.1:80O0")
    attaches = {
        "is a 404": harness.Attach(f"{theirs.url}/api"),
        "log command ended with status 1": harness.Attach(theirs.url, log_command="cat absent.log"),
    }
    for said, attach in attaches.items():
        assert said in harness.run(harness.load_scenario(rig.write()), runtime=attach).findings[0].reason
    assert rig.seen("request") == []


def test_a_restart_command_that_fails_is_named(rig, theirs):
    theirs.start("prompt >= 120")
    attach = harness.Attach(theirs.url, restart_command="echo no such host; exit 3")
    assert "status 3: no such host" in rig.find(options={"runtime": attach}, ladder=AT_120).reason
