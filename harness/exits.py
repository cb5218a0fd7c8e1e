"""Exit statuses. Scripts depend on them."""

from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INTERNAL_ERROR = 70
    UNTESTABLE = 125
    INTERRUPTED = 130
    ABORT_BISECTION = 255  # git would take 2 or 70 for a bad commit
