"""The NVIDIA GPUs of this machine, through NVML. Without a driver there are none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory: int  # bytes
    unified: bool  # it has no memory of its own, as a GB10, and `memory` is the host's
    capability: str  # such as sm_90
    driver: str


@contextmanager
def nvml() -> Iterator[None]:
    """Raises NVMLError where there is no driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def discover() -> list[Gpu]:
    found = []
    with suppress(pynvml.NVMLError), nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # it has fallen off the bus, or is another job's
                found.append(_describe(index))
    return found


def trouble() -> str | None:
    """What is wrong with a driver that is installed. After a crash, a GPU may well have fallen off the bus."""
    try:
        with nvml():
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError_NoPermission):  # it is another job's
                    _describe(index)
    except pynvml.NVMLError_LibraryNotFound:
        return None
    except pynvml.NVMLError as error:
        return f"NVML says: {error}"
    return None


def if_supported(ask: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return ask(handle)
    except pynvml.NVMLError_NotSupported:
        return None


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    own = getattr(if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", 0)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        memory=own or psutil.virtual_memory().total,
        unified=not own,
        capability=f"sm_{major}{minor}",
        driver=pynvml.nvmlSystemGetDriverVersion(),
    )
