"""`--diagnose`: repeats a failure with blocking launches for its true frame, and with a core dump for its kernel.

Blocking launches come first, because an assert in eager mode often names its kernel too, which saves the second boot.
One boot cannot do both: a core dump aborts the process before Python prints a traceback.
"""

import re

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.commands.shared.retest import Retester
from harness.records.failure import Failure
from harness.records.followups import Diagnosis, Effect, Retest

# A CUDA graph replays its kernels as one launch, so blocking alone would still name the wrong frame.
_SYNCHRONOUS = {
    "server.env.CUDA_LAUNCH_BLOCKING": "1",
    "server.args.enforce-eager": True,
    "server.args.no-enforce-eager": None,
}
_CORE_DUMP = {"CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1", "CUDA_COREDUMP_SHOW_PROGRESS": "1"}
_LEFT_OUT = ("nonrelocated_elf_images", "global_memory", "shared_memory", "local_memory", "constbank_memory")
# Only the progress lines are read. The scenario's own values for these variables are kept.
_DISCARDED_DUMP = {
    "CUDA_COREDUMP_GENERATION_FLAGS": ",".join(f"skip_{part}" for part in _LEFT_OUT),
    "CUDA_COREDUMP_FILE": "| cat > /dev/null",
}
_ROCM = re.compile(r"HIP error|HIPBLAS_|HSA_STATUS_|(?:fault|Exception) by GPU")
_MOST_BOOTS = 3  # for each of the two, and spent only while the failure stays away

# Without compiled code, a kernel's bounds check becomes one of these.
_RELATED = {*DEVICE_FAULTS, Kind.NATIVE_ABORT, Kind.PYTHON_EXCEPTION}


def diagnose(retester: Retester, original: Failure) -> Diagnosis:
    """Repeat a failure to learn the line of Python that caused it and, for a CUDA fault, the kernel.

    The first try uses blocking launches. A second, with a core dump, is made only if no log has named the kernel yet.
    """
    diagnosis = _with_blocking_launches(retester, original)
    if original.kernel or diagnosis.kernel or not _is_cuda_fault(original):
        return diagnosis
    dump = _with_core_dump(retester)
    kernel = dump.failure.kernel if dump.failure and dump.effect == Effect.SAME_FAILURE else None
    return diagnosis.model_copy(update={"core_dump": dump, "kernel": kernel})


def _with_blocking_launches(retester: Retester, original: Failure) -> Diagnosis:
    """Send the failing probe to a server in eager mode that waits for each kernel, and compare the two failures.

    A GPU error is then raised where it happens. So if the failure is the same fault, its frame is the true one.
    """
    case = retester.case
    retest = retester.retest("diagnosis", _SYNCHRONOUS, boots=min(case.boots, _MOST_BOOTS))
    failure = retest.failure
    related = _is_related(retest, original)
    return Diagnosis(
        # With blocking launches, the error was not reported late.
        **dict(retest) | {"failure": failure and failure.model_copy(update={"asynchronous": False})},
        true_frame=related and bool(failure and failure.function),
        kernel=failure.kernel if failure and related else None,
        was_eager=retester.point(case.failing, {}).server.is_eager,
        conclusive=case.boots <= _MOST_BOOTS,
    )


def _is_related(retest: Retest, original: Failure) -> bool:
    """Return True if a request failed as it did before, or as the same fault may show in eager mode."""
    if retest.failure is None or retest.effect == Effect.UNTESTED:
        return False
    return retest.effect == Effect.SAME_FAILURE or {original.kind, retest.failure.kind} <= _RELATED


def _with_core_dump(retester: Retester) -> Retest:
    """Send the failing probe to a server that differs only in making a core dump when a kernel faults."""
    server = retester.point(retester.case.failing, {}).server
    # Only the dump's progress lines are read. So the dump is thrown away, unless the scenario has its own settings.
    variables = _CORE_DUMP | {name: value for name, value in _DISCARDED_DUMP.items() if name not in server.env}
    changes: dict[str, object] = {f"server.env.{name}": value for name, value in variables.items()}
    if (server.image or server.vllm) and "core" not in server.container.ulimits:
        # Docker often sets no limit on the aborted process's own core file.
        changes["server.container.ulimits.core"] = 0
    return retester.retest("core dump", changes, boots=min(retester.case.boots, _MOST_BOOTS))


def _is_cuda_fault(failure: Failure) -> bool:
    """Return True if a kernel faulted, unless the log shows that it ran on a CPU or on an AMD GPU."""
    return failure.is_device_fault and failure.asynchronous and not _ROCM.search(failure.message)
