"""The errors that crashladder raises on purpose, and its exit statuses. Any other exception is a bug."""

from enum import IntEnum


class CrashladderError(Exception):
    """An error whose message is meant for the user: the problem, and then its cure if one is known."""

    def __init__(self, problem: str = "", cure: str = "") -> None:
        super().__init__(f"{problem}; {cure}" if cure else problem)
        self.problem, self.cure = problem, cure


class UsageError(CrashladderError):
    """The command or its arguments are not valid. Nothing was started."""


class ScenarioError(UsageError):
    """A scenario is not valid. The message has one `file:line: cause` for each mistake."""


class UntestableError(CrashladderError):
    """A problem with the host or with crashladder prevents the test. It says nothing about vLLM."""


class MissingBuildError(UntestableError):
    """vLLM's index has no wheel of this build. A ladder steps over it at no cost."""


class OutOfReachError(UntestableError):
    """The place that all builds come from does not answer, so no other build is worth trying."""


class ExitStatus(IntEnum):
    """The exit statuses of the commands. `git bisect run` reads 0 as good, 1 as bad and 125 as skip."""

    OK = 0
    FAILED = 1
    USAGE = 2
    INTERNAL_ERROR = 70
    UNTESTABLE = 125
    INTERRUPTED = 130
    ABORT_BISECTION = 255  # stops `git bisect run`, which would read 2 or 70 as a bad commit
