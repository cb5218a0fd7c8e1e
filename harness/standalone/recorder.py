"""Records a vLLM server's launch and its recent requests, so that `crashladder import FOLDER` can replay a crash.

Put this file on the server's PYTHONPATH, set CRASHLADDER_RECORD_DIR to a folder on a local disk that outlives the
container, and add `--middleware recorder.Recorder`. It needs only Python 3.9.

THE FILES HOLD YOUR USERS' TEXT: the body of each request, but no header and no reply. Only their owner can read them.
A request is deleted 10 to 12 minutes after it came. What a server leaves when it stops or hangs stays for 7 days.

Each start of a server has a folder, and each of its API processes has numbered files there. A file starts with the
launch. Any other line is a request (JSON, a tab, and the body), or says how one ended, or when the server was told
to stop. A request is written before vLLM gets it, so it outlives the process.
"""

from __future__ import annotations

import asyncio
import fcntl
import functools
import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1
KEPT_SECONDS = 10 * 60
KEPT_BYTES = 128 * 2**20  # for each API process, besides the requests that are still in flight
KEPT_AFTER_FAILURE_SECONDS = 7 * 24 * 3600
KEPT_OF_STOPPED_BYTES = 2**30  # for all the servers that have stopped, besides the last
LARGEST_BODY = 16 * 2**20
SERVER_FOLDERS = "server-" + "[0-9a-f]" * 12
PAUSED = "paused"  # ends the name of an empty file, which a process has while it records nothing
REPLAY = "replay-"  # starts the name of a file that `crashladder import` writes beside the others

