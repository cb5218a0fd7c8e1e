"""The file locks that keep two runs off one GPU, whoever started them and from whichever node."""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from .errors import SupervisorError

# All users and jobs of the machine must lock in one place. TMPDIR would not do, because a job may have its own.
_LOCKS = "/tmp"
_POLL = 0.25


def take(
    count: int, used_memory: Callable[[], Mapping[str, int]], waiting: Callable[[], None], held: ExitStack
) -> set[str]:
    """Lock the `count` emptiest GPUs that no run holds, until `held` is closed. Return their UUIDs.

    `used_memory` returns the bytes in use on each GPU that may be taken, by UUID. While too few are free, `waiting` is
    called again and again, and may raise. No lock is held meanwhile, so two runs never each hold half of their need.
    """
    while True:
        used = used_memory()
        with ExitStack() as locks:
            taken: set[str] = set()
            for uuid in sorted(used, key=lambda uuid: used[uuid] >> 30):  # in whole GiB, so idle GPUs keep their order
                if len(taken) < count and try_lock(uuid, locks):
                    taken.add(uuid)
            if len(taken) == count:
                held.push(locks.pop_all())
                return taken
        waiting()
        time.sleep(_POLL * (1 + os.getpid() % 7 / 7))  # so that two waiting runs do not retry in step


def try_lock(uuid: str, held: ExitStack) -> bool:
    """Lock a GPU until `held` is closed. Return False if another run holds it. Raises SupervisorError."""
    name = re.sub(r"[^\w-]", "_", uuid)
    path = f"{_LOCKS}/crashladder-{name}.lock"
    try:
        # Create the file in a separate step: another user's file in /tmp can be opened, but not with O_CREAT.
        with suppress(FileExistsError):
            made = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
            os.fchmod(made, 0o644)
            os.close(made)
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise SupervisorError(f"cannot lock {path}, which keeps two runs off one GPU: {error.strerror}") from None
    return True
