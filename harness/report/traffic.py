"""Says in plain words what was sent."""

from collections.abc import Iterator

from harness.base.text import Quote, count_of, show_duration
from harness.records.failure import InFlight
from harness.report import options
from harness.report.repro.case import PRIVATE_FILE
from harness.report.wording import listed
from harness.traffic.parts import Captured, Generated, Leaf, Mix, Part, Script, Steps

_MOST_PARTS = 6


def described(part: Part, quote: Quote) -> str:
    """Describe a workload in a phrase that can follow "It sends"."""
    match part:
        case Steps():
            said = "; then ".join(_first_few(part.parts, quote))
        case Mix():
            said = "; and at the same time ".join(_first_few(part.parts, quote))
        case Script():
            said = f"what the script {quote(' '.join(part.words))} sends"
        case Captured():
            said = _recorded(part) + _pace(part)
        case Generated():
            count = "requests" if part.duration else count_of(part.requests, "request")
            said = f"{count} to {quote(part.api.route)}{_pace(part)}, with {', '.join(_features(part, quote))}"
    wait = f"nothing for {show_duration(part.idle)}" if part.idle else ""
    return ", then ".join(filter(None, (wait, said)))


def _first_few(parts: tuple[Part, ...], quote: Quote) -> Iterator[str]:
    """Describe the first few of some parts, and count the rest."""
    for part in parts[:_MOST_PARTS]:
        yield described(part, quote)
    if len(parts) > _MOST_PARTS:
        yield count_of(len(parts) - _MOST_PARTS, "more such part")


def _pace(part: Leaf) -> str:
    """Return words such as " for 5 min, 8 at a time", or "" for requests that are simply sent in turn."""
    duration = f" for {show_duration(part.duration)}" if part.duration else ""
    if part.rate:
        return f"{duration}, {part.rate} a second"
    if part.concurrency > 1:
        return f"{duration}, {part.concurrency} at a time"
    return duration


def _recorded(part: Captured) -> str:
    """Say which requests a replay sends."""
    if part.captured:
        return f"{count_of(len(part.captured), 'request')} like the recorded ones, with generated text"
    if part.file == PRIVATE_FILE:
        return "the recorded requests in shrunk.jsonl"
    if not part.only:
        return "a file of recorded requests"
    lines = "lines" if len(part.only) > 1 else "line"
    return f"{lines} {listed(list(map(str, part.only)))} of a file of recorded requests"


def _features(part: Generated, quote: Quote) -> Iterator[str]:
    """Yield what each generated request of a part has."""
    prompt = part.prompt
    if not prompt.longest:
        yield f"the same {quote(prompt.key)}"
    else:
        lengths = dict.fromkeys((prompt.shortest, prompt.longest))
        yield f"{' to '.join(map(str, lengths))} prompt tokens"
        if prompt.shared:
            yield f"a shared prefix of {count_of(prompt.shared, 'token')}"
    if prompt.turns > 1:
        yield f"{prompt.turns} turns of a conversation"
    if part.hang_up_after is not None:
        yield f"a client that hangs up after {count_of(part.hang_up_after, 'token')}"
    yield from map(quote, options.named({name: value for name, value in part.body.items() if name != prompt.key}))


def named(request: InFlight) -> str:
    """Name a request in flight, and say how far it had got."""
    which = request.which
    if which.line is not None:
        name = f"the recorded request on line {which.line}"
    elif which.number is None:
        name = "a small request after the script"
    else:
        name = f"request {which.number}" + (f", turn {which.turn}" if which.turn > 1 else "")
    part = f" of part {'.'.join(map(str, which.part))}" if which.part else ""
    prompt = f"{request.prompt_tokens} prompt tokens, " if request.prompt_tokens else ""
    output = f"{count_of(request.generated_tokens, 'token')} generated" if request.generated_tokens else "no output yet"
    return f"{name}{part} ({prompt}{output})"
