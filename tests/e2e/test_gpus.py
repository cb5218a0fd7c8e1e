"""Finding, choosing and sharing GPUs, through the real NVML bindings and a stand-in for the library."""

import json
from pathlib import Path

import psutil
import pytest

from tests.forked import background, command
from tests.support import journal, until

ONE = {"needs": {"gpus": 1}, "ladder": None}


def given(rig):
    return [boot["env"].get("CUDA_VISIBLE_DEVICES") for boot in rig.seen("boot")]


@pytest.mark.parametrize(
    ("allocation", "arguments", "server", "chosen"),
    [
        (None, ["--gpus", "3,2"], {"tensor_parallel_size": 2}, [3, 2]),
        ("1,3", [], {"tensor_parallel_size": 2}, [1, 3]),
        ("2,3", [], {"container": {"gpus": "device=1"}}, [3]),
    ],
)
def test_only_the_given_gpus_are_used_and_by_uuid(rig, gpus, monkeypatch, allocation, arguments, server, chosen):
    uuids = gpus.install(*["H200"] * 4)
    if allocation:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allocation)
    assert command("run", rig.write(server=server, **ONE), "--out", rig.out, *arguments).returncode == 0
    assert given(rig) == [",".join(uuids[index] for index in chosen)]
    report = (rig.out / "report.md").read_text()
    assert f"{len(chosen)} x NVIDIA H200" in report
    assert "580.82.09" in report
    assert "GPU-" not in report.partition("## Launch")[2].partition("## Environment")[0]


def test_a_gpu_outside_the_jobs_allocation_is_refused(rig, gpus, monkeypatch):
    gpus.install("H200", "H200")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    done = command("run", rig.write(), "--gpus", "0")
    assert (done.returncode, "it may use 1" in done.stderr) == (2, True)


def test_each_scenario_gets_a_gpu_that_fits_or_is_skipped_with_the_reason(rig, gpus):
    uuids = gpus.install("L4", "H200", "GB10")
    rig.add("a", needs={"gpu_memory": "141g"}, ladder=None)
    rig.add("b", needs={"architecture": "sm_121a", "gpu_memory": psutil.virtual_memory().total}, ladder=None)
    rig.add("c", server={"tensor_parallel_size": 4})
    rig.add("d", needs={"gpus": 2, "gpu": "H200"})
    done = command("run", "suite", "--out", "night")
    assert (done.returncode, given(rig)) == (0, uuids[1:]), "a GB10 has the host's memory"
    assert "c: it needs 4 GPUs, not 3" in done.stdout
    assert "d: it needs H200, not NVIDIA L4" in done.stdout


def test_jobs_run_side_by_side_and_never_share_a_gpu(rig, gpus):
    uuids = gpus.install("H200", "H200")
    for name in "abc":
        rig.add(name, **ONE, env={"STANDIN_WAIT_FOR": str(Path("go").absolute())})
    suite = background("run", "suite", "--jobs", 3, "--out", "night")
    until(lambda: len(given(rig)) == 2 and len(list(Path("night").glob("*/journal.jsonl"))) == 3)
    assert sorted(given(rig)) == sorted(uuids)
    Path("go").touch()
    assert (suite.wait(), len(given(rig))) == (0, 3)


def test_a_second_run_waits_for_the_gpu(rig, gpus):
    gpus.install("H200")
    first = background("run", rig.write(**ONE, env={"STANDIN_WAIT_FOR": str(Path("go").absolute())}))
    until(lambda: given(rig))
    second = command("run", rig.file, "--max-time", 1)
    assert (second.returncode, "other runs held the GPUs" in second.stdout, len(given(rig))) == (125, True, 1)
    Path("go").touch()
    assert first.wait() == 0


def test_the_next_boot_waits_for_the_memory_and_an_xid_is_recorded(rig, gpus):
    gpus.install("H200")
    leak = (
        f"open({str(gpus.file(0, 'used'))!r}, 'w').write('100') and open({str(gpus.file(0, 'xid'))!r}, 'w').write('31')"
    )
    run = background("run", rig.write(leak, **ONE), "--out", rig.out)
    for boots in (1, 2):
        until(lambda boots=boots: run.stderr.count("GPU 0 still holds 100.0 GiB") >= boots)
        assert len(rig.seen("boot")) == boots
        gpus.file(0, "used").write_text("0")
    assert run.wait() == 1
    assert json.loads((rig.out / "result.json").read_text())["findings"][0]["failure"]["xids"] == [31]
    assert "reported Xid 31" in (rig.out / "report.md").read_text()


def test_a_vllm_that_cannot_read_uuids_gets_indexes_and_no_blame(rig, gpus):
    uuids = gpus.install("H200", "H200")
    older = {"when": "'GPU' in env['CUDA_VISIBLE_DEVICES']", "do": "die at boot", "log": "uuid"}
    assert command("run", rig.write(older, **ONE), "--gpus", 1, "--out", rig.out).returncode == 0
    assert given(rig) == [uuids[1], "1"]
    assert journal(rig.out)[0]["hardware"]["gpus"] == ["NVIDIA H200"]


def test_the_doctor_says_how_to_fix_each_problem(rig, gpus):
    gpus.install("GB10")
    rig.add("docker", server={"image": "some/image"})
    Path("suite/typo.yaml").write_text("server: {modle: x}")
    done = command("doctor", "suite")
    assert done.returncode == 1
    assert "ok       GPUs: 0: NVIDIA GB10, sm_121" in done.stdout
    assert "problem  engine: no Docker engine answers" in done.stdout
    assert "fix: start one" in done.stdout
    assert "did you mean 'model'?" in done.stdout
    assert "fix: for gated models, `hf auth login`" in done.stdout
    assert command("doctor", "suite/docker.yaml", "--launcher", "env {image}").returncode == 0


def test_a_broken_driver_is_not_tested_and_never_skipped(rig, gpus):
    gpus.install("H200")
    rig.add("gpu", **ONE)
    rig.add("cpu", needs={"gpus": 0}, ladder=None)
    assert command("run", "suite").returncode == 0
    assert given(rig)[0] == "", "one that needs no GPU gets none"
    gpus.file(0, "broken").write_text("18")
    done = command("run", "suite")
    assert (done.returncode, "version mismatch" in done.stdout) == (125, True)
