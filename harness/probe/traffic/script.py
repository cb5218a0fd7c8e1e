"""The runner of a user's own script, as a workload."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

from harness.probe.traffic.trouble import SHORT, TroubleError

_OUTPUT_TAIL = 2000  # bytes


async def run_script(part: Mapping[str, Any], server: Mapping[str, Any], seed: int) -> "tuple[int, str]":
    """Run a part's script against the server. Return its exit status and the end of what it printed.

    The script gets the probe's settings both as `{name}` in its arguments and as `CRASHLADDER_NAME` variables.
    """
    given = {"url": server["url"], "model": server["model"], "seed": seed}
    given.update(prompt_tokens=part["shape"]["length"], max_tokens=part["shape"]["body"].get("max_tokens"))
    given.update((name, part[name]) for name in ("requests", "concurrency", "rate", "duration"))
    given = {name: "" if value is None else str(value) for name, value in given.items()}
    words = [os.path.expanduser(word) for word in part["script"]]  # noqa: PTH111
    for name, value in given.items():
        words = [word.replace("{" + name + "}", value) for word in words]
    env = dict(os.environ, OPENAI_BASE_URL=server["url"] + "/v1", OPENAI_API_KEY=server["api_key"] or "none")
    env.update((f"CRASHLADDER_{name.upper()}", value) for name, value in given.items())
    env.update(PATH=os.pathsep.join([*part["path"], env.get("PATH", os.defpath)]), VLLM_NO_USAGE_STATS="1")
    # The guard reads the script's pid. Its input closes when this process ends, even by `kill -9`, and it then ends
    # the script. The script reports that pid itself before it starts, so there is no moment when it is unguarded.
    guarding = ("/bin/sh", "-c", 'read pid && { read _; kill -s KILL -- "-$pid"; }')
    with Popen(guarding, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as guard:
        to_guard = guard.stdin.fileno() if guard.stdin else -1
        try:
            return await _run(words, env, lambda: os.write(to_guard, b"%d\n" % os.getpid()))
        finally:
            guard.kill()


async def _run(words: "list[str]", env: "dict[str, str]", before_start: Any) -> "tuple[int, str]":
    """Run a command in a session of its own, and end all of that session's group afterwards."""
    how: Any = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT, "start_new_session": True}
    try:
        process = await asyncio.create_subprocess_exec(*words, env=env, preexec_fn=before_start, **how)
    except OSError as error:
        raise TroubleError(SHORT, f"the script {words[0]} cannot be run: {error.strerror}") from None
    printed = b""
    try:
        while process.stdout and (chunk := await process.stdout.read(65536)):
            printed = (printed + chunk)[-_OUTPUT_TAIL:]
        return await process.wait(), printed.decode(errors="replace").strip()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()
