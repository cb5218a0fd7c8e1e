"""The reservation of GPUs for one run."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import pynvml

from harness.base.errors import UntestableError
from harness.base.terms import Say
from harness.runtime.machine.gpus import Gpu, nvml
from harness.runtime.machine.host import as_untestable
from harness.standalone.supervisor import gpu_locks

_POLL = 0.25
_SECONDS_TO_FREE = 120.0
_SETTLE = 1.0  # seconds in which a GPU that is giving memory back shows it
_TOLERATED_BYTES = 512 * 2**20  # bytes that a GPU may hold above its starting level and still count as free
_TOLERATED_UNIFIED_SHARE = 0.1  # the same, as a share of unified memory, which the rest of the host uses too
_IDLE_BYTES = 2**30  # bytes; the driver itself holds about half of this
_MAX_XIDS = 16


class Lease:
    """A run's hold on its GPUs. It keeps other runs off them, waits for their memory, and collects their Xids."""

    def __init__(self, *, manages: bool) -> None:
        """Start with no GPUs locked.

        `manages` says that crashladder chooses each server's GPUs. If it is false, a server's own settings choose.
        """
        self.manages = manages
        self.gpus: list[Gpu] = []
        self._cleanup = ExitStack()
        self._used_at_start: dict[Gpu, int] = {}
        self._xid_events: Any = None

    def take(self, candidates: Sequence[Gpu], count: int, waiting: Callable[[], None]) -> None:
        """Lock `count` of the candidate GPUs against other runs. While too few are free, call `waiting` repeatedly.

        Then note how much memory each has in use, and begin to collect their Xids, which are the driver's error codes.
        """

        def used_memory() -> dict[str, int]:
            return {gpu.uuid: _used_memory(gpu) for gpu in candidates}

        self._cleanup.enter_context(nvml())
        with as_untestable():
            taken = gpu_locks.take(count, used_memory, waiting, self._cleanup)
        self.gpus = [gpu for gpu in candidates if gpu.uuid in taken]
        self._used_at_start = {gpu: _used_memory(gpu) for gpu in self.gpus}
        self._listen_for_xids()

    def take_idle(self, candidates: Sequence[Gpu], count: int) -> bool:
        """Lock `count` candidate GPUs on which nothing runs, without waiting. Return False if there are too few."""

        # `take` calls this when it would have to wait, and the error breaks out of it.
        def give_up() -> None:
            raise BlockingIOError

        with suppress(BlockingIOError):
            self.take(idle(candidates), count, give_up)
        return bool(self.gpus)

    def take_free(self, candidates: Sequence[Gpu]) -> None:
        """Lock those of the candidates that no run holds, without waiting for the others."""
        with as_untestable():
            self.gpus = [gpu for gpu in candidates if gpu_locks.try_lock(gpu.uuid, self._cleanup)]

    def measure_again(self) -> None:
        """Note again how much memory each GPU uses without a server, once that amount has stopped falling.

        Call this after removing a server that a dead run left behind, since the first measurement included its memory.
        """
        deadline = time.monotonic() + _SECONDS_TO_FREE
        for gpu in self.gpus:
            level = _used_memory(gpu)
            while time.monotonic() < deadline:
                time.sleep(_SETTLE)
                earlier, level = level, _used_memory(gpu)
                if earlier - level < _TOLERATED_BYTES:
                    break
            self._used_at_start[gpu] = level

    def until_free(self, say: Say, tick: Callable[[], None]) -> None:
        """Wait until each GPU's memory use is back at its starting level. Raise UntestableError after a timeout.

        A dead server's memory is freed late, and the next server would run out through no fault of its own. `tick` is
        called at each look, so that the caller can do its periodic work during the wait.
        """
        deadline = time.monotonic() + _SECONDS_TO_FREE
        while held := self._still_held():
            if time.monotonic() > deadline:
                raise UntestableError(
                    f"{held}, after {_SECONDS_TO_FREE:.0f} s", cure="run nvidia-smi to see what uses it"
                )
            say(f"waiting for memory: {held}")
            tick()
            time.sleep(_POLL)

    def is_free(self) -> bool:
        """Return True if each GPU's memory use is back at its starting level."""
        return not self._still_held()

    def _still_held(self) -> str | None:
        """Say which GPU uses clearly more memory than when the run began, or return None if none does."""
        for gpu, at_start in self._used_at_start.items():
            extra = _used_memory(gpu) - at_start
            # Unified memory is the host's too, so its use varies more.
            tolerated = gpu.memory * _TOLERATED_UNIFIED_SHARE if gpu.unified else _TOLERATED_BYTES
            if extra > tolerated:
                return f"GPU {gpu.index} still holds {extra / 2**30:.1f} GiB more than when the run began"
        return None

    def xids(self) -> tuple[int, ...]:
        """Return the Xids, which are the driver's error codes, that were reported since the last call."""
        found: list[int] = []
        with suppress(pynvml.NVMLError):  # a timeout, once there are no more
            while self._xid_events and len(found) < _MAX_XIDS:
                found.append(int(pynvml.nvmlEventSetWait(self._xid_events, 0).eventData))
        return tuple(dict.fromkeys(found))

    def close(self) -> None:
        """Release the GPUs."""
        self._cleanup.close()

    def _listen_for_xids(self) -> None:
        """Have NVML queue the Xids, which are the driver's error codes, of the locked GPUs. Do nothing if it cannot."""
        with suppress(pynvml.NVMLError):
            self._xid_events = pynvml.nvmlEventSetCreate()
            self._cleanup.callback(pynvml.nvmlEventSetFree, self._xid_events)
            for gpu in self.gpus:
                handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._xid_events)


def idle(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs on which no program seems to run."""
    with nvml():
        return [gpu for gpu in gpus if _used_memory(gpu) < _IDLE_BYTES]


def _used_memory(gpu: Gpu) -> int:
    """Return the bytes in use on a GPU, or 0 if NVML cannot tell. For one that shares the host's memory, the host's."""
    if gpu.unified:
        memory = psutil.virtual_memory()
        return int(memory.total - memory.available)
    with suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).used)
    return 0
