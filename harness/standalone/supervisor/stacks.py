"""The Python stacks of a hung server, read with py-spy."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

NO_STACKS = "No stacks:"
_TIMEOUT = 10
_LINES = 40  # of each process; the main thread comes first


def dump_stacks(pids: Iterable[int]) -> str:
    """Return the Python stacks of these processes, read with py-spy, or `NO_STACKS` and why there are none."""
    spy = shutil.which("py-spy", path=str(Path(sys.executable).parent)) or shutil.which("py-spy")
    if spy is None:
        return f"{NO_STACKS} py-spy is not installed."
    dumps, reason = [], "no process was found"
    for pid in pids:
        with suppress(OSError, subprocess.TimeoutExpired):
            title = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
            if "resource_tracker" in title:  # a helper of Python's multiprocessing, which runs none of vLLM's code
                continue
            # Without --nonblocking, py-spy waits for ever on a process that is stopped.
            command = [spy, "dump", "--nonblocking", "--pid", str(pid)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, check=False)
            if done.returncode == 0:
                threads = done.stdout[done.stdout.find("Thread") :].splitlines()[:_LINES]
                # vLLM's engines and workers rename themselves, and its API server does not.
                name = title.split()[0] if title.startswith("VLLM::") else "API server"
                dumps.append("\n".join([f"{name} (pid {pid})", *threads]))
            else:
                reason = done.stderr.strip().partition("\n")[0]
    return "\n\n".join(dumps) or f"{NO_STACKS} {reason}"
