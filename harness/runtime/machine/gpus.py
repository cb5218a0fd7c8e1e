"""The NVIDIA GPUs of this machine, through NVML. Without a driver there are none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    """One GPU, as NVML describes it."""

    index: int
    uuid: str
    name: str
    memory: int  # bytes, or 0 if NVML does not say
    unified: bool  # it has no memory of its own, like a GB10, and `memory` is the host's
    capability: str  # such as sm_90
    driver: str


@contextmanager
def nvml() -> Iterator[None]:
    """Keep NVML open for the length of the block. Raise NVMLError if there is no driver."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def discover() -> list[Gpu]:
    """Return the GPUs that this process can reach."""
    found = []
    with suppress(pynvml.NVMLError), nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # it has fallen off the bus, or is another job's
                found.append(_describe(index))
    return found


def has_other_accelerator() -> bool:
    """Return True if this machine has the device of a GPU or another accelerator, whether or not NVML lists it."""
    return any(any(Path("/dev").glob(name)) for name in ("nvidia[0-9]*", "kfd", "accel*", "dri/renderD*", "neuron*"))


def trouble() -> str | None:
    """Return the error that NVML gives when each GPU is read, such as after a crash took one off the bus.

    Return None if all can be read, or if no NVIDIA driver is installed.
    """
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


def visible_variables(gpus: tuple[str, ...] | None) -> dict[str, str]:
    """Return the variables that limit a process to these GPUs. NVML numbers GPUs in PCI bus order."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus is not None else {}


def _describe(index: int) -> Gpu:
    """Read the properties of the GPU at an index. NVML must be open.

    A GPU that reports no memory of its own is `unified`: it shares the host's, as on a DGX Spark.
    """
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        unified = not memory
    except pynvml.NVMLError_NotSupported:
        memory, unified = 0, True
    except pynvml.NVMLError_NoPermission:  # this process may use only a MIG slice of it
        memory, unified = 0, False
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        memory=psutil.virtual_memory().total if unified else memory,
        unified=unified,
        capability=f"sm_{major}{minor}",
        driver=pynvml.nvmlSystemGetDriverVersion(),
    )
