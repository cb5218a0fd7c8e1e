"""Says in plain words what was sent."""

from collections.abc import Iterator
from typing import Any

from harness.base.text import Quote, count_of, show_duration
from harness.probe.traffic import Data, compose
from harness.probe.traffic.play import ROUTES
from harness.records.failure import InFlight
from harness.report import options
from harness.report.repro.sent import REQUESTS
from harness.report.wording import listed

_MOST_PARTS = 6


def described(part: Data, quote: Quote) -> str:
    """Describe a workload, as `harness.probe.spec` gives it, in a phrase that can follow "It sends"."""
    wait = f"nothing for {show_duration(part['idle'])}" if part["idle"] else ""
    if "shape" in part:
        said = _leaf(part, quote)
    else:
        parts = [described(each, quote) for each in part.get("steps") or part.get("mix") or ()]
        more = [count_of(len(parts) - _MOST_PARTS, "more such part")] if len(parts) > _MOST_PARTS else []
        said = ("; then " if "steps" in part else "; and at the same time ").join(parts[:_MOST_PARTS] + more)
    return ", then ".join(filter(None, (wait, said)))


def _leaf(part: Data, quote: Quote) -> str:
    """Describe a part that generates requests, replays them, or runs a script."""
    if part["script"]:
        return f"what the script {quote(' '.join(part['script']))} sends"
    pace = f" for {show_duration(part['duration'])}" if part["duration"] else ""
    if part["rate"]:
        pace += f", {part['rate']} a second"
    elif part["concurrency"] > 1:
        pace += f", {part['concurrency']} at a time"
    if part["captured"]:
        return f"{count_of(len(part['captured']), 'request')} like the recorded ones, with generated text{pace}"
    if part["replay"] == f"${{{REQUESTS}}}":
        return f"the recorded requests in shrunk.jsonl{pace}"
    if part["replay"]:
        lines = listed(list(map(str, part["only"])))
        which = f"line{'s' if len(part['only']) > 1 else ''} {lines} of " if lines else ""
        return f"{which}a file of recorded requests{pace}"
    shape = part["shape"]
    count = "requests" if part["duration"] else count_of(part["requests"], "request")
    return f"{count} to {quote(ROUTES[shape['api']])}{pace}, with {', '.join(_features(shape, quote))}"


def _features(shape: Data, quote: Quote) -> Iterator[str]:
    """Yield what each generated request of a part has."""
    if shape["messages"] or shape["prompt"]:
        yield f"the same {quote(compose.FIELDS[shape['api']])}"
    else:
        lengths: list[Any] = shape["lengths"] or [shape["length"]]
        yield f"{' to '.join(map(str, lengths))} prompt tokens"
        if shape["shared"]:
            yield f"a shared prefix of {count_of(shape['shared'], 'token')}"
    if shape["turns"] > 1:
        yield f"{shape['turns']} turns of a conversation"
    if shape["hang_up_after"] is not None:
        yield f"a client that hangs up after {count_of(shape['hang_up_after'], 'token')}"
    yield from map(quote, options.named(shape["body"]))


def named(request: InFlight) -> str:
    """Name a request in flight, and say how far it had got. The id `1:0:7` means request 7 of part 1.0."""
    *parts, own = request.request.split(":")
    if own.startswith("line "):
        name = f"the recorded request on {own}"
    else:
        name = f"request {own}" if own[:1].isdigit() else f"a small request {own}"
    part = f" of part {'.'.join(parts)}" if parts else ""
    prompt = f"{request.prompt_tokens} prompt tokens, " if request.prompt_tokens else ""
    output = f"{count_of(request.generated_tokens, 'token')} generated" if request.generated_tokens else "no output yet"
    return f"{name}{part} ({prompt}{output})"
