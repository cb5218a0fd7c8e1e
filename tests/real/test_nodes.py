"""One server over two hosts with real SSH, and over two Slurm nodes: with the stand-in, and with real vLLM."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import harness
from tests.nodes import SERVER
from tests.real.cluster import private_cluster
from tests.real.engine import BASE
from tests.real.hosts import ADDRESSES, two_hosts
from tests.support import AT_120, CRASHLADDER, ROOT, STANDIN, boundary, diff, journal, repro, until

pytestmark = pytest.mark.xdist_group("hosts")
TP_2 = ["--set", "nodes=2", "--set", "tensor_parallel_size=2", "--set", "env.TORCHDYNAMO_DISABLE=1"]
IN_DOCKER = {
    "image": BASE,
    "command": ["python3", "/standin.py"],
    "container": {"ipc": "host", "network_mode": "host", "volumes": [f"{ROOT}/tests/standin.py:/standin.py:ro"]},
}


@pytest.fixture(scope="module")
def _hosts():
    with two_hosts() as hosts:
        for host in hosts:
            host.start_docker()
        yield hosts


@pytest.fixture
def hosts(_hosts, monkeypatch):
    monkeypatch.setenv("CRASHLADDER_SITE", str(_hosts[0].folder / "site.yaml"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("DOCKER_HOST")
    yield _hosts
    assert [host.leftovers() for host in _hosts] == [[], []]


def start(hosts, *arguments):
    return subprocess.Popen([*hosts[0].enter, *CRASHLADDER, "run", *map(str, arguments), "--out", "run"])


def run(hosts, *arguments):
    start(hosts, *arguments).wait()
    return harness.load_result("run")


def planted(server, *faults, env=(), **blocks):
    env = {"STANDIN_FAULTS": json.dumps(faults), **dict(env)}
    server = {"command": ["env", *STANDIN], "model": "tiny/model", "env": env, **SERVER, **server}
    Path("planted.yaml").write_text(json.dumps({"server": server, "ladder": AT_120} | blocks))
    return "planted.yaml"


def events(name):
    return [event for event in journal(Path("run")) if event["event"] == name]


BOTH_WAYS = pytest.mark.parametrize("server", [{}, IN_DOCKER], ids=["as processes", "in Docker"])


@pytest.mark.real
@pytest.mark.parametrize("server", [{}, IN_DOCKER, IN_DOCKER | {"nodes": 1}], ids=["processes", "Docker", "one node"])
def test_the_runtimes_conform(hosts, server):
    assert subprocess.call([*hosts[0].enter, sys.executable, "-m", "tests.conformance", planted(server)]) == 0


@pytest.mark.real
@BOTH_WAYS
def test_a_workers_error_is_found_and_the_script_repeats_it_over_ssh(hosts, server):
    (finding,) = run(hosts, planted(server, env={"STANDIN_WORKER": "prompt >= 120 and 'raise'"})).findings
    assert (*boundary(finding), finding.failure.exception) == ("boundary", 119, 120, True, "TypeError")
    posted = "".join(Path("run", name).read_text() for name in ("report.md", "repro.sh", "report.html"))
    assert [name for name in ("worker-box", "head-box", *ADDRESSES.values()) if name in posted] == []
    done = repro("run", prefix=hosts[0].enter, NODES=" ".join(ADDRESSES.values()))
    for host in hosts:  # the script leaves these, as a killed vLLM does
        host.ask("sh", "-c", "rm -f /dev/shm/standin-*")
    assert (done.returncode, "TypeError" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.real
@BOTH_WAYS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_on_either_host_after_a_signal_and_a_resume(hosts, server, number):
    outer = start(hosts, planted(server, {"when": "True", "do": "hang"}))
    until(lambda: events("probe"))
    (running,) = psutil.Process(outer.pid).children()
    if number == signal.SIGKILL:  # and the member's own supervisor too, as if the node had not noticed
        for each in hosts[1].processes("crashladder-supervisor"):
            each.kill()
    running.send_signal(number)
    outer.wait()
    if number == signal.SIGKILL:
        assert all(host.leftovers() for host in hosts)
        run(hosts, "planted.yaml", "--resume", "--max-time", "0.001")
    assert [host.leftovers() for host in hosts] == [[], []]


@pytest.mark.real
def test_a_cut_cable_is_no_crash(hosts):
    file = planted({}, {"when": "not __import__('os').path.exists('cut')", "do": "hang"}, timeouts={"stall": 5})
    running = start(hosts, file)
    until(lambda: events("probe"))
    hosts[1].ask("ip", "link", "set", "to-head", "down")
    Path("cut").touch()
    time.sleep(25)  # longer than the stall, and than one try to connect
    hosts[1].ask("ip", "link", "set", "to-head", "up")
    assert (running.wait(), "was lost" in events("outcome")[0]["outcome"]["detail"]) == (0, True)


@pytest.mark.real
def test_a_patch_and_a_changed_config_reach_the_other_host(hosts, tmp_path):
    for name, text in {"site/vllm/__init__.py": "LIMIT = 120\n", "model/config.json": '{"layers": 4}'}.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    Path("fix.diff").write_text(diff("__init__.py", "LIMIT = 120", "LIMIT = 500"))
    server = {"command": STANDIN, "model": str(tmp_path / "model"), "patch": "fix.diff", "target_config": {"layers": 2}}
    sees_both = "(vllm.LIMIT, config(flags['model'])['layers']) == (500, 2)"
    env = {
        "PYTHONPATH": str(tmp_path / "site"),
        "STANDIN_IMPORTS": "1",
        "STANDIN_WORKER": f"not {sees_both} and 'raise'",
    }
    assert run(hosts, planted(server, env=env)).findings[0].conclusion == "no-failure"


@pytest.mark.real
def test_a_slurm_job_gets_two_nodes_and_starts_a_member_on_each(rig):
    rig.add(
        "wide", server=SERVER, ladder=AT_120, needs={"gpus": 0}, env={"STANDIN_WORKER": "prompt >= 120 and 'raise'"}
    )
    rig.add("too-wide", server={"nodes": 4, "tensor_parallel_size": 4}, needs={"gpus": 0})
    with private_cluster() as cluster:
        subprocess.run(
            [*cluster.enter, *CRASHLADDER, "run", "suite", "--slurm", "--out", "night"], timeout=300, check=False
        )
    assert boundary(harness.load_result("night/wide").findings[0]) == ("boundary", 119, 120, True)
    assert len({(boot["env"]["SLURMD_NODENAME"], "--headless" in boot["argv"]) for boot in rig.seen("boot")}) == 2
    assert {boot["env"]["SLURMD_NODENAME"] for boot in rig.seen("boot")} == {"spark", "big"}
    assert "it needs 4 nodes, and 2 fit" in harness.load_result("night/too-wide").stopped_because


@pytest.mark.long
@pytest.mark.parametrize("in_docker", [False, True], ids=["as processes", "in Docker"])
def test_the_short_draft_is_bisected_over_two_hosts(hosts, cpu, in_docker):
    packages = cpu / "venv/lib/python3.11/site-packages"
    image = {
        "image": BASE,
        "command": "[python3, -m, vllm.entrypoints.cli.main, serve]",
        "env.PYTHONPATH": packages,
        "container.volumes": f"[{packages}:{packages}:ro]",
    }
    settings = [word for name, value in image.items() for word in ("--set", f"{name}={value}")] if in_docker else []
    (finding,) = run(hosts, "cpu-short-draft", *TP_2, *settings).findings
    assert (*boundary(finding), finding.failure.exception) == ("boundary", 496, 497, True, "IndexError")


def plain(cpu, **server):
    base = harness.load_scenario(ROOT / "scenarios/cpu-overlong-max-model-len.yaml").server
    own = {"vllm": base.vllm, "model": str(cpu / "models/target"), "args": base.args, "env": base.env, "nodes": 2}
    Path("plain.yaml").write_text(
        json.dumps({"server": own | server, "request": {"prompt_tokens": 64, "max_tokens": 4}})
    )
    return "plain.yaml"


@pytest.mark.long
def test_in_a_pipeline_the_report_has_the_workers_error(hosts, cpu):
    failure = run(hosts, plain(cpu, pipeline_parallel_size=2)).findings[0].failure
    assert (failure.exception, failure.function) == ("AssertionError", "sync_and_gather_intermediate_tensors")
    assert failure.function not in Path("run/logs/boot-1/node-0.log").read_text()


@pytest.mark.long
def test_a_real_rank_that_is_killed_while_idle_blames_no_request(hosts, cpu):
    running = start(hosts, plain(cpu, tensor_parallel_size=2), "--set", "timeouts.linger=20")
    until(lambda: any(event["probe"]["idle"] for event in events("probe")), 900)
    (rank,) = hosts[1].processes("vllm::worker")
    rank.kill()
    running.wait()
    (finding,) = harness.load_result("run").findings
    assert (finding.conclusion, finding.other_failures, len(events("ready"))) == ("no-failure", [], 2)


@pytest.mark.long
def test_the_short_draft_is_bisected_over_two_slurm_nodes(cpu):
    with private_cluster() as cluster:
        words = [*cluster.enter, *CRASHLADDER, "run", "cpu-short-draft", *TP_2, "--slurm", "--out", "night"]
        subprocess.run(words, timeout=1800, check=False)
    assert boundary(harness.load_result("night/cpu-short-draft").findings[0]) == ("boundary", 496, 497, True)
