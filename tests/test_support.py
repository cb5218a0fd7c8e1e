import subprocess
import sys

import pytest

from tests.support import ROOT

OWN_PIDS = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
REUSE = """
import subprocess
from pathlib import Path
from tests.standin import state_and_birth
from tests.support import is_alive, processes

first = subprocess.Popen(["sleep", "60"])
older, (_, born) = processes(), state_and_birth(first.pid)
subprocess.run(["sleep", "0.05"])  # births are counted in ticks
first.kill()
first.wait()
Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
second = subprocess.Popen(["sleep", "60"])
assert second.pid == first.pid
print([pid for pid, _ in processes() - older] == [second.pid], is_alive(second.pid), is_alive(first.pid, born))
"""


def test_a_process_is_told_from_an_earlier_one_with_its_pid():
    if subprocess.run([*OWN_PIDS, "sh", "-c", "echo 1 >/proc/sys/kernel/ns_last_pid"], check=False).returncode:
        pytest.skip("this user cannot have a pid namespace")
    done = subprocess.run([*OWN_PIDS, sys.executable, "-c", REUSE], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "True True False\n", done.stderr
