"""The builder of prompts and chat messages of an exact length. The same seed gives the same request."""

import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from harness.probe.traffic import Data
from harness.probe.traffic.forms import as_text, count, well_formed
from harness.probe.traffic.prompts import prompt
from harness.probe.traffic.texts import CUE, QUESTION, make_needle, source_text
from harness.probe.traffic.trouble import REJECTED, SHORT, TroubleError

FIELDS = {"completions": "prompt", "chat": "messages", "embeddings": "input"}  # where each API takes its prompt
_FITTING_ATTEMPTS = 12
_PADS = (" a", " the", ".")  # each is one token in most vocabularies
# The fields of a chat request that change its length in tokens.
TEMPLATE_FIELDS = ("tools", "chat_template", "chat_template_kwargs", "add_generation_prompt", "add_special_tokens")


def prompt_length(shape: Data, seed: int, name: str) -> "int | None":
    """Return the length of a request's prompt, or None if it is literal."""
    return random.Random(f"{seed}/{name}/length").randint(*shape["lengths"]) if shape["lengths"] else shape["length"]


def tail_of(shape: Data) -> str:
    """Return the text that a generated prompt ends with: what the scenario asks, and the question for a needle."""
    question = QUESTION if shape["api"] == "chat" else QUESTION + CUE
    return str(shape["ask"] + ("" if shape["needle"] is None else question))


class Composer:
    """The builder of one probe's prompts. It calls `ask(route, body)` to use the server's tokenizer.

    In its methods, `shape` is a request's settings, as `harness.probe.spec` makes them. `name` identifies the request
    within the probe, and `number` counts it within its part.
    """

    def __init__(self, ask: Callable[..., Awaitable[Data]], model: str, tokens: Sequence[int], seed: int) -> None:
        self.ask, self.model, self.tokens, self.seed = ask, model, tokens, seed
        self._tokenized: dict[Any, list[int]] = {}
        self.chat_fit: tuple[int, str] | None = None  # of the last chat prompt: its content's tokens, and its padding

    async def opening(self, shape: Data, name: str, number: int) -> Data:
        """Return the `prompt`, `input` or `messages` field with which a request starts."""
        field = FIELDS[shape["api"]]
        if literal := shape["messages"] or shape["prompt"]:
            return {field: literal}
        shape, tail = dict(shape, length=prompt_length(shape, self.seed, name)), tail_of(shape)
        if shape["api"] == "chat":
            return {field: await self._fit_chat(shape, tail, name, number)}
        if tail not in self._tokenized:
            self._tokenized[tail] = await self._tokenize(tail)
        tail_ids = self._tokenized[tail]
        return {field: await self._content(shape, shape["length"] - len(tail_ids), name, number) + tail_ids}

    async def follow_up(self, shape: Data, name: str) -> Data:
        """Return the user's next message in a conversation."""
        ids = await self._filler(shape, shape["turn_tokens"], f"{self.seed}/{name}", from_top=False)
        return {"role": "user", "content": await self._detokenize(ids) + shape["ask"]}

    def needle_code(self, shape: Data, name: str, number: int) -> "str | None":
        """Return the code that is hidden in a request's prompt, or None if it has no needle."""
        return None if shape["needle"] is None else make_needle(self._prefix_seed(shape, name, number))[0]

    def _prefix_seed(self, shape: Data, name: str, number: int) -> str:
        """Return the seed of a prompt's start. Requests that share a prefix get the same seed, in any step."""
        return f"{self.seed}/shared {number % shape['prefixes']}" if shape["shared"] else f"{self.seed}/{name}"

    async def _fit_chat(self, shape: Data, tail: str, name: str, number: int) -> list[Data]:
        """Return chat messages that end with `tail` and have exactly the wanted length.

        Text does not always tokenize back to the ids that it was made from, so each attempt is measured. The first two
        attempts resize the content. Later ones pad it, and shorten it first if it is too long.
        """
        room, pad = shape["length"] - await self._chat_length(shape, [{"role": "user", "content": tail}]), ""
        for attempt in range(_FITTING_ATTEMPTS):
            text = await self._detokenize(await self._content(shape, room, name, number))
            messages = [{"role": "user", "content": text + pad + tail}]
            missing = shape["length"] - await self._chat_length(shape, messages)
            if not missing:
                self.chat_fit = (room, pad)
                return messages
            if attempt < 2:
                room += missing
            elif missing < 0:
                room, pad = room + missing - 1, ""
            else:
                pad += _PADS[attempt % len(_PADS)] * missing
        raise TroubleError(SHORT, f"no chat prompt of exactly {shape['length']} tokens was found")

    async def _content(self, shape: Data, length: int, name: str, number: int) -> list[int]:
        """Return `length` token ids: the shared prefix and then the request's own text, with any needle inside."""
        seed = self._prefix_seed(shape, name, number)
        needle = [] if shape["needle"] is None else await self._tokenize(make_needle(seed)[1])
        room = length - len(needle)
        if room < 0:
            raise TroubleError(REJECTED, f"{shape['length']} tokens are too few for the template and the question")
        shared = min(shape["shared"], room) or room
        ids = await self._filler(shape, shared, seed, from_top=not shape["shared"] or number % shape["prefixes"] == 0)
        ids += await self._filler(shape, room - shared, f"{self.seed}/{name}", from_top=False)
        depth = int(room * (shape["needle"] or 0))
        return ids[:depth] + needle + ids[depth:] if needle else ids

    async def _filler(self, shape: Data, length: int, seed: str, from_top: bool) -> list[int]:
        """Return `length` token ids of the shape's text, from a place that the seed chooses.

        If the text is a file and `from_top` is true, they come from its start.
        """
        if not length:
            return []
        if shape["text"] == "synthetic" and shape["api"] != "chat":
            return prompt(length, seed, self.tokens)
        is_file = shape["text"] not in ("natural", "synthetic")
        longest = max(shape["lengths"] or [shape["length"] or 0])
        key = (shape["text"], longest if is_file else 0)
        if key not in self._tokenized:
            self._tokenized[key] = await self._tokenize(source_text(shape["text"], longest))
        if not (pool := self._tokenized[key]):
            raise TroubleError(REJECTED, f"{shape['text']} has no text")
        start = 0 if is_file and from_top else random.Random(seed).randrange(len(pool))
        return (pool * ((start + length) // len(pool) + 1))[start : start + length]

    async def _tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        reply = await self.ask("/tokenize", body) if text else {"tokens": ()}
        with well_formed():
            return list(map(int, reply["tokens"]))

    async def _detokenize(self, ids: list[int]) -> str:
        reply = await self.ask("/detokenize", {"model": self.model, "tokens": ids}) if ids else {"prompt": ""}
        with well_formed():
            return as_text(reply["prompt"])

    async def _chat_length(self, shape: Data, messages: list[Data]) -> int:
        """Return the length of the messages in tokens, with the chat template applied."""
        fields = {key: value for key, value in shape["body"].items() if key in TEMPLATE_FIELDS}
        # A chat request passes these to its template too, but /tokenize has no fields for them.
        kwargs = {key: shape["body"][key] for key in ("documents", "reasoning_effort") if key in shape["body"]}
        if "reasoning_effort" in kwargs:
            kwargs["enable_thinking"] = kwargs["reasoning_effort"] != "none"
        if kwargs:
            fields["chat_template_kwargs"] = {**kwargs, **fields.get("chat_template_kwargs", {})}
        reply = await self.ask("/tokenize", {"model": self.model, "messages": messages, **fields})
        with well_formed():
            return count(reply["count"]) or 0
