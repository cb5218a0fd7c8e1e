"""How a command or a task of a suite ended. It imports little, because the command line always loads it."""

import os
import traceback
from dataclasses import dataclass

from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.redact import Redactor


@dataclass(frozen=True)
class Ending:
    """How a piece of work ended, apart from what its run folder records."""

    status: ExitStatus = ExitStatus.OK
    trouble: str = ""  # why it did not run, or did not finish
    note: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Ending":
        """Return the exit status and the message for an error. An unexpected one is a bug, and gets its traceback."""
        if isinstance(error, UsageError | UntestableError):
            return cls(ExitStatus.USAGE if isinstance(error, UsageError) else ExitStatus.UNTESTABLE, str(error))
        trace = "".join(traceback.format_exception(error))
        return cls(ExitStatus.INTERNAL_ERROR, Redactor(os.environ.items()).text(trace))
