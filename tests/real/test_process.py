"""Real vLLM on the CPU, as a process."""

import json
import os
import re
import signal
import time
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

import harness
from harness.scenario import examples
from tests.contract import check_contract
from tests.hub import serving
from tests.real.pastes import pasted_command
from tests.support import background, boundary, command, is_alive, journal, repro, until

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("cpu")]


def scenario(name="cpu-short-draft", **settings):
    return harness.load_scenario(examples.find(name), settings)


@pytest.fixture
def out(tmp_path):
    folder = tmp_path / "run"
    yield folder
    handles = [event["handle"] for event in journal(folder) if "handle" in event]
    assert [pid for handle in handles for pid, born in handle["processes"] if is_alive(pid, born)] == []
    assert [name for handle in handles for name, _ in handle["segments"] if Path("/dev/shm", name).exists()] == []


def signal_once_serving(out, title, number):
    """A progress callback that signals one of the server's processes as each boot gets its first probe."""
    done = set()

    def on_progress(progress):
        if progress.activity.startswith("probing") and progress.boots not in done:
            done.add(progress.boots)
            ready = [event for event in journal(out) if event["event"] == "ready"][-1]
            ours = [psutil.Process(pid) for pid, born in ready["handle"]["processes"] if is_alive(pid, born)]
            next(process for process in ours if title in " ".join(process.cmdline())).send_signal(number)

    return on_progress


def test_real_vllm_keeps_the_contract(cpu, tmp_path):
    check_contract(scenario().server, os.environ | {"PATH": f"{cpu}/venv/bin:{os.environ['PATH']}"}, tmp_path / "log")


def test_the_demo_takes_two_boots_and_says_why(out):
    done = command("demo", "--out", out)
    assert done.returncode == 0, done.stderr
    result = harness.load_result(out)
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", 496, 497, True, 2)
    assert "497 prompt + 1 generated + 15 speculative > the draft's 512 positions" in done.stdout


def test_a_run_killed_midway_resumes_to_496_and_497(out):
    run = background("run", "cpu-short-draft", "--out", out)
    until(lambda: sum(event["event"] == "outcome" for event in journal(out)) >= 3, seconds=400)
    run.kill()
    run.wait()
    done = command("run", "cpu-short-draft", "--out", out, "--resume")
    assert done.returncode == 1, done.stderr
    (finding,) = harness.load_result(out).findings
    assert boundary(finding) == ("boundary", 496, 497, True)
    assert (finding.failure.exception, finding.failure.function) == ("IndexError", "forward_static")


@pytest.mark.long
def test_without_config_hints_the_dump_and_a_sweep_find_it(out):
    chunked = scenario(max_tokens=4, prompt_tokens=[100, 2000], **{"args.max-num-batched-tokens": 192})
    result = harness.run(chunked, out=out, config_hints=False)
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", 493, 494, True, 4)
    sweeps = [event["number"] for event in journal(out) if event["event"] == "probe" and event["probe"]["span"]]
    assert [probe.outcome for probe in result.probe_log if probe.probe in sweeps] == ["failure"]


def test_the_refusal_is_a_failure_at_boot_in_vllms_own_words(out):
    (finding,) = harness.run(scenario("cpu-speculative-length-refusal"), out=out).findings
    assert boundary(finding) == ("boundary", 256, 257, True)
    assert (finding.failure.symptom, finding.failure.kind) == ("boot", "config-error")
    assert finding.failure.message == "speculative_max_model_len=257 cannot be larger than target_max_model_len=256"


def test_a_gap_of_the_interpreter_is_told_from_the_bug_and_is_no_failure(out):
    both = scenario(prompt_tokens=600, **{"matrix.temperature": [0, 1]})
    greedy, sampled = harness.run(both, out=out, max_boots=3).findings
    assert (greedy.failure.exception, sampled.failure, sampled.outcome) == ("IndexError", None, "not-tested")
    assert "Triton's interpreter cannot run gumbel_noised_argmax (TypeError" in sampled.deaths[0].detail


def test_a_stopped_engine_core_is_a_hang(out):
    stop = signal_once_serving(out, "VLLM::EngineCore", signal.SIGSTOP)
    plain = scenario(prompt_tokens=100, speculative=None, **{"timeouts.stall": 3})
    failure = harness.run(plain, out=out, max_boots=1, on_progress=stop).findings[0].failure
    assert failure.symptom == "hang"
    assert "VLLM::EngineCore" in failure.stacks or failure.stacks.startswith("No stacks: Permission")


