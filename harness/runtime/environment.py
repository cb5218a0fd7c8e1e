"""What a server ran on and what it was built from, for the reader of a report."""

import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.runtime.node.gpus import Gpu


class Hardware(BaseModel, frozen=True):
    machine: str = ""  # x86_64 or aarch64
    cpu: str = ""
    gpus: tuple[str, ...] = ()
    driver: str = ""

    @classmethod
    def of(cls, gpus: Sequence[Gpu]) -> "Hardware":
        names = tuple(gpu.name for gpu in gpus)
        return cls(machine=platform.machine(), cpu=_cpu(), gpus=names, driver=gpus[0].driver if gpus else "")

    @property
    def label(self) -> str:
        """Equal for two runs whose speed can be compared."""
        gpus = ", ".join(f"{number} x {name}" for name, number in sorted(Counter(self.gpus).items()))
        return gpus or self.cpu or self.machine


class ModelFacts(BaseModel, frozen=True):
    role: str  # target or draft
    name: str
    revision: str | None = None
    limit: int | None = None
    changes: dict[str, Any] = {}  # to its config


class Environment(BaseModel, frozen=True):
    image: str | None = None
    digest: str | None = None  # the registry's, or else the image's id
    commit: str | None = None  # of a source checkout
    models: tuple[ModelFacts, ...] = ()
    patches: dict[str, str] = {}  # each with its SHA-256
    collect_env: str | None = None  # vLLM's own account


def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return ""