_NEW_FILE = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL
_FILES = 8  # among which KEPT_BYTES are shared, since only a whole file can be deleted
_TICK_SECONDS = 60  # between new files, and before another try after trouble
_SLOW_SECONDS = 0.25  # a disk that takes longer than this for one step holds the requests up
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_DISK = re.compile(  # a write there can wait for ever. FUSE is mostly a bucket or a share
    r"nfs4?|cifs|smb3|afs|ceph|lustre|gpfs|beegfs|wekafs|panfs|fuse(?:\.(?!fuse-overlayfs|grpcfuse).*)?"
)
_ROUTE = re.compile(  # those that run the model. Only the bodies of the first line's can be replayed
    r"/(?:(completions|embeddings|responses|messages|score|rerank)"
    r"|pooling|classify|audio/\w+|invocations|completions/batch|generate|embed|v2/chat|generative_scoring)/?$"
)
_TOKEN_COUNT = re.compile(rb'"(prompt|input|completion|output)_tokens": ?(\d{1,9})')
_SETTING = re.compile(r"(?:VLLM|NCCL|CUDA|PYTORCH|TORCH|TRITON|FLASHINFER|GLOO|OMP|UCX|HIP|HSA|ROCR)|HF_HUB_OFFLINE$")
_CREDENTIAL = re.compile(
    r"""(?: keys? | (?<!from_)(?<![be]os_)token | pass | pwd | [_-]pat | dsn | auth\w* | headers? | sig(?:nature)?
          | cookies? | key.id | connection.string | ^--api.k\w* | ^--hf.t\w* ) (?:_value)? (?:_\d+)? ["'\\]* \s* [:=]
      | (?: secret | passw | passphrase | credential | webhook ) [\w.-]* ["'\\]* \s* [:=]
      | (?<![a-z]) (?: keys? | tokens? | pass | auth | headers | cookies? ) [_-] [\w-]* ["'\\]* \s* [:=]
        [\s"'\\]* (?! [\d.,]+[km]? (?![\w-]) ) [^\s"'\\{\[,}]{6}  # inside a name, it counts if the value is no number
      | :// [^/\s]* @ | \b (?: hf_ | gh[pousr]_ | github_pat_ | glpat- | sk- | xox[abp]- | eyJ ) [\w-]{20}
    """,
    re.IGNORECASE | re.VERBOSE,
)

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class Recorder:
    """ASGI middleware. Whatever goes wrong in it costs only the recording."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self.app = app
        self._files = _Files()
        self._numbers = itertools.count(1)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._said: set[str] = set()
        self._paused_until = 0.0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Pass a request and its reply on unchanged, and record the request and how it ended."""
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._tick(self._loop)
            self._notice_stopping(self._loop)
        if scope.get("method") != "POST" or not (route := _ROUTE.search(scope.get("path", ""))):
            return await self.app(scope, receive, send)
        request = _Request(next(self._numbers), scope["path"], send)

        async def receiving() -> Message:
            message = await receive()
            self._safely(self._received, request, message, bool(route[1]))
            return message

        try:
            await self.app(scope, receiving, request.send)
        except BaseException as error:  # a server that stops cancels its requests
            request.status = 500
            if type(error).__name__ == "ClientDisconnect":  # Starlette's, where `send` fails after a hang-up
                request.hang_up()
            raise
        finally:
            self._safely(self._ended, request, scope)

    def _notice_stopping(self, loop: asyncio.AbstractEventLoop) -> None:
        """Record a SIGTERM on its way to vLLM's own handler. What follows it looks like a crash, and is none."""

        def noting(number: int, frame: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._safely, self._write, b'{"stopped": %f}\n' % time.time())
            handler(number, frame)

        handler: Any = signal.getsignal(signal.SIGTERM)
        if callable(handler):
            with suppress(ValueError):  # in any thread but the first
                signal.signal(signal.SIGTERM, noting)
                signal.siginterrupt(signal.SIGTERM, False)  # as the event loop had set it

    def _received(self, request: _Request, message: Message, keeps_body: bool) -> None:
        """Gather a request's body, and write the request once it is whole."""
        if message["type"] == "http.disconnect":
            request.hang_up()
            return
        request.size += len(message.get("body", b""))
        if request.size > LARGEST_BODY:
            request.parts.clear()
            self._say_once(f"a body of over {LARGEST_BODY // 2**20} MiB was left out")
        elif keeps_body:
            request.parts.append(message.get("body", b""))
        if not message.get("more_body"):
            request.is_whole = True
            self._files.in_flight[request.number] = (line := request.as_line(), self._files.number)
            self._write(line)

    def _ended(self, request: _Request, scope: Message) -> None:
        if request.is_whole:
            self._files.in_flight.pop(request.number, None)
            ending = request.ending(is_dead=request.status >= 500 and _is_engine_dead(scope))
            if ending["failed"] or ending["hung_up"] or request.status < 400:  # a refusal shows nothing of the engine
                self._files.is_serving = not (ending["failed"] or ending["hung_up"])
            self._write(json.dumps(ending).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        if time.monotonic() < self._paused_until:
            self._files.lost += 1
        else:
            self._on_disk(self._files.write, line)

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        """Delete what is too old, even if no request comes."""
        loop.call_later(_TICK_SECONDS, self._tick, loop)
        if time.monotonic() >= self._paused_until:
            self._safely(self._on_disk, self._files.tidy)

    def _on_disk(self, step: Callable[..., None], *arguments: Any) -> None:
        """Take a step that uses the disk. If it fails or is slow, leave the disk alone for a while."""
        began = time.monotonic()
        try:
            step(*arguments)
        except Exception:
            self._files.lost += 1
            self._pause(_TICK_SECONDS)
            raise
        if (seconds := time.monotonic() - began) > _SLOW_SECONDS:
            self._pause(100 * seconds)  # so the disk takes little of the time
            self._say_once("the disk is slow, so some requests are left out")

    def _pause(self, seconds: float) -> None:
        self._paused_until = time.monotonic() + seconds
        self._files.is_torn = True
        with suppress(OSError):  # even a full disk has room for an empty file
            self._files.path(PAUSED).touch(0o600)

    def _safely(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            step(*arguments)
        except Exception as error:  # only the system's words are shown, since others might quote a request
            cause = error.strerror if isinstance(error, OSError) else f"it has a bug ({type(error).__name__})"
            self._say_once(f"requests are left out for now: {cause}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logging.getLogger("vllm.recorder").warning("crashladder's recorder: %s", text)


class _Request:
    """What has been seen of one request and its reply."""

    __slots__ = (
        "_send",
        "hung_up",
        "is_answered",
        "is_whole",
        "number",
        "parts",
        "path",
        "sent",
        "size",
        "status",
        "usage",
    )

    def __init__(self, number: int, path: str, send: Send) -> None:
        self.number, self.path, self._send = number, path, send
        self.parts: list[bytes] = []  # of its body
        self.size = self.status = 0
        self.sent = 0  # chunks of the reply, before its last
        self.usage = b""  # the last of them with token counts
        self.is_whole = self.is_answered = False
        self.hung_up: float | None = None  # when

    def send(self, message: Message) -> Awaitable[None]:
        """Pass on a part of the reply. This runs for every token, so it is no coroutine, and touches little memory."""
        body = message.get("body")
        if message.get("more_body"):
            self.sent += 1
        elif "status" in message:
            self.status = message["status"]
        else:
            self.is_answered = True
        if type(body) is bytes:  # nothing here can then raise
            if body.startswith((b'data: {"error"', b"event: error")):  # in a stream, it comes after the status 200
                self.status = int(code[1]) if (code := re.search(rb'"code": ?([45]\d\d)\b', body)) else 500
            elif body.rfind(b'_tokens"') >= 0:
                self.usage = body
        return self._send(message)

    def hang_up(self) -> None:
        if not (self.is_answered or self.hung_up):
            self.hung_up = time.time()

    def as_line(self) -> bytes:
        """Return the line for the request. Its body is not parsed: to JSON, a carriage return is as a line feed."""
        body = b"".join(self.parts).replace(b"\n", b"\r")
        self.parts.clear()
        return b"%s\t%s\n" % (json.dumps({"id": self.number, "at": time.time(), "url": self.path}).encode(), body)

    def ending(self, *, is_dead: bool) -> Message:
        """Return the record of how the request ended. It has token counts if the reply gave them."""
        ending = {"id": self.number, "end": time.time(), "status": self.status, "hung_up": self.hung_up}
        is_error = is_dead or (self.status >= 500 and self.status != 503)  # a full queue gives 503
        ending |= {"failed": is_error and not self.hung_up, "engine_dead": is_dead, "chunks": self.sent}
        if (at := self.usage.rfind(b'"usage"')) >= 0:
            for name, count in _TOKEN_COUNT.findall(self.usage, at, at + 400):
                ending["prompt_tokens" if name in (b"prompt", b"input") else "output_tokens"] = int(count)
        return ending


class _Files:
    """The files of this process. It holds a lock on the newest, which shows that it is alive."""

    def __init__(self) -> None:
        self.in_flight: dict[int, tuple[bytes, int]] = {}  # by request, its line and the number of the file with that
        self.is_serving = True  # while it is not, what led up to the failure is kept
        self.is_torn = False  # the newest file may end in the middle of a line, or lines are missing after it
        self.lost = 0  # lines
        self.number = 0  # of the newest file
        self._descriptor: int | None = None
        self._written = 0  # bytes of new lines in the newest file
        self._older: deque[tuple[int, float, int]] = deque()  # each other file's number, closing time and new bytes
        self._process = os.urandom(4).hex()
        self._started = time.time()

    def write(self, line: bytes) -> None:
        if self._descriptor is None or self.is_torn or self._written >= KEPT_BYTES // _FILES:
            self._start_file()
            self._delete_old()
        self._append(line)
        self._written += len(line)

    def tidy(self) -> None:
        """Start a new file if the newest has any request or is gone, and delete what is past the limits."""
        try:
            if self.is_torn or self._written or not self.path(self.number).exists():
                self._start_file()
        finally:  # on a full disk too
            self._delete_old()
            _delete_stopped(_folder())

    def path(self, name: int | str) -> Path:
        name = name if name == PAUSED else f"{name:08}"
        return _folder() / f"{self._process}-{name}.jsonl"

    def _append(self, line: bytes) -> None:
        assert self._descriptor is not None
        if os.write(self._descriptor, line) < len(line):
            raise OSError(0, "No space left on device")

    def _start_file(self) -> None:
        """Start a file with the launch. After a gap, write again each request that is still in flight."""
        had_gap, self.is_torn = self.is_torn, True
        if self.number > (self._older[-1][0] if self._older else 0):
            self._older.append((self.number, time.monotonic(), self._written))
        path = self.path(self.number + 1)
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        earlier, self._descriptor = self._descriptor, os.open(path, _NEW_FILE, 0o600)
        try:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # By the inode, a reader can tell the file from a copy, which has no lock even while the server runs.
            about = {"recorder": FORMAT, "started": self._started, "inode": path.stat().st_ino, "lost": self.lost}
            self._append(json.dumps(about | _launch()).encode() + b"\n")
            self.number, self._written = self.number + 1, 0
        except Exception:
            earlier, self._descriptor = self._descriptor, earlier
            path.unlink(missing_ok=True)
            raise
        finally:
            if earlier is not None:
                os.close(earlier)
        if had_gap:
            self._write_again(up_to=self.number)
            self.path(PAUSED).unlink(missing_ok=True)
        self.is_torn = False

    def _write_again(self, up_to: int) -> None:
        """Write into the newest file each request in flight that was last written in a file `up_to` this number."""
        for request, (line, file) in self.in_flight.items():
            if file <= up_to:
                self._append(line)
                self.in_flight[request] = (line, self.number)
                self._written = self._written or 1  # so that this file is closed, and deleted in its turn

    def _delete_old(self) -> None:
        """Delete the files that are past a limit, without losing a request that is still in flight."""
        oldest_kept = time.monotonic() - (KEPT_SECONDS if self.is_serving else KEPT_AFTER_FAILURE_SECONDS)
        room = KEPT_BYTES - KEPT_BYTES // _FILES
        while self._older and (self._older[0][1] < oldest_kept or sum(each[2] for each in self._older) > room):
            if not self.is_torn:
                self._write_again(up_to=self._older[0][0])
            self.path(self._older[0][0]).unlink(missing_ok=True)
            self._older.popleft()


def _is_engine_dead(scope: Message) -> bool:
    """Return True if vLLM knows that its engine has died."""
    with suppress(AttributeError, KeyError):
        return scope["app"].state.engine_client.errored is True
    return False


def _folder() -> Path:
    """Return the folder for this start of the server. Its API processes share a random key, which names the folder."""
    if not (root := os.environ.get("CRASHLADDER_RECORD_DIR")):
        raise OSError(0, "CRASHLADDER_RECORD_DIR is not set")
    if kind := _network_disk(root):
        raise OSError(0, f"CRASHLADDER_RECORD_DIR is on {kind}, which could hold the server up; use a local disk")
    digest = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()
    return Path(root).expanduser() / f"server-{digest[:12]}"


@functools.cache
def _network_disk(root: str) -> str | None:
    """Return the kind of file system that a folder is on, if that is a network's. It is then never touched."""
    mounts = os.fsdecode(_MOUNTS.read_bytes()).splitlines() if _MOUNTS.exists() else []
    kinds = {place.replace("\\040", " "): kind for _, place, kind, *_ in (line.split(" ") for line in mounts)}
    for resolve in (os.path.abspath, os.path.realpath):  # only the second reads the disk
        path = Path(resolve(Path(root).expanduser()))
        kind = next((kinds[str(each)] for each in (path, *path.parents) if str(each) in kinds), "")
        if _NETWORK_DISK.fullmatch(kind):
            return kind
    return None


def is_locked(file: Path) -> bool:
    """Return True if a running process is writing to a file of a recording."""
    with file.open("rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _delete_stopped(own: Path) -> None:
    """Delete the folders of the servers that have stopped, once they are too old or together too large.

    A replay in this server's own folder is deleted at the same age.
    """
    stopped, oldest_kept = [], time.time() - KEPT_AFTER_FAILURE_SECONDS
    for file in own.glob(f"{REPLAY}*.jsonl"):
        with suppress(OSError):
            if file.stat().st_mtime < oldest_kept:
                file.unlink()
    for folder in own.parent.glob(SERVER_FOLDERS):
        with suppress(OSError):  # another process may be deleting it too
            files = list(folder.glob("*.jsonl"))
            if folder != own and files and not any(map(is_locked, files)):
                states = [file.stat() for file in files if not file.name.startswith(REPLAY)] or [folder.stat()]
                stopped.append((max(each.st_mtime for each in states), sum(each.st_size for each in states), files))
    newer_bytes = 0
    for changed, size, files in sorted(stopped, reverse=True):
        if newer_bytes > KEPT_OF_STOPPED_BYTES or changed < oldest_kept:
            with suppress(OSError):
                for file in files:
                    file.unlink(missing_ok=True)
                files[0].parent.rmdir()
        newer_bytes += size


@functools.cache
def _launch() -> Message:
    """Return where and how vLLM was started, with its variables and its --config file, but without any credential.

    `withheld` names each setting that is left out for that reason.
    """
    settings: list[list[str]] = [[]]  # each flag with its values
    for word in sys.argv[1:]:
        settings += [[]] if re.match(r"--?[A-Za-z]", word) else []
        settings[-1].append(word)
    config = ""
    for flag, file in (each for each in settings if len(each) == 2):
        with suppress(OSError, ValueError):
            config = Path(file).read_text("utf-8") if flag == "--config" else config
    entries = re.split(r"(?m)^(?=[^\s-])", re.sub(r"(?m)^#.*\n?", "", config))  # each top key, with all under it
    variables = [f"{name}={value}" for name, value in os.environ.items() if _SETTING.match(name)]
    withheld = []

    def is_safe(first: str, *values: str) -> bool:
        between = "=" if re.fullmatch(r"-[^=]*", first) else " "
        if secret := _CREDENTIAL.search(first + between + " ".join(values)):
            withheld.append(re.split(r"[=:\s]", first)[0])
        return not secret

    return {
        "vllm": getattr(sys.modules.get("vllm"), "__version__", None),
        "folder": os.path.realpath("."),
        "venv": [sys.prefix, Path(sys.prefix).stat().st_ino] if sys.prefix != sys.base_prefix else None,
        "arguments": [word for each in settings if each and is_safe(*each) for word in each],
        "variables": dict(each.split("=", 1) for each in variables if is_safe(each)),
        "config": "".join(each for each in entries if is_safe(each)),
        "withheld": withheld,
    }
