"""The choice of the GPUs that a run may use, and the check that this machine has what a scenario needs."""

import os
import platform
from collections.abc import Sequence

import psutil

from harness.base.errors import UsageError
from harness.runtime.machine.gpus import Gpu, discover
from harness.scenario.needs import Machine, architecture_name


def allowed(choice: str | None) -> list[Gpu] | None:
    """Return the GPUs that a run may use, or None if NVML finds no GPU on this machine.

    `choice` is the value of `--gpus`. It can only name GPUs that CUDA_VISIBLE_DEVICES or the Slurm job allows.
    """
    present = discover()
    if not present:
        if choice not in (None, "all", "none"):
            raise UsageError(f"--gpus {choice}: NVML finds no GPU on this machine", cure="see `crashladder doctor`")
        return None
    usable = _given_to_this_job(present)
    if choice == "none":
        return []
    if choice is None or choice == "all":
        return usable
    chosen = []
    for word in choice.removeprefix("device=").split(","):
        gpu = _find_gpu(word, present)
        if gpu is None or gpu not in usable:
            listed = ", ".join(str(each.index) for each in usable) or "none"
            raise UsageError(f"--gpus: {word!r} is not a GPU that this job may use", cure=f"it may use {listed}")
        chosen.append(gpu)
    return list(dict.fromkeys(chosen))


def picked(words: Sequence[str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that the words of a scenario's `device=0,1` name, each once. A word that names none is skipped.

    A word is a position in `gpus`, as it would be inside a Slurm job, or the start of a UUID.
    """
    found = (gpus[int(word)] if word.isdecimal() and int(word) < len(gpus) else _by_uuid(word, gpus) for word in words)
    return list(dict.fromkeys(filter(None, found)))


def fitting(needs: Machine, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that have the name, memory and architecture that a scenario needs."""
    needs_of_one_gpu = needs.model_copy(update={"gpus": 1, "host_memory": None})
    return [gpu for gpu in gpus if not any(needs_of_one_gpu.lacking(_machine_with(gpu)))]


def shortfall(needs: Machine, gpus: Sequence[Gpu]) -> str | None:
    """Say what a scenario needs that this machine, with these GPUs, lacks. Return None if it lacks nothing.

    The number of GPUs, the host's memory and its processor are checked first. If those suffice but too few GPUs are of
    the right kind, the text says what the first unsuitable one lacks.
    """
    # A `Machine` lists architectures. This one's list has one name, or none if the processor is unknown.
    processor = tuple(filter(None, [architecture_name(platform.machine())]))
    this_machine = Machine(gpus=len(gpus), host_memory=psutil.virtual_memory().total, architecture=processor)
    lacking = list(needs.lacking(this_machine))
    if not lacking and len(suitable := fitting(needs, gpus)) < (needs.gpus or 0):
        lacking = list(needs.lacking(_machine_with(next(gpu for gpu in gpus if gpu not in suitable))))
    return "it needs " + "; ".join(lacking) if lacking else None


def _given_to_this_job(present: list[Gpu]) -> list[Gpu]:
    """Return those of the machine's GPUs that CUDA_VISIBLE_DEVICES or the Slurm job allows."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [] if "SLURM_JOB_ID" in os.environ else present  # a job that was given no GPU has no such variable
    return [gpu for word in visible.split(",") if (gpu := _find_gpu(word, present))]


def _machine_with(gpu: Gpu) -> Machine:
    """Describe one GPU as a `Machine`, so that it can be compared with a scenario's needs."""
    return Machine(gpu=gpu.name, gpu_memory=gpu.memory or None, architecture=tuple(filter(None, [gpu.capability])))


def _find_gpu(word: str, present: Sequence[Gpu]) -> Gpu | None:
    """Return the GPU that an index, a UUID or a MIG name refers to, or None."""
    word = word.strip()
    if word.startswith("MIG-"):  # a slice of a GPU, which NVML does not list
        first = present[0]  # its parent GPU is not known, so the first one describes it
        return Gpu(
            index=-1,  # it has none
            uuid=word,
            name=f"MIG of {first.name}",
            memory=0,
            unified=False,
            capability=first.capability,
            driver=first.driver,
        )
    return next((gpu for gpu in present if str(gpu.index) == word), None) or _by_uuid(word, present)


def _by_uuid(word: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """Return the GPU whose UUID starts with `word`, or None unless there is exactly one."""
    found = [gpu for gpu in gpus if len(word) > len("GPU-") and gpu.uuid.startswith(word)]
    return found[0] if len(found) == 1 else None
