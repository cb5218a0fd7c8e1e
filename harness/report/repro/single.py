"""A probe of one request, written out so that it can be sent without crashladder.

A generated prompt may have a million tokens, so it is given as a few lines of Python that build it again. They do for
one request what `harness.probe.traffic.compose` does for any, and the tests hold the two to the same prompts.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.probe.traffic import Data, compose, prompts, texts
from harness.probe.traffic.play import ROUTES
from harness.records.result import SavedProbe

_NAME = "0"  # of the first request of a probe
_SALT = "repro"  # stands for the random cache_salt that each request had
_LONGEST_WRITTEN_OUT = 64  # token ids. The code that draws them lists about as many
_ROUTE = re.compile(r"/v1/[a-z/]+")
_TOKENIZE = """\
tokenize = lambda text: json.loads(post("/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"]"""


@dataclass(frozen=True)
class Single:
    """One request. Its body has no model, and no prompt if `code` builds that."""

    route: str
    body: Data
    length: int | None = None  # of a generated prompt, in tokens
    key: str = ""  # the field of the body that takes the prompt which `code` builds
    given: dict[str, Any] = field(default_factory=dict)  # the variables that `code` reads
    code: tuple[str, ...] = ()  # lines that set `prompt`. They may use json, os, random and `post(route, body)`
    hang_up_after: int | None = None  # tokens
    secret: str | None = None  # the code that its needle states


def single_request(probe: Data, saved: SavedProbe, tokens: Sequence[int]) -> Single | None:
    """Return the one request of a probe. Return None if it sends more, or if the run did not save enough of it."""
    part = probe["part"]
    if "shape" not in part or part["script"] or part["duration"] or part["idle"]:
        return None
    if part["replay"] or part["captured"]:
        return _replayed(list((part["captured"] or {}).values()))
    shape = part["shape"]
    if part["requests"] > 1 or shape["turns"] > 1:
        return None
    found = _generated(probe, saved, tokens)
    return found and replace(found, hang_up_after=shape["hang_up_after"])


def _generated(probe: Data, saved: SavedProbe, tokens: Sequence[int]) -> Single | None:
    """Return the request of a probe that sends one of its own making."""
    shape = probe["part"]["shape"]
    route, body = ROUTES[shape["api"]], {"cache_salt": _SALT, **shape["body"]}
    key = compose.FIELDS[shape["api"]]
    if literal := shape["messages"] or shape["prompt"]:
        return Single(route, {key: literal, **body})
    length = compose.prompt_length(shape, probe["seed"], _NAME)
    if length is None or (shape["api"] == "chat" and saved.chat_fit is None):
        return None
    seed, tail = f"{probe['seed']}/{_NAME}", compose.tail_of(shape)
    given: dict[str, Any] = {"length": length, "seed": seed}
    if shape["shared"]:  # its start is drawn apart from the rest
        seed = f"{probe['seed']}/shared 0"
        given |= {"shared": shape["shared"], "shared_seed": seed}
    elif _draws_ids(shape) and length <= _LONGEST_WRITTEN_OUT and not tail:
        return Single(route, {key: prompts.prompt(length, seed, tokens), **body}, length)
    secret = None
    if shape["needle"] is not None:
        secret, given["needle"] = texts.make_needle(seed)
    if saved.chat_fit:
        given |= {"length": saved.chat_fit[0], "ending": saved.chat_fit[1] + tail}
    elif tail:
        given["question"] = tail
    code = list(_prompt_code(shape, given, tokens))
    uses_tokenizer = any("tokenize(" in line for line in code)
    return Single(route, body, length, key, given, (_TOKENIZE, *code) if uses_tokenizer else tuple(code), secret=secret)


def _replayed(requests: Sequence[Data]) -> Single | None:
    """Return the request that a replay was shrunk to, or None if there are several or it is damaged."""
    match requests:
        case [{"route": str(route), "body": dict(captured)}] if _ROUTE.fullmatch(route):
            body = {name: value for name, value in captured.items() if name != "model"}
            if route.endswith(("completions", "responses")):
                body["cache_salt"] = _SALT + str(body.get("cache_salt") or "")
            return Single(route, body)
    return None


def _draws_ids(shape: Data) -> bool:
    """Return True if a prompt is filled with random token ids, and not with text."""
    return bool(shape["text"] == "synthetic" and shape["api"] != "chat")


def _prompt_code(shape: Data, given: Data, tokens: Sequence[int]) -> Iterator[str]:
    """Yield the lines that build a prompt from the `given` variables: its filler, any needle, and its end."""
    for name in ("needle", "question"):
        if name in given:
            yield f"length -= len(tokenize({name}))"
    filler = _random_ids(tokens) if _draws_ids(shape) else _ids_of_text(shape)
    if "shared" in given:
        yield "def filler(length, seed):"
        yield from (f"    {line}" for line in (*filler, "return prompt"))
        yield "prompt = filler(min(shared, length), shared_seed) + filler(max(length - shared, 0), seed)"
    else:
        yield from filler
    if "needle" in given:
        yield f"depth = int(length * {shape['needle']})"
        yield "prompt[depth:depth] = tokenize(needle)"
    if "question" in given:
        yield "prompt += tokenize(question)"
    if "ending" in given:
        yield 'content = json.loads(post("/detokenize", {"tokens": prompt}))["prompt"] + ending'
        yield 'prompt = [{"role": "user", "content": content}]'


def _random_ids(tokens: Sequence[int]) -> Iterator[str]:
    """Yield the lines that draw `length` of these token ids."""
    head, period = prompts.HEAD, prompts.BODY_PERIOD
    yield f"ids = {list(tokens)}"
    yield f"prompt = (random.Random(0).choices(ids, k={period}) * (length // {period} + 1))[-length:][:length]"
    yield f"prompt[:{head}] = random.Random(seed).choices(ids, k=min(length, {head}))"


def _ids_of_text(shape: Data) -> Iterator[str]:
    """Yield the lines that take `length` token ids from the built-in prose, from its words, or from a file."""
    if shape["text"] in ("natural", "synthetic"):
        yield f"rng, parts = random.Random(0), {texts.SENTENCE_PARTS!a}"
        sentence = '" %s." % " ".join(map(rng.choice, parts[: rng.randint(3, 5)]))'
        yield f'text = "".join({sentence} for _ in range({texts.SENTENCES}))'
        if shape["text"] == "synthetic":
            yield 'text = " " + " ".join(rng.sample(text.replace(".", "").lower().split(), len(text.split())))'
        yield "ids = tokenize(text)"
        yield "start = random.Random(seed).randrange(len(ids))"
        yield "prompt = [ids[(start + n) % len(ids)] for n in range(length)]"
    else:
        most = texts.characters_for(shape["length"])
        yield f"file = os.path.expanduser({shape['text']!a})"
        yield f'ids = tokenize(open(file, encoding=json.detect_encoding(open(file, "rb").read(4))).read({most}))'
        start = "0 if seed == shared_seed else random.Random(seed).randrange(len(ids))" if shape["shared"] else "0"
        yield f"start = {start}"
        yield "prompt = [ids[(start + n) % len(ids)] for n in range(length)]"
