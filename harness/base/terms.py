"""The terms that scenarios, the search and results share."""

from collections.abc import Callable
from enum import StrEnum

Say = Callable[[str], None]  # shows a progress message, which replaces the previous one


class Symptom(StrEnum):
    """How a failure looked from outside the server."""

    CRASH = "crash"
    HANG = "hang"
    BOOT = "boot"
    REQUEST_ERROR = "request-error"
    WRONG_OUTPUT = "wrong-output"
    SANITIZER = "sanitizer"  # it saw a fault inside the server, which went on
    HOST_RESET = "host-reset"


class Kind(StrEnum):
    """The cause of a failure, as read from the log. Each check on the output names a kind of its own."""

    ILLEGAL_MEMORY_ACCESS = "illegal-memory-access"
    DEVICE_SIDE_ASSERT = "device-side-assert"
    GPU_FAULT = "gpu-fault"
    OUT_OF_BOUNDS = "out-of-bounds"
    NON_FINITE = "non-finite"
    PYTHON_EXCEPTION = "python-exception"
    OUT_OF_MEMORY = "out-of-memory"
    NCCL_ERROR = "nccl-error"
    WORKER_DIED = "worker-died"
    RPC_TIMEOUT = "rpc-timeout"
    SEGFAULT = "segfault"
    NATIVE_ABORT = "native-abort"
    HANG = "hang"  # only of a log. A run saves a hang as its symptom, with the kind that the log gives, or `unknown`
    CONFIG_ERROR = "config-error"
    HOST_ERROR = "host-error"
    UNKNOWN = "unknown"
    NONE = "none"


# After a kernel faults, the next library call reports that in its own words. So one bug can show as any of these.
DEVICE_FAULTS = frozenset({Kind.ILLEGAL_MEMORY_ACCESS, Kind.DEVICE_SIDE_ASSERT, Kind.GPU_FAULT})
SANITIZER_KINDS = (Kind.OUT_OF_BOUNDS, Kind.NON_FINITE)


class Conclusion(StrEnum):
    """What a search found about the values of its axis."""

    BOUNDARY = "boundary"
    BAND = "band"
    NO_FAILURE = "no-failure"
    ALWAYS_FAILS = "always-fails"
    SCATTERED = "scattered"
    CUMULATIVE = "cumulative"
    FLAKY = "flaky"
    INCONCLUSIVE = "inconclusive"


class Variation(StrEnum):
    """What makes one value pass at one time and fail at another."""

    BOOT = "boot"  # something that is settled when the server starts
    WARMTH = "warmth"  # a server fails earlier in its first request
    FIRST_REQUEST = "first-request"  # a server fails only in its first request
    PROMPT = "prompt"  # the same prompt always does the same
    CHANCE = "chance"


class Likeness(StrEnum):
    """Whether two failures are one bug."""

    SAME = "same"
    DIFFERENT = "different"
    UNKNOWN = "unknown"  # the logs do not tell
