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
    pipes: Any = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
    try:
        process = await asyncio.create_subprocess_exec(*words, env=env, start_new_session=True, **pipes)
    except OSError as error:
        raise TroubleError(SHORT, f"the script {words[0]} cannot be run: {error.strerror}") from None
    printed, guard = b"", None
    try:
        # The guard's input closes when this process ends, even by `kill -9`, and it then ends the script.
        guarding = ("/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"', str(process.pid))
        guard = Popen(guarding, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        while process.stdout and (chunk := await process.stdout.read(65536)):
            printed = (printed + chunk)[-_OUTPUT_TAIL:]
        return await process.wait(), printed.decode(errors="replace").strip()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if guard:
            guard.kill()
            guard.communicate()
        await process.communicate()
