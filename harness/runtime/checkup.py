"""The lines of `doctor`, and the checks that several runtimes share."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.base.errors import CrashladderError, UntestableError
from harness.models import mirror
from harness.runtime.machine.gpus import Gpu
from harness.runtime.machine.lease import Lease
from harness.runtime.trial_start import RunPython, try_start
from harness.scenario.schema import DEFAULT_COMMAND, Server

State = Literal["ok", "warning", "problem"]

# Free space: below the first number a run will fail, and below the second a new image or model may not fit.
_ROOM_GB = {"models": (5, 100), "compile caches": (1, 20), "results": (0.2, 2), "images": (5, 40)}
_CUDA = (
    "use a build for this GPU and for the CUDA version that nvidia-smi shows, or update the driver; "
    "for error 802, start nvidia-fabricmanager"
)


@dataclass(frozen=True)
class Item:
    """One line of the doctor's report: what was checked, what was found, and the fix if one is needed."""

    state: State
    what: str
    found: str
    fix: str = ""

    @classmethod
    def of_error(cls, what: str, error: Exception, state: State = "problem") -> "Item":
        """Return the line of `doctor` for the check `what`, which raised `error`. Our own errors also give a fix."""
        if isinstance(error, CrashladderError):
            return cls(state, what, error.problem, error.cure)
        return cls(state, what, str(error))


@dataclass(frozen=True)
class BuildToCheck:
    """One vLLM to check: an image or an environment, with the first server that uses it."""

    name: str
    server: Server
    gpus: list[Gpu]  # those that it may run on


def check_start(build: BuildToCheck, python: RunPython) -> Iterator[Item]:
    """Yield the lines of `doctor` on whether a build has vLLM, and CUDA starts in it on each GPU that no run uses.

    `python` runs the build's own Python. No model is loaded.
    """
    # A command of the user's own may choose another Python than the one that is asked here.
    is_servers_python = build.server.command == DEFAULT_COMMAND or build.server.venv
    severity: State = "problem" if is_servers_python else "warning"
    try:
        with closing(Lease(manages=True)) as lease:
            lease.take_free(build.gpus)
            trial = try_start(python, build.server, tuple(gpu.uuid for gpu in lease.gpus))
    except (UntestableError, OSError) as error:
        yield Item(severity, build.name, f"cannot be started: {error}")
        return
    if not trial.has_vllm:
        fix = "install vLLM there, or name a build that has it"
        yield Item(severity, build.name, f"{trial.python} finds no vllm", fix)
    elif trial.defect:
        yield Item("problem", build.name, trial.defect, _CUDA if trial.cuda_error else "install it again")
    elif lease.gpus:
        yield Item("ok", build.name, f"has vLLM, and CUDA starts on GPU {_indexes(lease.gpus)}")
    else:
        yield Item("ok", build.name, "has vLLM")
    if busy := [gpu for gpu in build.gpus if gpu not in lease.gpus]:
        yield Item("warning", build.name, f"was not tried on GPU {_indexes(busy)}, which a run is using")


def _indexes(gpus: Sequence[Gpu]) -> str:
    return ", ".join(str(gpu.index) for gpu in gpus)


def check_room(what: str, folder: Path, fix: str) -> Item:
    """Return the line of `doctor` on the free space of the disk that holds `folder`.

    `what` is the kind of thing that is kept there, such as "models". `fix` is the advice if the space is short.
    """
    free_gb = shutil.disk_usage(mirror.nearest_existing(folder)).free / 1e9
    required_gb, comfortable_gb = _ROOM_GB[what]
    name, found = f"disk for {what}", f"{free_gb:.0f} GB free for {folder}"
    if free_gb >= comfortable_gb:
        return Item("ok", name, found)
    return Item("problem" if free_gb < required_gb else "warning", name, found, fix)
