"""Runs a user's own script as a workload."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.standalone.replayer.replay import SHORT, Data, Replayer, Reply, TroubleError

OUTPUT_TAIL = 2000  # bytes
# The guard reads the script's pid. Its input closes when this process ends, even by `kill -9`, and it then ends the
# script. The script reports that pid itself before it starts, so there is no moment when it is unguarded.
GUARD = ("/bin/sh", "-c", 'read pid && { read _; kill -s KILL -- "-$pid"; }')


async def run_script(words: Sequence[str], settings: Mapping[str, Any], key: str, path: Sequence[str] = ()) -> Reply:
    """Run a script, and return its exit status and the end of what it printed.

    It gets each of the `settings`, which include the server's `url`, as `{name}` in its arguments and as the variable
    `CRASHLADDER_NAME`. Its programs are looked for in the folders of `path` first.
    """
    given = {name: "" if value is None else str(value) for name, value in settings.items()}
    words = [os.path.expanduser(word) for word in words]  # noqa: PTH111 (a word need not be a path)
    for name, value in given.items():
        words = [word.replace("{" + name + "}", value) for word in words]
    env = dict(os.environ, OPENAI_BASE_URL=given["url"] + "/v1", OPENAI_API_KEY=key, VLLM_NO_USAGE_STATS="1")
    env.update((f"CRASHLADDER_{name.upper()}", value) for name, value in given.items())
    env["PATH"] = os.pathsep.join([*path, env.get("PATH", os.defpath)])
    quiet: Data = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # The script writes its pid to the guard as it starts. If this process dies, the guard kills the script.
    with subprocess.Popen(GUARD, stdin=subprocess.PIPE, start_new_session=True, **quiet) as guard:
        to_guard = guard.stdin.fileno() if guard.stdin else -1
        try:
            return await run_in_own_session(words, env, lambda: os.write(to_guard, b"%d\n" % os.getpid()))
        finally:
            guard.kill()


async def run_in_own_session(words: Sequence[str], env: dict[str, str], before_start: Callable[[], object]) -> Reply:
    """Run a command in a session of its own, and end all of that session's group afterwards."""
    how: Data = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": env}
    try:
        process = await asyncio.create_subprocess_exec(*words, preexec_fn=before_start, start_new_session=True, **how)
    except OSError as error:
        raise TroubleError(SHORT, f"the script {words[0]} cannot be run: {error.strerror}") from None
    printed = b""
    try:
        while process.stdout and (chunk := await process.stdout.read(65536)):
            printed = (printed + chunk)[-OUTPUT_TAIL:]
        return Reply(text=printed.decode(errors="replace").strip(), exit_status=await process.wait())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


def require_success(printed: Reply) -> None:
    """Raise TroubleError if a script has failed. It may then have sent less than it should."""
    if printed.exit_status:
        last_line = printed.text.rpartition("\n")[2][-200:]
        raise TroubleError(SHORT, f"the script ended with status {printed.exit_status}: {last_line}")


def play_script(replayer: Replayer, part: Data) -> None:
    """Run a part's script. Now and then, and at its end, see whether the engine still answers."""

    async def watched() -> Reply:
        settings = {"url": replayer.url, "model": replayer.model, **part["settings"]}
        running = asyncio.ensure_future(run_script(part["script"], settings, replayer.key))
        while not (await asyncio.wait([running], timeout=replayer.patience))[0]:
            await asyncio.to_thread(replayer.canary)
        return running.result()

    printed = asyncio.run(watched())
    replayer.canary()  # a script can end with status 0 although it has killed the engine
    replayer.judge(part, printed)
    require_success(printed)
