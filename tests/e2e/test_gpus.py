"""Finding, choosing and sharing GPUs, through the real NVML bindings and a stand-in for the library."""

import fcntl
import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

import harness
from harness.runtime.machine.gpus import Gpu
from harness.runtime.process import ProcessRuntime
from tests.forked import background, command
from tests.standin import parse_flags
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
        (None, [], {"tensor_parallel_size": 2, "args": {"device-ids": "2,3"}}, [2, 3]),
        (None, [], {"env": {"CUDA_VISIBLE_DEVICES": "1,3"}, "args": {"device-ids": 1}}, [3]),
    ],
)
def test_only_the_given_gpus_are_used_and_by_uuid(rig, gpus, monkeypatch, allocation, arguments, server, chosen):
    uuids = gpus.install(*["H200"] * 4)
    if allocation:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allocation)
    file = rig.write(env=server.pop("env", {}), server=server, **ONE)
    assert command("run", file, "--out", rig.out, *arguments).returncode == 0
    assert given(rig) == [",".join(uuids[index] for index in chosen)]
    within_those = ",".join(map(str, range(len(chosen))))
    assert parse_flags(rig.seen("boot")[0]["argv"]).get("device-ids", within_those) == within_those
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


def test_the_next_boot_waits_for_the_memory_and_an_xid_is_recorded(rig, gpus, monkeypatch):
    monkeypatch.setattr("harness.cli.display._QUIET_SECONDS", 0)
    gpus.install("H200")
    leak = (
        f"open({str(gpus.file(0, 'used'))!r}, 'w').write('100') and open({str(gpus.file(0, 'xid'))!r}, 'w').write('31')"
    )
    run = background("run", rig.write(leak, **ONE), "--out", rig.out)
    for boots in (1, 2):
        until(lambda boots=boots: "GPU 0 still holds 100.0 GiB" in run.stderr.partition(f"boot {boots}")[2])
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


def test_max_time_while_waiting_for_gpus_ends_in_a_result(rig, monkeypatch):
    def held_by_others(lease, candidates, count, waiting):
        waiting()
        raise AssertionError("it went on waiting")

    gpu = Gpu(0, "GPU-a", "NVIDIA H200", 2**37, False, "sm_90", "580")
    monkeypatch.setattr("harness.runtime.machine.allocation.discover", lambda: [gpu])
    monkeypatch.setattr("harness.runtime.machine.lease.Lease.take", held_by_others)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    result = rig.run(**ONE, options={"max_time": 1e-9})
    assert (result.exit_status, result.boots) == (125, 0)
    assert "other runs held the GPUs until --max-time" in harness.render(result)


def test_a_mig_slice_is_used_although_its_gpu_hides_its_memory(rig, gpus, monkeypatch):
    gpus.uuids.append(piece := gpus.install("H200")[0].replace("GPU-", "MIG-"))
    gpus.file(0, "mig").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", piece)
    assert (command("run", rig.write(**ONE)).returncode, given(rig)) == (0, [piece])


def test_the_memory_of_a_resumed_runs_orphan_is_not_taken_for_the_idle_level(rig, gpus, monkeypatch):
    gpus.install("H200")
    used, clear = gpus.file(0, "used"), ProcessRuntime.clear
    fault = f"not open({str(used)!r}, 'w').write('100')"  # each request leaves memory in use
    first = background(
        "run",
        rig.write(fault, {"when": "not __import__('os').path.exists('go')", "do": "hang"}, **ONE),
        "--out",
        rig.out,
    )
    until(lambda: used.exists() and used.read_text())
    first.send_signal(signal.SIGKILL)
    first.wait()
    Path("go").touch()
    monkeypatch.setattr(ProcessRuntime, "clear", lambda *arguments: clear(*arguments) and used.write_text("0"))
    monkeypatch.setattr("harness.runtime.machine.lease._SETTLE", 0)
    resumed = background("run", rig.file, "--out", rig.out, "--resume")
    until(lambda: "GPU 0 still holds 100.0 GiB" in resumed.stderr)
    used.write_text("0")
    assert resumed.wait() == 0


def environment(name, **modules):
    """A scenario whose virtual environment has the `vllm` program, and only these modules."""
    Path(name, "bin").mkdir(parents=True)
    Path(name, "bin", "vllm").write_text(f"#!{sys.executable}\n")
    Path(name, "bin", "vllm").chmod(0o755)
    for module, text in modules.items():
        Path(name, f"{module}.py").write_text(text)
    server = {"venv": f"./{name}", "model": "tiny/model", "env": {"PYTHONPATH": str(Path(name).absolute())}}
    Path(f"{name}.yaml").write_text(json.dumps({"server": server}))
    return f"{name}.yaml"


def test_the_doctor_starts_cuda_and_finds_a_missing_vllm(gpus):
    free, busy = gpus.install("H200", "H200")
    works = f"""
import os, types
def ones(size, device):
    assert (device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda:0", "{free}")
    return types.SimpleNamespace(add=lambda number: types.SimpleNamespace(item=int))
"""
    old = "def ones(size, device): raise RuntimeError('The NVIDIA driver on your system is too old\\nmore')"
    files = [environment("good", vllm="", torch=works), environment("old", vllm="", torch=old), environment("empty")]
    files.append(environment("bare"))
    Path("bare/bin/vllm").unlink()
    with Path(f"/tmp/crashladder-{busy}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = command("doctor", *files)
    lines = done.stdout.replace(f"{Path.cwd()}/", "").splitlines()
    assert done.returncode == 1
    assert "ok       good: has vLLM, and CUDA starts on GPU 0" in lines
    assert "warning  good: was not tried on GPU 1, which a run is using" in lines
    assert "problem  old: CUDA does not start: RuntimeError: The NVIDIA driver on your system is too old" in lines
    assert f"problem  empty: {sys.executable} finds no vllm" in lines
    assert "problem  bare: the command vllm is not a program in bare" in lines
