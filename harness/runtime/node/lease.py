"""A run's hold on its GPUs: no other run gets them, their memory is back before each boot, and Xids are noted."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import pynvml

from harness.base.errors import UntestableError
from harness.base.terms import Say
from harness.runtime.node.gpus import Gpu, if_supported, nvml

# One place for every user and job of the machine, so not the temporary folder, which a job may have its own of.
_LOCKS = "/tmp"
_POLL = 0.25
_FREED_WITHIN = 120.0
_SLACK = 512 * 2**20
_UNIFIED_SLACK = 0.1  # of the host's memory, which everything else on it uses too
_MOST_XIDS = 16


class Lease:
    def __init__(self, *, manages: bool) -> None:
        """Unless it `manages` this machine's GPUs, a server gets whatever its own settings say."""
        self.manages = manages
        self.gpus: list[Gpu] = []
        self._held = ExitStack()
        self._at_rest: dict[Gpu, int] = {}
        self._events: Any = None

    def take(self, candidates: Sequence[Gpu], count: int, waiting: Callable[[], None]) -> None:
        """All at once or none, so that two runs never each hold half of what they need."""
        self._held.enter_context(nvml())
        while True:
            with ExitStack() as locks:
                taken: list[Gpu] = []
                # The emptiest first, in whole GiB, so that idle ones keep their order.
                for gpu in sorted(candidates, key=lambda gpu: _used(gpu) >> 30):
                    if len(taken) < count and _lock(gpu, locks):
                        taken.append(gpu)
                if len(taken) == count:
                    self._held.push(locks.pop_all())
                    break
            waiting()
            time.sleep(_POLL * (1 + os.getpid() % 7 / 7))  # out of step with any other that waits
        self.gpus = [gpu for gpu in candidates if gpu in taken]
        self._at_rest = {gpu: _used(gpu) for gpu in self.gpus}
        self._listen()

    def until_free(self, say: Say, tick: Callable[[], None]) -> None:
        """A dead server's memory comes back late, and the next would run out through no fault of its own."""
        deadline = time.monotonic() + _FREED_WITHIN
        for gpu, at_rest in self._at_rest.items():
            slack = gpu.memory * _UNIFIED_SLACK if gpu.unified else _SLACK
            while (extra := _used(gpu) - at_rest) > slack:
                held = f"GPU {gpu.index} still holds {extra / 2**30:.1f} GiB more than when the run began"
                if time.monotonic() > deadline:
                    raise UntestableError(f"{held}, after {_FREED_WITHIN:.0f} s; see what nvidia-smi shows on it")
                say(f"waiting for memory: {held}")
                tick()
                time.sleep(_POLL)

    def xids(self) -> tuple[int, ...]:
        """The driver's error reports since the last call."""
        found: list[int] = []
        with suppress(pynvml.NVMLError):  # a timeout, once there are no more
            while self._events and len(found) < _MOST_XIDS:
                found.append(int(pynvml.nvmlEventSetWait(self._events, 0).eventData))
        return tuple(dict.fromkeys(found))

    def close(self) -> None:
        self._held.close()

    def _listen(self) -> None:
        with suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
            self._held.callback(pynvml.nvmlEventSetFree, self._events)
            for gpu in self.gpus:
                handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)


def _used(gpu: Gpu) -> int:
    if gpu.unified:
        memory = psutil.virtual_memory()
        return int(memory.total - memory.available)
    with suppress(pynvml.NVMLError):
        info = if_supported(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
        return int(getattr(info, "used", 0))
    return 0


def _lock(gpu: Gpu, locks: ExitStack) -> bool:
    name = re.sub(r"[^\w-]", "_", gpu.uuid)
    path = f"{_LOCKS}/crashladder-{name}.lock"
    try:
        # Another user's file in /tmp can be opened, but not with O_CREAT.
        with suppress(FileExistsError):
            made = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
            os.fchmod(made, 0o644)
            os.close(made)
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        locks.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UntestableError(f"cannot lock {path}, which keeps two runs off one GPU: {error.strerror}") from None
    return True
