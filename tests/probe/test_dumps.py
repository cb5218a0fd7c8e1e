"""The dumps of vLLM's watchdog."""

import io
from types import SimpleNamespace

import pytest

from harness.probe.dumps import dumped_stacks

SAID = b"INFO [Watchdog]Dumped stack to /tmp/VLLM_STACK_DUMP_for_worker_1_77.log due to feed timeout\n"
MARKED = '--- (Main)thread 1 ---\n  File "a.py", line 1, in {}\n--- thread 2 ---\n  File "b.py", line 1, in idle\n'
OF_THE_FAULT_HANDLER = (
    'Current thread 0x2 (most recent call first):\n  File "b.py", line 1 in idle\n\n'
    'Thread 0x1 (most recent call first):\n  File "a.py", line 1 in {}\n'
)


def stacks(form, since):
    file = "".join(f">>> Call stack dump #1\n\n{form.format(name)}\n{'=' * 64}\n" for name in ("earlier", "stuck"))
    log = SimpleNamespace(size=len(SAID), open_at=lambda offset: io.BytesIO(SAID[offset:]))
    return dumped_stacks(SimpleNamespace(read_file=lambda path: file), log, since)


@pytest.mark.parametrize("form", [MARKED, OF_THE_FAULT_HANDLER])
def test_the_main_thread_of_the_last_dump_is_taken(form):
    heading, frame = stacks(form, 0).splitlines()
    assert (heading.startswith("worker_1 (pid 77)"), frame.endswith("in stuck")) == (True, True)


def test_a_dump_from_before_the_probe_is_not_taken():
    assert stacks(MARKED, len(SAID)) == ""
