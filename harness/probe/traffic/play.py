"""The sender of a workload.

A workload is a tree of parts. `steps` run in order, the parts of a `mix` run at the same time, and each leaf sends
generated requests, replays captured ones, or runs a script.
"""

import asyncio
import itertools
import random
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from typing import Any, Protocol

from harness.probe.traffic import Data
from harness.probe.traffic.captured import read_captured
from harness.probe.traffic.checks import check_control, check_degenerate, check_needle, flaw_of, is_too_short_to_judge
from harness.probe.traffic.compose import Composer, prompt_length
from harness.probe.traffic.reply import Reply
from harness.probe.traffic.script import run_script
from harness.probe.traffic.trouble import ERROR, REJECTED, SHORT, WRONG, TroubleError

_COMPARED = 8  # how many requests at each end of a part are compared with the control
_MAX_IN_FLIGHT = 4096  # the limit when requests are sent at a rate that the server cannot keep up with
_LONGEST_OUTPUT = 2**20  # tokens, for a request that sets no limit
_AFTER_HANGING_UP = 0.5  # seconds for the server to notice
ROUTES = {"completions": "/v1/completions", "chat": "/v1/chat/completions", "embeddings": "/v1/embeddings"}
# A server has only the routes of its model's task. The last is for classifiers and other pooling models.
_CANARIES: "dict[str, Data]" = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1, "temperature": 0},
    "/v1/embeddings": {"input": "Hello"},
    "/pooling": {"input": "Hello"},
}


class Transport(Protocol):
    """An HTTP client for the server. Both methods raise TroubleError if the request is not served."""

    async def ask(self, route: str, body: Data) -> Data:
        """Post a request that is not streamed, and return the body of its reply."""

    def events(self, route: str, body: Data) -> AsyncGenerator[Data, None]:
        """Post a request, and yield the events of its stream, or its one body if it is not streamed."""


def _most_tokens(body: Data) -> "tuple[int, int]":
    """Return the most tokens of each sequence that a request generates, and the number of its sequences."""

    def given(*names: str) -> int:
        return max((value for name in names if type(value := body.get(name)) is int), default=0)

    prompts = body.get("prompt")
    batch = len(prompts) if isinstance(prompts, list) and prompts and type(prompts[0]) is not int else 1
    tokens = given("max_tokens", "max_completion_tokens", "max_output_tokens") or _LONGEST_OUTPUT
    return tokens, batch * (given("n") or 1)


