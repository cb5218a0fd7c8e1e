"""The supervisor, called directly and as it is sent to another node. `tests/e2e/` has whole runs."""

import ast
import fcntl
import json
import os
import signal
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.base.errors import UntestableError
from harness.runtime.cluster.host import Host
from harness.standalone import supervisor
from harness.standalone.supervisor import files, gpu_locks, remote
from harness.standalone.supervisor.errors import output_of
from harness.standalone.supervisor.member import Footprint, Member
from harness.standalone.supervisor.processes import read_process
from tests.support import is_alive, until

# Maps each file in its arguments, making those that do not exist.
MAPS = """
import mmap, sys, time
for name in sys.argv[1:]:
    with open(name, "a+b") as file:
        file.truncate(64)
        sys.argv[0] = sys.argv[0], mmap.mmap(file.fileno(), 64)
print("mapped", flush=True)
time.sleep(60)
"""


@pytest.fixture
def other(nodes):
    return Host.over_ssh("spark-2")


@pytest.fixture(params=["this machine", "another node"])
def host(request, other):
    return Host("here") if request.param == "this machine" else other


@pytest.fixture
def segments():
    paths = [Path("/dev/shm", f"test-{uuid.uuid4().hex}") for _ in range(2)]
    yield paths
    for path in paths:
        path.unlink(missing_ok=True)


def order(*words, **changes):
    plain = {"env": {}, "in_docker": False, "memory_floor": 0, "gpu_count": 0, "gpus_by_index": False}
    return {"mark": uuid.uuid4().hex, "words": words, "visible_gpus": None} | plain | changes


def news_in(errors):
    lines = [line.removeprefix(remote.NEWS) for line in errors.decode().splitlines() if line.startswith(remote.NEWS)]
    return {kind: value for line in lines for kind, value in json.loads(line).items()}


def said_by_member(connection):
    assert connection.stdout.readline() == b"a login script says hello\n"
    return connection.stdout.readline().decode().strip()


@pytest.mark.parametrize("file", sorted(Path(supervisor.__file__).parent.glob("*.py")), ids=lambda file: file.name)
def test_each_file_needs_only_python_3_9_and_the_other_files(file):
    for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            assert {alias.name.partition(".")[0] for alias in node.names} <= sys.stdlib_module_names
        if isinstance(node, ast.ImportFrom):
            assert node.level == 1 or node.module.partition(".")[0] in sys.stdlib_module_names


def test_a_call_has_the_same_result_and_the_same_error_on_any_host(host):
    assert host.call(output_of, ["echo", "it's $HOME"]) == "it's $HOME\n"
    with pytest.raises(UntestableError, match=f"^on {host.name}: the last line$"):
        host.call(output_of, ["sh", "-c", "echo first >&2; echo the last line >&2; exit 3"])


def test_a_folder_arrives_with_its_links_and_one_that_is_there_already_stays(host, tmp_path):
    made, there = tmp_path / "made", tmp_path / "cache/there"
    made.mkdir()
    (made / "weights").symlink_to("/models/weights")
    for text in (os.urandom(200_000), b"second"):  # more than a pipe holds
        (made / "config").write_bytes(text)
        host.call(files.unpack, str(there), files.pack(made))
    assert ((there / "weights").readlink(), (there / "config").stat().st_size) == (Path("/models/weights"), 200_000)
    assert list(there.parent.iterdir()) == [there]


def test_clearing_after_a_kill_9_deletes_the_boots_segment_and_not_an_older_file_that_it_mapped(segments, tmp_path):
    (weights, own), mark = segments, uuid.uuid4().hex
    weights.write_bytes(b"a user's file")
    member = Member(mark, tmp_path / "boot", [sys.executable, "-S", "-c", MAPS, *segments], os.environ)
    try:
        assert next(member.output()).startswith(b"mapped")
        assert Footprint(mark, tmp_path / "boot", {}).clear()
        assert (weights.exists(), own.exists(), member.exit_code()) == (True, False, -signal.SIGTERM)
    finally:
        member.stop()
        member.close()


def test_a_worker_without_the_mark_is_found_after_its_parent_and_its_supervisor_have_gone(other):
    given = order("sh", "-c", "env -i sleep 60 >/dev/null 2>&1 & echo $! $$ $PPID; exec sleep 60")
    with other.begin(remote.supervise, given) as connection:
        worker, parent, its_supervisor = map(int, said_by_member(connection).split())
        os.kill(its_supervisor, signal.SIGKILL)
        os.kill(parent, signal.SIGKILL)
    until(lambda: read_process(worker).name == "sleep")
    assert (other.call(remote.clear, given["mark"], False), is_alive(worker)) == (True, False)
    assert not other.call(remote.clear, given["mark"], False)


def test_a_node_waits_a_moment_for_a_gpu_that_a_local_run_holds_and_then_holds_it_itself(nodes, other):
    gpu = f"GPU-{uuid.uuid4()}"
    lock = Path(f"/tmp/crashladder-{gpu}.lock")
    nodes.program("nvidia-smi", f"touch asked; echo '[N/A], 3, {gpu}, 0000:3B:00.0'")
    given = order("sh", "-c", "echo $GPUS; sleep 60", env={"GPUS": remote.CHOSEN_GPUS}, gpu_count=1, gpus_by_index=True)
    with ExitStack() as cleanup:
        cleanup.callback(lock.unlink)
        local_run = cleanup.enter_context(ExitStack())
        assert gpu_locks.try_lock(gpu, local_run)
        connection = cleanup.enter_context(other.begin(remote.supervise, given))
        until(Path("asked").exists)
        local_run.close()
        assert (said_by_member(connection), gpu_locks.try_lock(gpu, local_run)) == ("3", False)
        assert news_in(connection.communicate()[1]) == {"buses": ["0000:3B:00.0"], "started": True, "cleared": True}
        assert gpu_locks.try_lock(gpu, local_run)


def test_a_node_whose_gpus_stay_held_refuses(nodes, monkeypatch, capfdbinary):
    gpu = f"GPU-{uuid.uuid4()}"
    nodes.program("nvidia-smi", f"echo '0, 0, {gpu}, 0000:3B:00.0'", there=False)
    monkeypatch.setattr(remote, "_GPU_WAIT_SECONDS", 0)
    monkeypatch.setattr(remote, "_SIGNALS", ())
    with (lock := Path(f"/tmp/crashladder-{gpu}.lock")).open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        remote.supervise(order("true", gpu_count=1))
    lock.unlink()
    assert news_in(capfdbinary.readouterr().err) == {"refused": "it needs 1 GPUs, and fewer are free of other runs"}
