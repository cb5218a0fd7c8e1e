"""The traffic of a regression test: a probe's workload, as calls of the test's own `post` and `together`."""

from collections.abc import Iterator
from typing import Any

from harness.probe.traffic import Data, compose
from harness.probe.traffic.play import ROUTES
from harness.report.regression.source import Code, Slot, bracketed, call, code

_FRESH_SALT = code("uuid4().hex")  # so that no request finds its prompt in the prefix cache
_SHARED_SALT = "shared"
_PACING = {"script": "it runs a script", "duration": "it sends for a duration", "rate": "it sends at a rate"}


class DoesNotFitError(Exception):
    """A run cannot be written as a short test. The message says why."""


def calls(part: Data, seed: int, *, counted: bool) -> Iterator[Code]:
    """Yield the calls that send a part of a workload, in order. Raises DoesNotFitError.

    With `counted`, one request is written as several are, so that their number can be a parameter.
    """
    if part["idle"]:
        yield call("time.sleep", Slot("idle", part["idle"]))
    if "steps" in part:
        for step in part["steps"]:
            yield from calls(step, seed, counted=counted)
    elif "mix" in part:
        jobs = [_job(list(calls(each, seed, counted=counted))) for each in part["mix"]]
        yield call("together", Slot("jobs", jobs), Slot("parts", len(jobs)))
    elif reason := next((said for key, said in _PACING.items() if part[key]), None):
        raise DoesNotFitError(reason)
    elif part["replay"] or part["captured"]:
        yield from _replayed(part)
    else:
        yield _generated(part, seed, is_one=part["requests"] == 1 and not counted)


def has_other_words(part: Data) -> bool:
    """Return True if the test's prompts have the run's lengths, but not its words."""
    if "shape" not in part:
        return any(map(has_other_words, part.get("steps") or part.get("mix") or ()))
    shape = part["shape"]
    is_generated = not (shape["messages"] or shape["prompt"] or part["captured"])
    return is_generated and (shape["api"] == "chat" or shape["text"] != "synthetic" or bool(compose.tail_of(shape)))


def _job(steps: list[Code]) -> Code:
    """Return a function without arguments that makes these calls."""
    return code("lambda: ", Slot("steps", steps[0] if len(steps) == 1 else steps))


def _replayed(part: Data) -> Iterator[Code]:
    """Yield the calls that send the requests which a replay was shrunk to."""
    if not part["captured"]:
        raise DoesNotFitError("it replays a whole file of requests")
    posts = []
    for line in part["only"] or part["captured"]:
        request = part["captured"][line]
        body = {name: value for name, value in request["body"].items() if name != "model"}
        posts.append(call("post", "server", Slot("route", request["route"].lstrip("/")), Slot("body", body)))
    if part["concurrency"] == 1 or len(posts) == 1:
        yield from posts
    else:
        yield call("together", Slot("jobs", [_job([each]) for each in posts]), Slot("concurrency", part["concurrency"]))


def _generated(part: Data, seed: int, *, is_one: bool) -> Code:
    """Return the call that sends a part's generated requests. If there are several, `n` counts them."""
    shape = part["shape"]
    if shape["turns"] > 1:
        raise DoesNotFitError("it holds a conversation of several turns")
    if shape["hang_up_after"] is not None:
        raise DoesNotFitError("its client hangs up in the middle of a reply")
    prompt = shape["messages"] or shape["prompt"] or _prompt(part, seed, is_one=is_one)
    salt = _SHARED_SALT if shape["shared"] else _FRESH_SALT
    # The test reads no usage, so it does not ask for any.
    options = {name: value for name, value in shape["body"].items() if name != "stream_options"}
    body = {compose.FIELDS[shape["api"]]: prompt, "cache_salt": salt, **options}
    arguments = ("server", Slot("route", ROUTES[shape["api"]].lstrip("/")), Slot("body", body))
    if is_one:
        return call("post", *arguments)
    each = Slot("job", call("partial", "post", *arguments))
    jobs = bracketed("[", each, "~for n in range(", Slot("count", part["requests"]), ")", closing="]")
    return call("together", Slot("jobs", jobs), Slot("concurrency", part["concurrency"]))


def _prompt(part: Data, seed: int, *, is_one: bool) -> Code:
    """Return the code that builds a prompt. Random token ids are the very ones that the run sent."""
    shape = part["shape"]

    def seeded(name: str, number: str) -> Any:
        start = f"{seed}/{name}"
        return f"{start}0" if is_one else code(Slot("seed", start), f" + str({number})")

    own_seed = seeded(part["name"], "n")
    length: Any = compose.prompt_length(shape, seed, f"{part['name']}0")
    if shape["lengths"] and not is_one:
        least, most = shape["lengths"]
        bounds = (Slot("shortest", least), ",~", Slot("longest", most))
        length = code("random.Random(", Slot("seed", own_seed), ' + "/length").randint(', *bounds, ")")
    if shape["api"] == "chat":
        if shape["shared"]:
            raise DoesNotFitError("its chat prompts share a prefix")
        template = {name: value for name, value in shape["body"].items() if name in ("tools", "chat_template_kwargs")}
        return call("make_chat", "server", Slot("length", length), Slot("seed", own_seed), **template)
    if not shape["shared"]:
        return call("make_prompt", Slot("length", length), Slot("seed", own_seed))
    if shape["lengths"]:
        raise DoesNotFitError("its prompts share a prefix, and have lengths that are drawn at random")
    shared = min(shape["shared"], length)
    prefix = call("make_prompt", Slot("shared", shared), Slot("seed", seeded("shared ", f"n % {shape['prefixes']}")))
    rest = call("make_prompt", Slot("rest", length - shared), Slot("seed", own_seed))
    return code(Slot("prefix", prefix), "~+ ", Slot("rest", rest))
