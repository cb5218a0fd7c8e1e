"""Builds a request of an exact length from its settings. The same seed gives the same request."""

import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from harness.probe.traffic.prompts import prompt
from harness.probe.traffic.texts import CUE, QUESTION, needle, source
from harness.probe.traffic.trouble import REJECTED, SHORT, TroubleError

Data = dict[str, Any]

_FITTINGS = 12
_PADS = (" a", " the", ".")
_SEEN_BY_THE_TEMPLATE = (
    "tools",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "add_special_tokens",
)


class Composer:
    def __init__(
        self, ask: Callable[[str, Data], Awaitable[Data]], model: str, tokens: Sequence[int], seed: int
    ) -> None:
        self.ask, self.model, self.tokens, self.seed = ask, model, tokens, seed
        self.known: dict[Any, list[int]] = {}

    async def opening(self, shape: Data, name: str, number: int) -> Data:
        """The `prompt` or the `messages`."""
        if shape["messages"]:
            return {"messages": shape["messages"]}
        if not shape["chat"]:
            tail = await self.ids(shape["ask"] + (QUESTION + CUE) * (shape["needle"] is not None))
            return {"prompt": await self.content(shape, shape["length"] - len(tail), name, number) + tail}

        # Text does not always come back as the tokens that it was made from, so it is measured and mended.
        tail_text, pad = shape["ask"] + QUESTION * (shape["needle"] is not None), ""
        room = shape["length"] - await self.count(shape, [{"role": "user", "content": tail_text}])
        for attempt in range(_FITTINGS):
            text = await self.text(await self.content(shape, room, name, number))
            messages = [{"role": "user", "content": text + pad + tail_text}]
            missing = shape["length"] - await self.count(shape, messages)
            if not missing:
                return {"messages": messages}
            if attempt < 2 or missing < 0:
                room, pad = room + missing - (attempt >= 2), ""
            else:
                pad += _PADS[attempt % len(_PADS)] * missing
        raise TroubleError(SHORT, f"no chat prompt of exactly {shape['length']} tokens was found")

    async def follow_up(self, shape: Data, name: str) -> Data:
        text = await self.text(await self.filler(shape, shape["turn_tokens"], f"{self.seed}/{name}", first=False))
        return {"role": "user", "content": text + shape["ask"]}

    def seed_of(self, shape: Data, name: str, number: int) -> str:
        """Of a prompt's start. Requests that share a prefix have the same, in whichever step they are."""
        return f"{self.seed}/shared {number % shape['prefixes']}" if shape["shared"] else f"{self.seed}/{name}"

    def code(self, shape: Data, name: str, number: int) -> "str | None":
        return None if shape["needle"] is None else needle(self.seed_of(shape, name, number))[0]

    async def content(self, shape: Data, length: int, name: str, number: int) -> list[int]:
        start = self.seed_of(shape, name, number)
        hidden = [] if shape["needle"] is None else await self.ids(needle(start)[1], keep=False)
        room = length - len(hidden)
        if room < 0:
            raise TroubleError(REJECTED, f"{shape['length']} tokens are too few for the template and the question")
        shared = min(shape["shared"], room) or room
        ids = await self.filler(shape, shared, start, first=not shape["shared"] or not number % shape["prefixes"])
        ids += await self.filler(shape, room - shared, f"{self.seed}/{name}", first=False)
        depth = int(room * (shape["needle"] or 0))
        return ids[:depth] + hidden + ids[depth:] if hidden else ids

    async def filler(self, shape: Data, length: int, seed: str, first: bool) -> list[int]:
        if not length or (shape["text"] == "synthetic" and not shape["chat"]):
            return prompt(length, seed, self.tokens) if length else []
        is_file = shape["text"] not in ("natural", "synthetic")
        key = (shape["text"], shape["length"] if is_file else 0)
        if key not in self.known:
            self.known[key] = await self.ids(source(shape["text"], shape["length"] or 0), keep=False)
        if not (pool := self.known[key]):
            raise TroubleError(REJECTED, f"{shape['text']} has no text")
        start = 0 if is_file and first else random.Random(seed).randrange(len(pool))  # a file is read from its top
        return (pool * ((start + length) // len(pool) + 1))[start : start + length]

    async def ids(self, text: str, keep: bool = True) -> list[int]:
        if not text or text in self.known:
            return self.known.get(text, [])
        asked = {"model": self.model, "prompt": text, "add_special_tokens": False}
        found: list[int] = (await self.ask("/tokenize", asked))["tokens"]
        self.known.update({text: found} if keep else {})
        return found

    async def text(self, ids: list[int]) -> str:
        return str((await self.ask("/detokenize", {"model": self.model, "tokens": ids}))["prompt"]) if ids else ""

    async def count(self, shape: Data, messages: list[Data]) -> int:
        more = {key: value for key, value in shape["body"].items() if key in _SEEN_BY_THE_TEMPLATE}
        # A chat request hands these to its template too, and /tokenize has no fields for them.
        handed = {key: shape["body"][key] for key in ("documents", "reasoning_effort") if key in shape["body"]}
        if "reasoning_effort" in handed:
            handed["enable_thinking"] = handed["reasoning_effort"] != "none"
        if handed:
            more["chat_template_kwargs"] = {**handed, **more.get("chat_template_kwargs", {})}
        return int((await self.ask("/tokenize", {"model": self.model, "messages": messages, **more}))["count"])
