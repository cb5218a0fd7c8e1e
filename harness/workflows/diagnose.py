"""`--diagnose`: repeats the failure with blocking kernel launches, so that its traceback names the true frame."""

from harness.base.terms import DEVICE_FAULTS, Kind
from harness.probe.failure import Failure
from harness.records.followups import Diagnosis, Effect
from harness.workflows.retest import Retester

# A CUDA graph replays its kernels as one launch, so blocking alone would still name the wrong frame.
_SYNCHRONOUS = {
    "server.env.CUDA_LAUNCH_BLOCKING": "1",
    "server.args.enforce-eager": True,
    "server.args.no-enforce-eager": None,
}
_MOST_BOOTS = 3  # spent only while the failure stays away

# Without compiled code, a kernel's bounds check becomes one of these.
_RELATED = {*DEVICE_FAULTS, Kind.NATIVE_ABORT, Kind.PYTHON_EXCEPTION}


def diagnose(retester: Retester, original: Failure) -> Diagnosis:
    """Send the failing probe to a server with blocking launches and eager mode, and compare the two failures."""
    case = retester.case
    found = retester.retest("diagnosis", _SYNCHRONOUS, boots=min(case.boots, _MOST_BOOTS))
    failure = found.failure
    related = bool(failure and (found.effect == Effect.SAME_FAILURE or {original.kind, failure.kind} <= _RELATED))
    return Diagnosis(
        **dict(found) | {"failure": failure and failure.model_copy(update={"asynchronous": False})},
        true_frame=related and bool(failure and failure.function) and found.effect != Effect.UNTESTED,
        was_eager=retester.point(case.failing, {}).server.args.get("enforce-eager") is True,
        conclusive=case.boots <= _MOST_BOOTS,
    )
