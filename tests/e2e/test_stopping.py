"""However a run is stopped, it leaves nothing behind and loses nothing."""

import errno
import json
import os
import pty
import signal
import subprocess

import pytest

import harness
from harness.records.environment import Host
from harness.runtime.machine.host import this_host
from tests import support
from tests.forked import background, command
from tests.support import AT_120, CRASHLADDER, boundary, journal, until

pytestmark = pytest.mark.processes


def hang_once(rig, when):
    """A fault that holds the run still the first time that `when` is true."""
    flag = rig.file.with_name("held")
    held = f"{when} and not __import__('os').path.exists('{flag}') and open('{flag}', 'w')"
    return {"when": held, "do": "hang"}, flag


def killed_midway(rig):
    fault, flag = hang_once(rig, "105 <= prompt < 113")
    run = background("run", rig.write(fault, "prompt >= 113"), "--out", rig.out)
    until(flag.exists)
    run.send_signal(signal.SIGKILL)
    run.wait()
    assert rig.leftovers()


def resume(rig, **options):
    return harness.run(harness.load_scenario(rig.file), out=rig.out, resume=True, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_run_with_its_bracket(rig, number):
    fault, flag = hang_once(rig, "100 < prompt < 120")
    run = background("run", rig.write(fault, "prompt >= 120"), "--out", rig.out)
    until(flag.exists)
    run.send_signal(number)
    run.send_signal(number)
    assert run.wait() == 130
    finding = json.loads((rig.out / "result.json").read_text())["findings"][0]
    assert (finding["conclusion"], finding["passes_at"], finding["fails_at"]) == ("inconclusive", 100, 120)


def test_a_signal_during_a_boot_leaves_nothing(rig):
    run = background("run", rig.write({"when": "True", "do": "never serve"}), "--out", rig.out)
    until(lambda: rig.seen("boot"))
    run.send_signal(signal.SIGTERM)
    assert run.wait() == 130


def test_a_dropped_connection_leaves_nothing(rig):
    fault, flag = hang_once(rig, "True")
    ours, theirs = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *CRASHLADDER, "run", rig.write(fault), "--out", rig.out]
    run = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    until(flag.exists)
    assert b"booting" in os.read(ours, 65536)
    os.close(ours)
    assert run.wait() == 130
    assert (rig.out / "report.md").exists()


def test_a_closed_pipe_does_not_end_the_run(rig):
    run = support.background("run", rig.write(), "--out", rig.out, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    run.stdout.close()
    assert run.wait() == 0


def test_after_kill_9_resume_clears_the_orphans_and_repeats_nothing(rig):
    killed_midway(rig)
    before = journal(rig.out)
    assert "Inconclusive" in command("report", rig.out).stdout
    with (rig.out / "journal.jsonl").open("a") as file:
        file.write('{"event": "outco')

    result = resume(rig)
    assert boundary(result.findings[0]) == ("boundary", 112, 113, True)
    assert journal(rig.out)[: len(before)] == before
    assert [request["prompt"] for request in rig.seen("request")].count(120) == 1
    assert "cleared away what was left of boot 2" in result.notes


@pytest.mark.charts
def test_a_probe_in_flight_when_the_host_rebooted_is_not_repeated_without_consent(rig, monkeypatch):
    killed_midway(rig)
    in_flight = rig.seen("request")[-1]["prompt"]
    sent = len(rig.seen("request"))
    rebooted = Host(machine=this_host().machine, boot="another")
    monkeypatch.setattr("harness.runner.resume.this_host", lambda: rebooted)

    for _ in range(2):
        result = resume(rig)
        finding = result.findings[0]
        assert (finding.failure.symptom, finding.fails_at, result.exit_status) == ("host-reset", in_flight, 1)
        assert "--yes" in finding.reason
        assert len(rig.seen("request")) == sent

    finding = resume(rig, risk_host_reset=True).findings[0]
    assert boundary(finding) == ("boundary", 112, 113, True)
    assert [other.symptom for other in finding.other_failures] == ["host-reset"]


def test_a_full_disk_stops_the_run_and_resume_finishes_it(rig, monkeypatch):
    def fsync(descriptor):
        if len(rig.seen("boot")) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        finding = rig.find("prompt >= 113")
    assert (finding.conclusion, finding.fails_at, rig.leftovers()) == ("inconclusive", 120, [])
    assert "No space left on device" in finding.reason
    assert boundary(resume(rig).findings[0]) == ("boundary", 112, 113, True)


@pytest.mark.charts
def test_max_boots_ends_with_the_bracket_and_resume_goes_on(rig):
    result = rig.run("prompt >= 113", options={"max_boots": 1})
    assert (*boundary(result.findings[0]), result.boots, result.exit_status) == ("inconclusive", 100, 120, False, 1, 1)
    assert result.findings[0].reason == "--max-boots 1 was reached"
    assert boundary(resume(rig).findings[0]) == ("boundary", 112, 113, True)


@pytest.mark.charts
def test_max_time_ends_even_a_probe_in_flight(rig):
    result = rig.run({"when": "True", "do": "hang"}, options={"max_time": 2})
    assert (result.exit_status, result.findings[0].failure) == (125, None)
    assert "--max-time" in result.findings[0].reason


def test_resuming_a_finished_run_boots_nothing(rig):
    first = rig.run("prompt >= 120", ladder=AT_120)
    again = resume(rig)
    assert (again.findings, again.boots, again.exit_status) == (first.findings, first.boots, 1)


def test_a_smaller_tolerance_narrows_a_finished_run(rig):
    coarse = rig.find("prompt >= 113", options={"tolerance": 20})
    assert boundary(coarse) == ("boundary", 100, 120, True)
    assert boundary(resume(rig).findings[0]) == ("boundary", 112, 113, True)


def test_another_build_of_vllm_is_refused(rig):
    rig.run("prompt >= 113", options={"max_boots": 1})
    file = rig.out / "journal.jsonl"
    file.write_text(file.read_text().replace('"vllm": "0.29.0"', '"vllm": "0.28.0"'))
    sent = len(rig.seen("request"))
    assert "from 0.28.0 to 0.29.0" in resume(rig).findings[0].reason
    assert len(rig.seen("request")) == sent


def test_a_changed_scenario_is_refused(rig):
    rig.run()
    before = journal(rig.out)
    rig.write(request={"max_tokens": 5})
    with pytest.raises(harness.UsageError, match=r"request\.max_tokens: 64 is now 5"):
        resume(rig)
    assert journal(rig.out) == before


def test_a_run_is_never_overwritten_or_shared(rig):
    fault, flag = hang_once(rig, "True")
    run = background("run", rig.write(fault), "--out", rig.out)
    until(flag.exists)
    try:
        assert "add --resume" in command("run", rig.file, "--out", rig.out).stderr
        assert "another crashladder is running" in command("run", rig.file, "--out", rig.out, "--resume").stderr
    finally:
        run.send_signal(signal.SIGTERM)
        run.wait()


def test_damage_in_the_middle_of_a_journal_is_named(rig):
    rig.run()
    lines = (rig.out / "journal.jsonl").read_text().splitlines(keepends=True)
    (rig.out / "journal.jsonl").write_text("".join([*lines[:3], "garbage\n", *lines[3:]]))
    with pytest.raises(harness.UsageError, match=r"journal\.jsonl:4: this line is damaged"):
        resume(rig)
