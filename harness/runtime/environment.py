"""What a server ran on and what it was built from, for the reader of a report."""

import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness.runtime.launch import Launch
from harness.runtime.node.gpus import Gpu


class Hardware(BaseModel, frozen=True):
    """The processor and the GPUs that a run used."""

    machine: str = ""  # x86_64 or aarch64
    cpu: str = ""
    gpus: tuple[str, ...] = ()
    driver: str = ""

    @classmethod
    def of(cls, gpus: Sequence[Gpu]) -> "Hardware":
        """Describe this machine with the given GPUs."""
        names = tuple(gpu.name for gpu in gpus)
        return cls(machine=platform.machine(), cpu=_cpu_name(), gpus=names, driver=gpus[0].driver if gpus else "")

    @property
    def label(self) -> str:
        """Return a short name for the hardware. Speeds are compared only between runs with the same label."""
        gpus = ", ".join(f"{number} x {name}" for name, number in sorted(Counter(self.gpus).items()))
        return gpus or self.cpu or self.machine


class ModelFacts(BaseModel, frozen=True):
    """A model that a server loaded."""

    role: str  # target or draft
    name: str
    revision: str | None = None
    limit: int | None = None
    changes: dict[str, Any] = {}  # to its config


class Environment(BaseModel, frozen=True):
    """The build of vLLM that ran, with its models and patches."""

    image: str | None = None
    digest: str | None = None  # the registry's, or else the image's id
    commit: str | None = None  # of a source checkout, of what `vllm` named, or in an image's label
    vllm: str | None = None  # the scenario's, if crashladder got the build
    laid_over: str | None = None  # the commit whose wheel has been given this commit's Python files
    models: tuple[ModelFacts, ...] = ()
    patches: dict[str, str] = {}  # each with its SHA-256
    diffs: dict[str, str] = {}  # the text of each patch, for repro.sh. Early runs do not have it
    installed: str | None = None  # a digest of the files that it runs from. Early runs do not have it
    container: Launch | None = None  # of a server that crashladder did not start, as `docker inspect` has it
    collect_env: str | None = None  # the output of `python -m vllm.collect_env`


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return ""
