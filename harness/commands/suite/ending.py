"""How a command or a task of a suite ended. It imports little, because the command line always loads it."""

import errno
import os
import traceback
from dataclasses import dataclass

from harness.base.errors import ExitStatus, UntestableError, UsageError
from harness.base.redact import Redactor

# A path that fails in one of these ways is a matter of the host, such as a home folder that cannot be written.
_UNUSABLE = {errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EROFS, errno.ENOSPC, errno.EDQUOT}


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
            status = ExitStatus.USAGE if isinstance(error, UsageError) else ExitStatus.UNTESTABLE
            return cls(status, Redactor(os.environ.items()).text(str(error)))
        if isinstance(error, OSError) and error.filename and error.errno in _UNUSABLE:
            return cls(ExitStatus.UNTESTABLE, f"cannot use {error.filename}: {error.strerror}")
        trace = "".join(traceback.format_exception(error))
        return cls(ExitStatus.INTERNAL_ERROR, Redactor(os.environ.items()).text(trace))
