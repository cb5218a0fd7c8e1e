"""The `needs` block: the hardware that a scenario needs."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pydantic import field_validator

from harness.base.text import count_of
from harness.scenario.container import Bytes
from harness.scenario.section import Section
from harness.scenario.values import Count, Text, Texts

_PROCESSORS = {"x86_64": "x86_64", "amd64": "x86_64", "x86-64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# A card sold as 80 GB has a little under 80 GiB, and one sold as 141 GB has 140.4.
_MEMORY_TOLERANCE = 0.93


def architecture_name(typed: str) -> str | None:
    """Return the standard name of an architecture (x86_64, aarch64, or one like sm_121), or None if unknown."""
    capability = re.fullmatch(r"sm_?(\d{2,3})[af]?|(\d{1,2})\.(\d)[af]?", typed.lower())
    return "sm_" + "".join(filter(None, capability.groups())) if capability else _PROCESSORS.get(typed.lower())


class Machine(Section):
    """The hardware that a scenario needs, or that a node has."""

    gpus: Count | None = None
    """At least this many GPUs on each node. Unless set, it follows from the parallel sizes."""
    gpu: Text | None = None
    """A part of the GPU's name, such as `H200`."""
    gpu_memory: Bytes | None = None
    """The memory of each GPU, as advertised: up to 7% less is accepted."""
    host_memory: Bytes | None = None
    """The same for the host."""
    architecture: Texts = ()
    """Processors (`x86_64`, `aarch64`), GPU capabilities (`sm_90`), or both. One of each sort is enough."""

    advice = {"memory": "write gpu_memory, for each GPU, or host_memory", "arch": "the key is architecture"}

    @field_validator("architecture")
    @classmethod
    def _read_architectures(cls, names: tuple[str, ...]) -> tuple[Any, ...]:
        """Return the standard name of each architecture. Raise ValueError for an unknown one."""
        for name in names:
            if architecture_name(name) is None:
                raise ValueError(f"expected x86_64, aarch64 or a GPU's sm_90, not {name!r}; a GPU's name goes in gpu")
        return tuple(map(architecture_name, names))

    @field_validator("gpu_memory", "host_memory")
    @classmethod
    def _check_unit(cls, size: int | None) -> int | None:
        """Refuse a size under 1 MiB, which must have lost its unit."""
        if size is not None and size < 2**20:
            raise ValueError("needs a unit, such as 80g")
        return size

    @property
    def about_gpus(self) -> bool:
        """Return True if any field describes a GPU."""
        return bool(self.gpus or self.gpu or self.gpu_memory or any(n.startswith("sm_") for n in self.architecture))

    def _processors_and_capabilities(self) -> tuple[list[str], list[str]]:
        """Return the architectures in two lists: those of processors, and those of GPUs."""
        processors = [name for name in self.architecture if not name.startswith("sm_")]
        capabilities = [name for name in self.architecture if name.startswith("sm_")]
        return processors, capabilities

    def lacking(self, there: "Machine") -> Iterator[str]:
        """Yield words such as "2 GPUs, not 1" for each of these needs that the machine `there` does not meet.

        What is unknown about that machine is skipped. Of several processors, or GPU capabilities, one is enough.
        """
        for wanted, found in zip(
            self._processors_and_capabilities(), there._processors_and_capabilities(), strict=True
        ):
            if wanted and found and not set(wanted) & set(found):
                yield f"{' or '.join(wanted)}, not {found[0]}"
        if self.gpus and there.gpus is not None and there.gpus < self.gpus:
            yield f"{count_of(self.gpus, 'GPU')}, not {there.gpus}"
        if self.gpu and there.gpu and self.gpu.lower() not in there.gpu.lower():
            yield f"{self.gpu}, not {there.gpu}"
        yield from _lacking_memory(self.gpu_memory, there.gpu_memory, "on each GPU")
        yield from _lacking_memory(self.host_memory, there.host_memory, "on the host")


def _lacking_memory(needed: int | None, found: int | None, where: str) -> Iterator[str]:
    """Yield words such as "80 GiB on each GPU, not 40" if both sizes are known, and too little was found."""
    if needed and found and found < needed * _MEMORY_TOLERANCE:
        yield f"{math.ceil(needed / 2**30)} GiB {where}, not {found / 2**30:.0f}"