class Player:
    """The sender of one probe's workload, which also checks the replies and counts what happened."""

    def __init__(
        self,
        transport: Transport,
        server: Mapping[str, Any],
        probe: Mapping[str, Any],
        now: "Callable[[], float]" = time.monotonic,
    ) -> None:
        """Prepare a probe, as `harness.probe.spec.probe_of` makes it.

        `server` has `url`, `model`, `api_key` and `tokens`. `probe` has `part`, `seed` and `wants`, and may have
        `reference`, `tolerated`, and `skipped` for the requests of a replay that have been dealt with.
        `now` is the watcher's clock, on which replies are timed. Requests are paced in real time.
        """
        self.transport, self.server, self.probe, self.wants = transport, server, probe, probe["wants"]
        self.composer = Composer(self._ask, server["model"], server["tokens"], probe["seed"])
        self.salt = uuid.uuid4().hex  # so that no probe finds another's prompts in the prefix cache
        self.in_flight: set[Reply] = set()
        self.at_failure: list[Reply] = []  # the reply that went wrong, and then the others in flight
        self.outputs: dict[str, Reply] = {}  # by request name; filled only if this probe is the control
        self.rejected: set[str] = set()  # the names of the replayed requests that the server rejected
        self.replayed: set[str] = set()  # the names of those that it served or rejected
        self.unsent: set[int] = set()  # the lines of a replay that have not been sent yet
        self.stopped_early = False
        self.flaw: str | None = None  # of the first generated request's reply
        self.wanted = 0  # the most tokens that the requests sent so far can generate
        self.sent = self.canaries = self.generated = self.prompt_tokens = 0
        self.asking = self.scripts = 0  # the tokenizer calls and the scripts that are in progress
        self.stride = 1  # the most tokens that arrived at once
        self.now = now
        self.started = self.heard_at = now()
        self.first_token: float | None = None
        self.tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Send the whole workload. At the first error, cancel everything in flight and raise that error."""
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        whole = self.spawn(self._play(self.probe["part"]))
        whole.add_done_callback(lambda _: None if self.over.done() else self.over.set_result(None))
        try:
            await self.over
        finally:
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Start `work` in the background. If it raises an error, `run` ends with that error."""

        def ended(task: "asyncio.Task[None]") -> None:
            self.tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not self.over.done():
                self.over.set_exception(error)

        self.tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(ended)
        return task

    async def _play(self, part: Data) -> None:
        """Wait for a part's idle time, and then send the part."""
        await asyncio.sleep(part["idle"] or 0)
        if "steps" in part:
            for step in part["steps"]:
                await self._play(step)
        elif "mix" in part:
            await asyncio.gather(*[self.spawn(self._play(each)) for each in part["mix"]])
        elif part["script"]:
            await self._play_script(part)
        elif part["replay"] or part["captured"]:
            await self._play_captured(part)
        else:
            await self._play_generated(part)

    async def _send_paced(self, part: Data, numbers: Any, send: Any) -> None:
        """Call `send` with each number, at the part's concurrency or at its rate, until its duration is over.

        At a rate, the gaps between requests are those of a Poisson process.
        """
        rng, due = random.Random(f"{self.probe['seed']}/{part['name']}"), time.monotonic()
        deadline = due + (part["duration"] or float("inf"))
        slots = asyncio.Semaphore(_MAX_IN_FLIGHT if part["rate"] else part["concurrency"])
        running: set[asyncio.Task[None]] = set()
        for number in numbers:
            if part["rate"]:
                await asyncio.sleep(min(due, deadline) - time.monotonic())
                due += rng.expovariate(part["rate"])
            await slots.acquire()
            if time.monotonic() >= deadline or self.over.done():
                break
            running.add(task := self.spawn(send(number)))
            task.add_done_callback(running.discard)
            task.add_done_callback(lambda _: slots.release())
        await asyncio.gather(*running)

    async def _play_generated(self, part: Data) -> None:
        """Build and send the requests of a part that generates its prompts."""
        shape = part["shape"]
        # The first requests are built beforehand, so that they reach the server together.
        ready = {n: await self.composer.opening(shape, f"{part['name']}{n}", n) for n in range(part["concurrency"])}

        async def send(number: int) -> None:
            name = f"{part['name']}{number}"
            opening = ready.pop(number, {}) or await self.composer.opening(shape, name, number)
            await self._converse(part, name, number, opening)

        await self._send_paced(part, itertools.count() if part["duration"] else range(part["requests"]), send)
        await asyncio.sleep(0 if shape["hang_up_after"] is None else _AFTER_HANGING_UP)

    async def _converse(self, part: Data, name: str, number: int, opening: Data) -> None:
        """Send a generated request and any further turns of its conversation, and check each reply."""
        shape = part["shape"]
        salt = f"{self.salt}-{number % shape['prefixes'] if shape['shared'] else name}"
        body = {"model": self.server["model"], "cache_salt": salt, **shape["body"], **opening}
        code, length = self.composer.needle_code(shape, name, number), prompt_length(shape, self.probe["seed"], name)
        compared = self.wants["control"] and not _COMPARED <= number < part["requests"] - _COMPARED
        keep = bool(code or compared or self.wants["degenerate"] or shape["turns"] > 1)
        for turn in range(shape["turns"]):
            reply = Reply(f"{name}, turn {turn + 1}" if turn else name, None if turn else length, keep)
            if await self._send(ROUTES[shape["api"]], body, reply, shape["hang_up_after"]):
                if shape["hang_up_after"] is not None:
                    raise TroubleError(SHORT, "the reply ended before the client could hang up")
                reply.require_whole(body)
                self.stopped_early |= reply.generated < body.get("max_tokens", 0)
                if self.sent == 1:
                    self.flaw = flaw_of(reply)
                self._check_output(reply, None if turn else code, compared and not turn)
            if turn + 1 < shape["turns"]:
                asked = await self.composer.follow_up(shape, f"{name}/{turn}")
                body = dict(body, messages=[*body["messages"], {"role": "assistant", "content": reply.content}, asked])

    def _check_output(self, reply: Reply, code: "str | None", compared: bool) -> None:
        """Run the probe's checks on a reply. If this probe is the control, store a `compared` reply instead."""
        reference = self.probe.get("reference")
        if compared and reference is None:
            self.outputs[reply.name] = reply
            return
        self.at_failure = [reply, *self.in_flight]
        if code:
            check_needle(reply, code)
        if self.wants["degenerate"]:
            check_degenerate(reply)
        if compared and reference and reply.name in reference:
            check_control(reply, reference[reply.name])
        self.at_failure = []

    async def _play_captured(self, part: Data) -> None:
        """Replay captured requests.

        The server may always have rejected some of them, so those are noted and the rest are still sent. A rejection is
        an error only if every request is rejected, or if the probe has a `tolerated` list that lacks it. A request on
        that list may also get an error.
        """
        captured = part["captured"] or read_captured(part["replay"])
        lines = part["only"] or list(captured)
        if len(lines) < part["concurrency"] and not (part["duration"] or part["only"]):
            raise TroubleError(SHORT, f"{len(lines)} requests cannot be sent {part['concurrency']} at once")
        tolerated, skipped, rejections = self.probe.get("tolerated"), self.probe.get("skipped", ()), {}
        left = [line for line in lines if f"{part['name']}line {line}" not in skipped]
        self.unsent.update(left)

        async def send(line: int) -> None:
            self.unsent.discard(line)
            route, body = captured[line]["route"], dict(captured[line]["body"], model=self.server["model"])
            reply = Reply(f"{part['name']}line {line}", None, self.wants["degenerate"])
            if route.endswith(("completions", "responses")):
                body["cache_salt"] = self.salt + str(body.get("cache_salt") or "")
            try:
                await self._send(route, body, reply)
            except TroubleError as trouble:
                is_known = reply.name in (tolerated or ()) and trouble.ending in (REJECTED, ERROR)
                if not (is_known or (trouble.ending == REJECTED and tolerated is None)):
                    raise
                rejections[line], self.at_failure = trouble, []
                self.rejected.add(reply.name)
            if reply.finish and not is_too_short_to_judge(reply):
                self._check_output(reply, code=None, compared=False)
            if not part["duration"]:
                self.replayed.add(reply.name)

        await self._send_paced(part, itertools.cycle(left) if part["duration"] else left, send)
        if set(lines) <= set(rejections):
            raise rejections[lines[0]]

    async def _play_script(self, part: Data) -> None:
        """Run a part's script, and then check that the engine is alive and that the script succeeded."""
        self.scripts += 1
        status, printed = await run_script(part, self.server, self.probe["seed"])
        self.scripts -= 1
        await self.canary()  # a script can end with status 0 although it has killed the engine
        detail = f"the script ended with status {status}"
        if status and self.wants["script_passes"]:
            raise TroubleError(WRONG, detail, "script-failed", printed)
        if status:
            raise TroubleError(SHORT, detail + ": " + printed.rpartition("\n")[2][-200:])

    async def canary(self) -> None:
        """Send one tiny request, to see whether the engine is alive. Try each kind until the server takes one."""
        self.canaries += 1
        rejections = []
        for route, fields in _CANARIES.items():
            reply = Reply("after the script", None, keep=False)
            try:
                await self._send(route, {"model": self.server["model"], **fields}, reply)
                return
            except TroubleError as trouble:
                if trouble.ending != REJECTED:
                    raise
                rejections.append(trouble)
                self.sent, self.at_failure = self.sent - 1, []  # it never reached the engine
        self.canaries -= 1
        raise rejections[0]

    async def _ask(self, route: str, body: Data) -> Data:
        """Call the server's tokenizer, and note meanwhile that a reply is awaited."""
        self.asking += 1
        try:
            return await self.transport.ask(route, body)
        finally:
            self.asking, self.heard_at = self.asking - 1, self.now()

    async def _send(self, route: str, body: Data, reply: Reply, hang_up_after: "int | None" = None) -> bool:
        """Send one request and gather its reply. Return False if the client hung up, after `hang_up_after` tokens."""
        began, events = self.now(), self.transport.events(route, body)
        self.sent += 1
        self.heard_at = self.heard_at if self.in_flight else began
        self.in_flight.add(reply)
        reply.wanted, sequences = _most_tokens(body)
        self.wanted += reply.wanted * sequences
        left = (4 * reply.wanted + 64) * sequences  # some APIs send several events for one token
        try:
            async for event in events:
                before, moves, left = reply.generated, reply.moves, left - 1
                if left < 0:
                    raise TroubleError(SHORT, "the stream went on far past the tokens that were asked for")
                if reply.add(event):
                    self.first_token = self.first_token or self.now() - began
                # Other APIs have events of their own, which are not read, and so each is taken for progress.
                if reply.moves > moves or not route.endswith("completions"):
                    self.heard_at = self.now()
                self.generated += reply.generated - before
                self.stride = max(self.stride, reply.generated - before)
                if hang_up_after is not None and reply.generated >= hang_up_after and not reply.finish:
                    return False
            if route.endswith("completions"):
                reply.require_ended()
            self.prompt_tokens = (reply.usage or {}).get("prompt_tokens") or self.prompt_tokens
            return True
        except TroubleError:
            self.at_failure = self.at_failure or [reply, *self.in_flight - {reply}]
            raise
        finally:
            self.in_flight.discard(reply)
            await events.aclose()
