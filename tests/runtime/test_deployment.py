"""Two named members on this machine, as a prefill and decode pair would be."""

import os
import signal
import uuid

import httpx
import pytest

import harness
from harness.base.errors import UntestableError
from harness.base.redact import Redactor
from harness.runtime import deployment, registry
from harness.runtime.deployment import PlannedMember
from harness.runtime.log import Log
from harness.runtime.process import ProcessRuntime
from harness.runtime.protocol import Boot
from tests.support import journal, until

HERE = ProcessRuntime({})


def pair(server):
    roles = ("prefill", "decode")
    return [PlannedMember(role, server.model_copy(update={"env": server.env | {"ROLE": role}})) for role in roles]


def start(plan, boot):
    return deployment.start(plan, deployment.described(plan, HERE), boot, HERE)


def process_of(rig, role):
    """Return the main process of the latest boot of a member."""
    return [boot for boot in rig.seen("boot") if boot["env"]["ROLE"] == role][-1]["processes"][0][0]


@pytest.fixture
def boot(tmp_path):
    log = Log(tmp_path / "logs" / "server.log", Redactor())
    yield Boot(1, uuid.uuid4().hex, log)
    log.close()


@pytest.fixture
def running(rig, boot):
    instance = start(pair(harness.load_scenario(rig.write()).server), boot)
    try:
        until(lambda: boot.log.path.read_text().count("startup complete") == 2 and instance.is_listening())
        yield instance
    finally:
        instance.stop()


def test_both_members_start_with_a_log_each_and_are_stopped(rig, boot, running):
    assert httpx.get(f"{running.url}/health", trust_env=False).is_success
    assert [line.rpartition("# ")[2] for line in str(running.deployment).splitlines()] == ["prefill", "decode"]
    for name in ("prefill.log", "decode.log"):
        assert boot.log.path.with_name(name).read_text().count("startup complete") == 1
    running.stop()
    assert rig.leftovers() == []


@pytest.mark.parametrize(("role", "named"), [("decode", "decode"), ("prefill", "")])
def test_the_state_is_that_of_the_member_that_died(rig, running, role, named):
    assert running.state().running
    os.kill(process_of(rig, role), signal.SIGKILL)
    until(lambda: not running.state().running)
    assert (running.state().member, running.state().exit_code) == (named, -signal.SIGKILL)


def test_a_later_run_clears_both_members_by_the_journals_handle(rig, boot, running):
    assert deployment.clear(ProcessRuntime({}), boot.mark, running.handle())
    until(lambda: not rig.running())
    assert not deployment.clear(ProcessRuntime({}), boot.mark, running.handle())


def test_a_member_that_cannot_start_takes_the_others_with_it(rig, boot):
    server = harness.load_scenario(rig.write()).server
    missing = PlannedMember("prefill", server.model_copy(update={"command": ("/no/such/program",)}))
    with pytest.raises(UntestableError, match="/no/such/program"):
        start([missing, pair(server)[1]], boot)
    assert (boot.log.path.with_name("decode.log").exists(), rig.running()) == (True, [])


class PairRuntime(ProcessRuntime):
    """Starts each server twice, and kills the decode member of the first boot as soon as it is up."""

    name = "pair"
    rig = None

    def start(self, server, boot):
        instance = start(pair(server), boot)
        if boot.number == 1:
            until(lambda: boot.log.path.read_text().count("startup complete") == 2)
            os.kill(process_of(self.rig, "decode"), signal.SIGKILL)
        return instance


def test_a_run_names_the_member_that_died_and_reports_both_launches(rig, monkeypatch):
    monkeypatch.setitem(registry.RUNTIMES, "pair", f"{__name__}:PairRuntime")
    monkeypatch.setattr(PairRuntime, "rig", rig)
    result = rig.run("prompt >= 120", ladder={"prompt_tokens": [119, 120]}, options={"runtime": "pair"})
    assert "the member decode was killed by SIGKILL" in str(journal(rig.out))
    report = harness.render(result)
    assert (result.findings[0].fails_at, "# prefill\n" in report, "# decode\n" in report) == (120, True, True)
    assert rig.leftovers() == []
