"""`--servers`, against the stand-in."""

import json
import signal
from pathlib import Path

import pytest

import harness
from tests.forked import background, command
from tests.support import AROUND_113, AT_120, DRAFT, boundary, journal, until

pytestmark = pytest.mark.processes

TWO = {"servers": 2}


def most_at_once(folder):
    up, most = set(), 0
    for event in journal(folder):
        if event["event"] in {"booting", "stopped"}:
            up ^= {event["boot"]}
            most = max(most, len(up))
    assert not up
    return most


def taken(folder):
    return [event["boot"] for event in journal(folder) if event["event"] == "taken"]


def test_a_spare_boots_beside_the_live_server_and_serves_next(rig):
    result = rig.run("prompt >= 113", ladder=AROUND_113, options=TWO)
    assert (boundary(result.findings[0]), most_at_once(rig.out)) == (("boundary", 112, 113, True), 2)
    assert taken(rig.out) == list(range(2, result.boots + 1))
    assert len(rig.seen("boot")) == result.boots + result.unused_spares


def test_on_a_server_axis_the_spares_have_the_next_values_and_the_unused_are_no_evidence(rig):
    result = rig.run("k >= 12", server=DRAFT, ladder={"num_speculative_tokens": [1, 15]}, options={"servers": 4})
    (finding,) = result.findings
    assert (boundary(finding), most_at_once(rig.out)) == (("boundary", 11, 12, True), 4)
    assert (len(taken(rig.out)) >= result.boots - 2, result.unused_spares > 0) == (True, True)
    launched = {event["boot"]: event["launch"] for event in journal(rig.out) if event["event"] == "launched"}
    assert all(f'"num_speculative_tokens": {row.value}}}' in launched[row.boot] for row in result.probe_log)
    assert {row.value for row in finding.tested} == {row.value for row in result.probe_log}
    assert f"{result.boots} boots (and {result.unused_spares} unused server" in harness.render(result)
    assert harness.load_result(rig.out).unused_spares == result.unused_spares


def test_servers_that_cannot_boot_side_by_side_go_on_alone_and_do_not_hide_the_bug(rig):
    # It takes a lock, as a fixed port would be taken.
    locked = (
        "__import__('subprocess').call(['flock', '-n', str(LOCK.fileno()), '-c', ':'][:3], pass_fds=[LOCK.fileno()])"
    )
    when = f"__import__('builtins').__dict__.update(LOCK=open('lock', 'w')) or {locked}"
    result = rig.run({"when": when, "do": "die at boot", "log": "type"}, "prompt >= 120", ladder=AT_120, options=TWO)
    (finding,) = result.findings
    assert (boundary(finding), finding.failure.exception) == (("boundary", 119, 120, True), "IndexError")
    assert any("went on with one server at a time" in note for note in result.notes)


def test_a_crash_at_boot_that_comes_only_once_still_keeps_a_change_from_being_called_a_fix(rig):
    first_after = "not __import__('os').path.exists('seen') and not open('seen', 'w').close()"
    at_boot = {"when": f"'FIX' in env and {first_after}", "do": "die at boot", "log": "illegal"}
    rig.run(at_boot, {"when": "'FIX' not in env", "log": "illegal"}, ladder=None)
    assert harness.verify(rig.out, {"env.FIX": "1"}, servers=2).proofs[0].ruling == "not-tested"


def test_a_run_goes_on_when_another_program_takes_the_gpu_of_a_server_that_has_ended(rig, gpus):
    uuids = gpus.install("H200", "H200")
    take_it = f"open({str(gpus.file(0, 'used'))!r}, 'w').write('70')"
    done = command(
        "run",
        rig.write(f"prompt >= 113 and {take_it}", ladder=AROUND_113, needs={"gpus": 1}),
        "--out",
        rig.out,
        "--servers",
        2,
    )
    assert boundary(harness.load_result(rig.out).findings[0]) == ("boundary", 112, 113, True), done.stderr
    assert [boot["env"]["CUDA_VISIBLE_DEVICES"] for boot in rig.seen("boot")].count(uuids[0]) == 1


def test_a_value_that_dies_at_boot_is_still_found(rig):
    fault = {"when": "k >= 3", "do": "die at boot"}
    result = rig.run(fault, server=DRAFT, ladder={"num_speculative_tokens": [1, 4]}, options=TWO)
    assert boundary(result.findings[0]) == ("boundary", 2, 3, True)


def test_each_server_has_idle_gpus_of_its_own_and_fewer_are_used_where_they_do_not_fit(rig, gpus):
    uuids = gpus.install(*["H200"] * 6, "L4", "L4")
    gpus.file(5, "used").write_text("90")
    file = rig.write("prompt >= 120", server={"tensor_parallel_size": 2}, needs={"gpu": "H200"}, ladder=AT_120)
    done = command("run", file, "--out", rig.out, "--servers", 4)
    assert "using 2 servers at a time, and not 4: each needs 2 GPUs, and no more are idle" in done.stderr
    assert {boot["env"]["CUDA_VISIBLE_DEVICES"] for boot in rig.seen("boot")} == {
        ",".join(uuids[n : n + 2]) for n in (0, 2)
    }
    assert "2 x NVIDIA H200" in (rig.out / "report.md").read_text()
    assert "try --servers 2" in command("run", file).stderr


def test_a_spark_has_one_server_whatever_the_site_file_says(rig, gpus, monkeypatch):
    gpus.install("GB10")
    Path("site.yaml").write_text(json.dumps(TWO))
    monkeypatch.setenv("CRASHLADDER_SITE", "site.yaml")
    done = command("run", rig.write(ladder=None), "--out", rig.out)
    assert ("using 1 server at a time, and not 2" in done.stderr, len(rig.seen("boot"))) == (True, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_spare_is_left_after_a_signal_and_a_resume(rig, number):
    stuck = {"when": "not __import__('os').path.exists('go')", "do": "hang"}
    run = background("run", rig.write(stuck), "--out", rig.out, "--servers", 3)
    until(lambda: rig.seen("request") and len(rig.seen("boot")) == 3)
    run.send_signal(number)
    run.wait()
    assert bool(rig.leftovers()) == (number == signal.SIGKILL)
    Path("go").touch()
    assert command("run", rig.file, "--out", rig.out, "--resume").returncode == 0
    assert harness.load_result(rig.out).unused_spares == 2


def test_no_spare_is_started_that_the_limit_of_boots_rules_out(rig):
    rig.run("prompt >= 113", options={"servers": 4, "max_boots": 2})
    assert len(rig.seen("boot")) == 2


def test_verify_and_reduce_boot_ahead_too(rig):
    rig.run(
        {"when": "'top_k' in body and 'FIX' not in env", "log": "illegal"},
        ladder=None,
        request={"extra_body": {"top_k": 5, "seed": 1}},
    )
    proven = harness.verify(rig.out, {"env.FIX": "1"}, servers=3)
    assert (proven.proofs[0].ruling, len(taken(proven.folder)), proven.unused_spares) == ("fixed", proven.boots - 1, 0)
    small = harness.reduce(rig.out, servers=2)
    assert (small.settings["request"]["extra_body"], bool(taken(small.folder / "trials"))) == ({"top_k": 5}, True)