def test_a_killed_worker_is_a_crash(out):
    kill = signal_once_serving(out, "VLLM::Worker", signal.SIGKILL)
    two = scenario(prompt_tokens=100, speculative=None, tensor_parallel_size=2, **{"env.TORCHDYNAMO_DISABLE": 1})
    failure = harness.run(two, out=out, max_boots=1, on_progress=kill).findings[0].failure
    assert (failure.symptom, failure.kind) == ("crash", "worker-died")


@pytest.mark.long
def test_a_pasted_command_is_bisected_and_its_repro_script_crashes_vllm(cpu, out):
    Path("issue.md").write_text(f"It dies on long prompts:\n\n```\n$ {pasted_command(cpu)}\n```\n")
    Path("crash.yaml").write_text(command("import", "issue.md").stdout)
    command("run", "crash.yaml", "--out", out, "--set", "max_tokens=1", "--set", "ladder.prompt_tokens=[256, 1024]")
    (finding,) = harness.load_result(out).findings
    assert boundary(finding) == ("boundary", 496, 497, True)
    assert "vLLM Version                 : 0.29.0" in finding.environment.collect_env
    assert [model.limit for model in finding.environment.models] == [8192, 512]

    done = repro(out, TMPDIR="/tmp")  # vLLM's sockets need a short path
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Reproduced."), done.stdout + done.stderr
    assert "prompt_tokens 496: served" in done.stdout
    assert "IndexError: index out of range in self" in done.stdout


def test_acceptance_agrees_with_the_servers_own_log(smol, out):
    asked = [{"role": "user", "content": "Repeat this five times: the quick brown fox jumps over the lazy dog."}]
    server = smol | {"env": smol["env"] | {"VLLM_LOG_STATS_INTERVAL": "0.5"}}
    Path("smol.yaml").write_text(json.dumps({"server": server, "request": {"messages": asked, "max_tokens": 40}}))

    def let_the_log_catch_up(progress):
        if progress.line and progress.line.endswith("pass"):
            time.sleep(1.5)

    result = harness.run(harness.load_scenario("smol.yaml"), out=out, on_progress=let_the_log_catch_up)
    (row,) = result.findings[0].tested
    log = (out / "logs" / "boot-1" / "server.log").read_text()
    logged = [tuple(map(int, pair)) for pair in re.findall(r"Accepted: (\d+) tokens, Drafted: (\d+) tokens", log)]
    # Every probe is the same greedy request, so the log's totals are a multiple of one probe's.
    probe = next(event["outcome"]["counted"] for event in journal(out) if event["event"] == "outcome")
    totals = list(accumulate(logged, lambda a, b: (a[0] + b[0], a[1] + b[1])))
    assert (probe["accepted"], probe["drafted"]) in totals
    assert row.measures.acceptance_rate == round(probe["accepted"] / probe["drafted"], 4) > 0.2
    assert sum(row.measures.acceptance_by_position) == pytest.approx(row.measures.acceptance_length - 1, abs=0.001)
    assert f"{row.measures.acceptance_rate:.1%}" in harness.render(result)


def test_vllm_boots_from_what_was_fetched_when_the_hub_is_gone(cpu, out, monkeypatch):
    data = harness.load_scenario(examples.find("cpu-speculative-length-refusal")).server
    data = data.model_dump(mode="json", exclude_defaults=True) | {"model": "org/target"}
    data["speculative"]["model"] = "org/draft-512"
    del data["env"]["HF_HUB_OFFLINE"]
    monkeypatch.delenv("HF_HUB_OFFLINE")
    for name, server in (("fetch", data | {"command": ["false"]}), ("boot", data)):
        Path(f"{name}.yaml").write_text(
            json.dumps({"server": server, "request": {"prompt_tokens": 32, "max_tokens": 2}})
        )
    with serving() as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        for model in ("target", "draft-512"):
            hub.repos[f"org/{model}"] = {file.name: file.read_bytes() for file in (cpu / "models" / model).iterdir()}
        command("run", "fetch.yaml", "--max-boots", 1)
        hub.down = True
        done = command("run", "boot.yaml", "--out", out)
    assert done.returncode == 0, done.stdout
    assert "HF_HUB_OFFLINE is True" in (out / "logs" / "boot-1" / "server.log").read_text()
