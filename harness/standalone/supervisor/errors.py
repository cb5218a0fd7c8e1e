"""The supervisor's one error, and the running of another program, which may raise it."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence


class SupervisorError(Exception):
    """This host cannot do what was asked. The message is meant for the user."""


def output_of(words: Sequence[str], seconds: float | None = None) -> str:
    """Run a program and return its output. If it fails, raise SupervisorError with the last line of its errors."""
    try:
        done = subprocess.run(
            words,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except OSError as error:
        raise SupervisorError(f"cannot run {words[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SupervisorError(f"{words[0]} gave no answer in {seconds:g} s") from None
    if done.returncode:
        raise SupervisorError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    return done.stdout
