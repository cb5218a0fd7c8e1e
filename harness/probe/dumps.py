"""The stacks that vLLM's own watchdog writes when a step takes too long. They need neither root nor py-spy."""

import re

from harness.runtime.log import Log
from harness.runtime.protocol import Instance

_ANNOUNCED = re.compile(r"Dumped stack to (\S*/VLLM_STACK_DUMP_for_(\w+)_(\d+)\.log) due to feed timeout")
_MAIN_THREAD = re.compile(r"(?ms)^--- \(Main\)thread \d+ ---\n(.*?)(?=^--- |^={8}|\Z)")
_LOG_TAIL = 1024 * 1024
_LINES = 40  # of each process, from its innermost frame


def dumped_stacks(instance: Instance, log: Log, since: int) -> str:
    """Return the main thread's stack of each process that vLLM's watchdog has dumped, or "" if there is none.

    The log announces each dump with its file. Only announcements after the offset `since` count, and only the last dump
    in each file.
    """
    with log.open_at(max(since, log.size - _LOG_TAIL)) as file:
        announced = dict.fromkeys(_ANNOUNCED.findall(file.read().decode(errors="replace")))
    stacks = []
    for path, name, pid in announced:
        if frames := _main_thread(instance.read_file(path).rpartition(">>> Call stack dump")[2]):
            stacks.append("\n".join([f"{name} (pid {pid}), as vLLM's watchdog wrote it", *frames]))
    return "\n\n".join(stacks)


def _main_thread(dump: str) -> list[str]:
    """Return the innermost frames of a dump's main thread."""
    if marked := _MAIN_THREAD.search(dump):
        return marked[1].rstrip().splitlines()[-_LINES:]
    # Earlier releases use Python's fault handler, which puts the main thread last and its innermost frame first.
    last = dump.rpartition("(most recent call first):")[2]
    return [line for line in last.splitlines() if line.startswith("  File ")][:_LINES]
