"""The errors that crashladder raises on purpose. Any other exception is a bug in it."""

from enum import IntEnum


class CrashladderError(Exception):
    """An error whose message is meant for the user."""


class UsageError(CrashladderError):
    """The request makes no sense as given; nothing was started."""


class ScenarioError(UsageError):
    """A scenario is wrong. The message has one `file:line: cause` for each mistake."""


class UntestableError(CrashladderError):
    """The host or the harness stands in the way. It says nothing about vLLM."""


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INTERNAL_ERROR = 70
    UNTESTABLE = 125
    INTERRUPTED = 130
    ABORT_BISECTION = 255  # git would take 2 or 70 for a bad commit
