"""One server over two nodes, against the stand-in and a stand-in for ssh. `tests/real` has real hosts."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import harness
from harness.runtime.cluster.worker import Worker
from tests.forked import background, command
from tests.nodes import SERVER
from tests.support import AT_120, STANDIN, boundary, is_alive, journal, until


def workers(rig):
    return [boot for boot in rig.seen("boot") if "--headless" in boot["argv"]]


def flag(boot, name):
    return boot["argv"][boot["argv"].index(name) + 1]


def outcomes(rig):
    return [event["outcome"] for event in journal(rig.out) if event["event"] in {"outcome", "not-ready"}]


def once(action, when="pass"):
    """An `on_progress` that acts once, while the server is idle after a probe."""
    todo = [action]
    return {"on_progress": lambda progress: when in (progress.line or "") and todo and todo.pop()()}


@pytest.fixture
def until_noticed(monkeypatch):
    """Return a function that waits until crashladder has heard that the latest member on another node is gone."""
    asked, state = [], Worker.state
    monkeypatch.setattr(Worker, "state", lambda worker: asked.append(worker) or state(worker))
    return lambda: until(lambda: not state(asked[-1]).running)


def test_each_member_gets_its_place_and_the_report_gives_each_command(rig, nodes, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    result = rig.run("prompt >= 120", server=SERVER, ladder=AT_120, env={"MY_TOKEN": "s3cr3t-value"})
    assert (boundary(result.findings[0]), len(workers(rig))) == (("boundary", 119, 120, True), result.boots)
    worker, head = sorted(rig.seen("boot")[:2], key=lambda boot: flag(boot, "--node-rank"), reverse=True)
    assert [flag(each, "--master-port") for each in (head, worker)] == [flag(head, "--master-port")] * 2
    assert (flag(head, "--host"), flag(worker, "--node-rank"), flag(worker, "--nnodes")) == ("127.0.0.1", "1", "2")
    wanted = {
        "NCCL_DEBUG": "INFO",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_HCA": "roce1",
        "DO_NOT_TRACK": "1",
        "MY_TOKEN": "s3cr3t-value",
    }
    assert (wanted.items() <= worker["env"].items(), "NCCL_IB_HCA" in head["env"]) == (True, False)
    assert all("BatchMode=yes" in call and "StrictHostKey" not in call and "s3cr3t" not in call for call in nodes.calls)
    assert {file.name for file in (rig.out / "logs/boot-1").iterdir()} == {"server.log", "node-0.log", "node-1.log"}
    report = (rig.out / "report.md").read_text()
    assert all(said in report for said in ("# on node 1", "--headless", '"${HEAD_ADDRESS}"', "NCCL_IB_HCA=roce1"))
    assert not any("spark-2" in (rig.out / name).read_text() for name in ("report.md", "repro.sh", "report.html"))


def test_the_cause_is_the_workers_error_and_the_script_repeats_it(rig, nodes):
    finding = rig.find(server=SERVER, ladder=AT_120, env={"STANDIN_WORKER": "prompt >= 120 and 'raise'"})
    assert (boundary(finding), finding.failure.exception) == (("boundary", 119, 120, True), "TypeError")
    assert "set NODES" in rig.repro().stdout
    done = rig.repro(NODES="127.0.0.1 127.0.0.1", PATH=f"{nodes.path()}:{sys.base_prefix}/bin")
    assert (done.returncode, "TypeError" in done.stdout) == (1, True), done.stdout + done.stderr
    (nodes.folder / "down").touch()
    done = rig.repro(NODES="127.0.0.1 127.0.0.1", PATH=f"{nodes.path()}:{sys.base_prefix}/bin")
    assert (done.returncode, "node 1 does not answer" in done.stdout) == (125, True)


@pytest.mark.parametrize("whom", ["pid", "engine"], ids=["the member", "only its rank"])
def test_a_worker_that_is_killed_while_idle_blames_no_request(rig, nodes, until_noticed, whom):
    def kill():
        time.sleep(1.5 * (whom == "engine"))  # a rank must have been seen twice
        os.kill(workers(rig)[0][whom], signal.SIGKILL)
        until_noticed()

    result = rig.run(server=SERVER, options=once(kill))
    assert (result.findings[0].conclusion, result.findings[0].other_failures, result.boots) == ("no-failure", [], 2)
    assert any("the member on node 1" in each.get("detail", "") for each in outcomes(rig))


def test_a_request_that_kills_a_worker_each_time_is_still_found(rig, nodes):
    finding = rig.find(server=SERVER, ladder=AT_120, env={"STANDIN_WORKER": "prompt >= 120 and 'die'"})
    assert (boundary(finding), "node 1 was ended by SIGKILL" in finding.failure.message) == (
        ("boundary", 119, 120, True),
        True,
    )


def test_a_lost_connection_is_untestable_and_the_member_is_cleared_before_the_next_boot(rig, nodes, until_noticed):
    result = rig.run(server=SERVER, options=once(lambda: (nodes.disconnect(), until_noticed())))
    assert (result.findings[0].conclusion, result.exit_status, result.boots) == ("no-failure", 0, 2)
    assert any("the connection to node 1 was lost" in each.get("detail", "") for each in outcomes(rig))


@pytest.mark.parametrize("idle", [False, True], ids=["during a request", "while idle"])
def test_a_node_that_reboots_is_a_host_reset_and_the_run_does_not_go_on_unasked(rig, nodes, until_noticed, idle):
    def reboot():
        until(lambda: rig.seen("request"))
        nodes.reboot()
        nodes.disconnect()
        until_noticed()

    if not idle:
        threading.Thread(target=reboot).start()
    result = rig.run({"when": f"not {idle}", "do": "hang"}, server=SERVER, options=once(reboot) if idle else ())
    last = outcomes(rig)[-1]
    assert (result.boots, last["status"], "host-reset" in str(last)) == (1, "untestable" if idle else "failure", True)
    assert "node 1 rebooted meanwhile, and going on may reboot it again" in result.stopped_because


def test_an_engine_that_refuses_the_member_is_no_bug(rig, nodes):
    refuses = "case $* in *--headless*) echo 'docker: could not select device driver'; exit 125 ;; esac; exec \"$@\""
    nodes.program("wrapper", refuses, there=False)
    result = rig.run(server=SERVER | {"command": ["wrapper", *STANDIN]})
    assert (result.exit_status, "did not start the server: could not select" in str(outcomes(rig))) == (125, True)


def test_a_node_that_does_not_answer_is_found_before_the_first_boot(rig, nodes):
    (nodes.folder / "down").touch()
    done = command("run", rig.write(server=SERVER), "--out", rig.out)
    assert (done.returncode, rig.seen("boot"), "No route to host" in done.stdout) == (125, [], True)
    doctor = command("doctor", rig.file)
    assert (doctor.returncode, "`ssh me@spark-2 true` must work" in doctor.stdout) == (1, True)


NEEDS_PYTHON = "spark-2 needs Python 3.9 or later"
OLD_PYTHON = f"#!{sys.executable} -IS\nimport sys; sys.version_info = (3, 6, 8); exec(sys.argv[-2])"
DIFFERENCES = {
    "no weights": (lambda nodes: nodes.differ(Path("model/model.safetensors").absolute(), None), "lacks"),
    "other weights": (
        lambda nodes: nodes.differ(Path("model/model.safetensors").absolute(), "Weights"),
        "has another /",
    ),
    "build": (lambda nodes: nodes.differ(nodes.folder / "here/wrapper", "other"), "has another build"),
    "interface": (
        lambda nodes: nodes.program("ip", "echo '1: eth9 inet 10.0.0.2/24'"),
        "set `interface` to one of: eth9",
    ),
    "no Python": (lambda nodes: nodes.program("python3", "echo 'sh: python3: not found' >&2; exit 127"), NEEDS_PYTHON),
    "old Python": (lambda nodes: nodes.program("python3", OLD_PYTHON), NEEDS_PYTHON),
}


@pytest.mark.parametrize(("make_it_differ", "said"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_node_that_differs_from_the_head_is_named_by_run_and_doctor(rig, nodes, tmp_path, make_it_differ, said):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("weights")
    nodes.program("wrapper", 'exec "$@"', there=False)
    make_it_differ(nodes)
    server = SERVER | {"model": str(tmp_path / "model"), "command": ["wrapper", *STANDIN]}
    done = command("run", rig.write(server=server), "--out", rig.out)
    assert (done.returncode, rig.seen("boot"), said in done.stdout) == (125, [], True), done.stdout
    assert said in command("doctor", rig.file).stdout


@pytest.mark.parametrize(
    ("site", "said"),
    [("{}", "the site file lists 0 nodes"), ("nodes: [{interface: lo}, {interface: lo}]", "exactly one of the nodes")],
)
def test_a_site_without_the_nodes_is_refused_but_the_launch_can_be_checked(rig, nodes, site, said):
    (nodes.folder / "site.yaml").write_text(site)
    with pytest.raises(harness.UsageError, match=said):
        rig.run(server=SERVER)
    assert "--headless" in harness.check(harness.load_scenario(rig.file)).launches[0].command


def test_a_node_gets_free_gpus_of_its_own_and_only_their_xids_count(rig, nodes, gpus):
    (own,) = gpus.install("H200")
    other = f"{own}-there"
    rows = f"90000, GPU-busy, GPU-busy, 00000000:1A:00.0\\n3, {other}, {other}, 00000000:3B:00.0"
    nodes.program("nvidia-smi", f"case $1 in *memory*) printf '{rows}\\n' ;; *) echo NVIDIA H200 ;; esac")
    xids = "[$$] NVRM: Xid (PCI:0000:3b:00): 31, pid=1\\n[$$] NVRM: Xid (PCI:0000:1a:00): 48, pid=2"
    nodes.program("dmesg", f'printf "{xids}\\n"')
    assert command("run", rig.write("True", server=SERVER, ladder=None), "--out", rig.out).returncode == 1
    Path(f"/tmp/crashladder-{other}.lock").unlink()
    given = {flag(boot, "--node-rank"): boot["env"]["CUDA_VISIBLE_DEVICES"] for boot in rig.seen("boot")}
    assert (given, harness.load_result(rig.out).findings[0].failure.xids) == ({"0": own, "1": other}, (31,))


def test_the_memory_guard_runs_on_each_node(rig, nodes, monkeypatch):
    monkeypatch.setattr("harness.standalone.supervisor.memory._GUARD_INTERVAL", 600)  # so the head's own does not act
    result = rig.run(server=SERVER, options={"min_free_memory": 2**50})
    for boot in workers(rig):  # it may have been killed between making its segment and mapping it
        Path(boot["segment"]).unlink(missing_ok=True)
    assert (result.exit_status, "left on node 1" in outcomes(rig)[-1]["detail"]) == (125, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_on_any_node_after_a_signal_and_a_resume(rig, nodes, number):
    stuck = {"when": "not __import__('os').path.exists('go')", "do": "hang"}
    run = background("run", rig.write(stuck, server=SERVER), "--out", rig.out)
    until(lambda: rig.seen("request"))
    run.send_signal(number)
    run.wait()
    until(lambda: not is_alive(workers(rig)[0]["engine"]))
    assert bool(rig.leftovers()) == (number == signal.SIGKILL)
    Path("go").touch()
    assert command("run", rig.file, "--out", rig.out, "--resume").returncode == 0


def test_verify_and_reduce_work_and_the_reduced_case_needs_one_node(rig, nodes):
    rig.run("prompt >= 120 and 'FIX' not in env", server=SERVER, ladder=AT_120)
    assert harness.verify(rig.out, {"env.FIX": "1"}).proofs[0].ruling == "fixed"
    small = harness.reduce(rig.out)
    assert (small.shows_reduced_bug, small.settings["server"].get("nodes")) == (True, None)


def test_a_ray_launch_is_imported_as_it_is_and_check_says_that_it_cannot_run():
    Path("paste").write_text("vllm serve org/model -tp 2 --nnodes 2 --distributed-executor-backend ray")
    done = command("import", "paste")
    assert ("in place of Ray" in done.stderr, "distributed-executor-backend: ray" in done.stdout) == (True, True)
    Path("ray.yaml").write_text(done.stdout)
    assert "a run would be refused" in harness.check(harness.load_scenario("ray.yaml")).notes[-1]


@pytest.mark.parametrize("backends", [["ray"], ["mp", "ray"]])
def test_ray_over_several_nodes_is_refused_and_never_swapped(rig, nodes, backends):
    with pytest.raises(harness.UsageError, match="cannot start Ray"):
        rig.run(server=SERVER, ladder=None, matrix={"server.args.distributed-executor-backend": backends})
    assert rig.seen("boot") == []
