"""Sends a workload. It is a tree of parts: `steps` in order, a `mix` at once, and leaves that send requests."""

import asyncio
import itertools
import random
import time
import uuid
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, Protocol

from harness.probe.traffic.captured import read_captured
from harness.probe.traffic.checks import check_control, check_degenerate, check_needle, is_too_short_to_judge
from harness.probe.traffic.compose import Composer
from harness.probe.traffic.reply import Answer
from harness.probe.traffic.script import run_script
from harness.probe.traffic.trouble import REJECTED, SHORT, WRONG, TroubleError

Data = dict[str, Any]

_COMPARED = 8  # of each part's requests, this many first and last ones are set against a control
_MOST_IN_FLIGHT = 4096  # at a rate that the server cannot keep up with
_AFTER_HANGING_UP = 0.5  # seconds for the server to notice
_CANARY = {"prompt": "Hello", "max_tokens": 1, "temperature": 0}


class Transport(Protocol):
    """Both raise TroubleError."""

    async def ask(self, route: str, body: Data) -> Data: ...

    def events(self, route: str, body: Data) -> AsyncGenerator[Data, None]:
        """Those of a stream, or the one body of a reply that is not streamed."""


class Player:
    def __init__(self, transport: Transport, server: Mapping[str, Any], probe: Mapping[str, Any]) -> None:
        """`server`: url, model, api_key, tokens. `probe` has part, seed, wants and may have reference and tolerated."""
        self.transport, self.server, self.probe, self.wants = transport, server, probe, probe["wants"]
        self.composer = Composer(self.ask, server["model"], server["tokens"], probe["seed"])
        self.salt = uuid.uuid4().hex  # no probe finds another's prompts in the prefix cache
        self.in_flight: set[Answer] = set()
        self.at_failure: list[Answer] = []
        self.outputs: dict[str, Answer] = {}  # where this is the control
        self.rejected: set[str] = set()  # of a replay
        self.stopped_early = False
        self.sent = self.canaries = self.generated = self.prompt_tokens = self.asking = self.scripts = 0
        self.stride = 1  # the most tokens that arrived at once
        self.started = self.heard_at = time.monotonic()
        self.first_token: float | None = None
        self.tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """The first trouble stops everything at once, and is raised."""
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        whole = self.spawn(self.play(self.probe["part"]))
        whole.add_done_callback(lambda _: None if self.over.done() else self.over.set_result(None))
        try:
            await self.over
        finally:
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def ended(task: "asyncio.Task[None]") -> None:
            self.tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not self.over.done():
                self.over.set_exception(error)

        self.tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(ended)
        return task

    async def play(self, part: Data) -> None:
        await asyncio.sleep(part["idle"] or 0)
        if "steps" in part:
            for step in part["steps"]:
                await self.play(step)
        elif "mix" in part:
            await asyncio.gather(*[self.spawn(self.play(each)) for each in part["mix"]])
        elif part["script"]:
            await self.script(part)
        elif part["replay"] or part["captured"]:
            await self.replay(part)
        else:
            await self.generate(part)

    async def paced(self, part: Data, numbers: Any, send: Any) -> None:
        """So many at once, or at a rate with the gaps of a Poisson process."""
        chance, due = random.Random(f"{self.probe['seed']}/{part['name']}"), time.monotonic()
        deadline = due + (part["duration"] or float("inf"))
        room = asyncio.Semaphore(_MOST_IN_FLIGHT if part["rate"] else part["concurrency"])
        running: set[asyncio.Task[None]] = set()
        for number in numbers:
            if part["rate"]:
                await asyncio.sleep(min(due, deadline) - time.monotonic())
                due += chance.expovariate(part["rate"])
            await room.acquire()
            if time.monotonic() >= deadline or self.over.done():
                break
            running.add(task := self.spawn(send(number)))
            task.add_done_callback(running.discard)
            task.add_done_callback(lambda _: room.release())
        await asyncio.gather(*running)

    async def generate(self, part: Data) -> None:
        shape = part["shape"]
        # The first wave is made beforehand, so that it really arrives at once.
        ready = {n: await self.composer.opening(shape, f"{part['name']}{n}", n) for n in range(part["concurrency"])}

        async def send(number: int) -> None:
            name = f"{part['name']}{number}"
            opening = ready.pop(number, {}) or await self.composer.opening(shape, name, number)
            await self.converse(part, name, number, opening)

        await self.paced(part, itertools.count() if part["duration"] else range(part["requests"]), send)
        await asyncio.sleep(0 if shape["hang_up_after"] is None else _AFTER_HANGING_UP)

    async def converse(self, part: Data, name: str, number: int, opening: Data) -> None:
        shape = part["shape"]
        salt = f"{self.salt}-{number % shape['prefixes'] if shape['shared'] else name}"
        body = {"model": self.server["model"], "cache_salt": salt, **shape["body"], **opening}
        code, route = (
            self.composer.code(shape, name, number),
            "/v1/chat/completions" if shape["chat"] else "/v1/completions",
        )
        compared = self.wants["control"] and not _COMPARED <= number < part["requests"] - _COMPARED
        for turn in range(shape["turns"]):
            keep = bool(code or compared or self.wants["degenerate"] or shape["turns"] > 1)
            answer = Answer(f"{name}, turn {turn + 1}" if turn else name, None if turn else shape["length"], keep)
            if await self.send(route, body, answer, shape["hang_up_after"]):
                if shape["hang_up_after"] is not None:
                    raise TroubleError(SHORT, "the reply ended before the client could hang up")
                answer.require_whole(body)
                self.stopped_early |= answer.generated < body["max_tokens"]
                self.check(answer, None if turn else code, compared and not turn)
            if turn + 1 < shape["turns"]:
                asked = await self.composer.follow_up(shape, f"{name}/{turn}")
                body = dict(body, messages=[*body["messages"], {"role": "assistant", "content": answer.content}, asked])

    def check(self, answer: Answer, code: "str | None", compared: bool) -> None:
        reference = self.probe.get("reference")
        if compared and reference is None:
            self.outputs[answer.name] = answer
            return
        self.at_failure = [answer, *self.in_flight]
        if code:
            check_needle(answer, code)
        if self.wants["degenerate"]:
            check_degenerate(answer)
        if compared and reference and answer.name in reference:
            check_control(answer, reference[answer.name])
        self.at_failure = []

    async def replay(self, part: Data) -> None:
        """In a capture, some requests may always have been refused. They are counted, and the rest go on."""
        captured = part["captured"] or read_captured(part["replay"])
        lines = part["only"] or list(captured)
        if len(lines) < part["concurrency"] and not (part["duration"] or part["only"]):
            raise TroubleError(SHORT, f"{len(lines)} requests cannot be sent {part['concurrency']} at once")
        tolerated, rejections = self.probe.get("tolerated"), {}

        async def send(line: int) -> None:
            route, body = captured[line]["route"], dict(captured[line]["body"], model=self.server["model"])
            answer = Answer(f"{part['name']}line {line}", None, self.wants["degenerate"])
            if route.endswith(("completions", "responses")):
                body["cache_salt"] = self.salt + str(body.get("cache_salt") or "")
            try:
                await self.send(route, body, answer)
            except TroubleError as trouble:
                if trouble.ending != REJECTED or (tolerated is not None and answer.name not in tolerated):
                    raise
                rejections[line], self.at_failure = trouble, []
                self.rejected.add(answer.name)
            if answer.finish and not is_too_short_to_judge(answer):
                self.check(answer, None, False)

        await self.paced(part, itertools.cycle(lines) if part["duration"] else lines, send)
        if set(lines) <= set(rejections):
            raise rejections[lines[0]]

    async def script(self, part: Data) -> None:
        self.scripts += 1
        status, printed = await run_script(part, self.server, self.probe["seed"])
        self.scripts -= 1
        await self.canary()  # a script may well end with status 0 on an engine that it has killed
        said = f"the script ended with status {status}"
        if status and self.wants["script_passes"]:
            raise TroubleError(WRONG, said, "script-failed", printed)
        if status:
            raise TroubleError(SHORT, said + ": " + printed.rpartition("\n")[2][-200:])

    async def canary(self) -> None:
        self.canaries += 1
        await self.send(
            "/v1/completions", dict(_CANARY, model=self.server["model"]), Answer("after the script", None, False)
        )

    async def ask(self, route: str, body: Data) -> Data:
        self.asking += 1
        try:
            return await self.transport.ask(route, body)
        finally:
            self.asking, self.heard_at = self.asking - 1, time.monotonic()

    async def send(self, route: str, body: Data, answer: Answer, hang_up_after: "int | None" = None) -> bool:
        """False if it hung up."""
        began, events = time.monotonic(), self.transport.events(route, body)
        self.sent, self.heard_at = self.sent + 1, self.heard_at if self.in_flight else began
        self.in_flight.add(answer)
        try:
            async for event in events:
                before = answer.generated
                if answer.add(event):
                    self.heard_at = time.monotonic()
                    self.first_token = self.first_token or self.heard_at - began
                self.generated += answer.generated - before
                self.stride = max(self.stride, answer.generated - before)
                if hang_up_after is not None and answer.generated >= hang_up_after and not answer.finish:
                    return False
            if route.endswith("completions"):
                answer.require_ended()
            self.prompt_tokens = (answer.usage or {}).get("prompt_tokens") or self.prompt_tokens
            return True
        except TroubleError:
            self.at_failure = self.at_failure or [answer, *self.in_flight - {answer}]
            raise
        finally:
            self.in_flight.discard(answer)
            await events.aclose()
