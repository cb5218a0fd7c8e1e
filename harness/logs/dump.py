"""The reader of the scheduler dump that vLLM logs when a step fails."""

import re

from harness.records.failure import ScheduledRequest

MARKER = "Dumping scheduler output"

_COUNT = r"\d{1,12}\b"  # a longer number is no count of tokens
_NEW_REQUEST = re.compile(rf"([^,]+),\s*prompt_token_ids_len=({_COUNT})")
_SCHEDULED = re.compile(rf"\s*'?([^\s']+)'?: ({_COUNT})")
_MAX_REQUESTS = 64
_LONGEST_PARAMS = 20_000  # characters
_PIECE = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[][(){},]""")


def scheduled_requests(text: str) -> tuple[ScheduledRequest, ...]:
    """Return the requests of the failed step. If the dump was cut off, return those that are left in it.

    A dump can be megabytes long. So it is split first, and each pattern is tried once on each part.
    """
    new, _, cached = text.partition("scheduled_cached_reqs=")
    entries = map(_SCHEDULED.match, _items(text, "num_scheduled_tokens={", "}"))
    scheduled = {entry[1]: int(entry[2]) for entry in entries if entry}
    found = []
    for part in new.split("req_id=")[1:]:
        request = _NEW_REQUEST.match(part)
        done = re.search(rf"num_computed_tokens=({_COUNT})", part)
        if request and done:
            sizes = {"prompt_tokens": int(request[2]), "scheduled_tokens": scheduled.get(request[1])}
            found.append(ScheduledRequest(computed_tokens=int(done[1]), **sizes))
    names = [name.strip(" '") for name in _items(cached, "req_ids=[", "]")]
    generated = _counts(cached, "num_output_tokens") or [0] * len(names)
    found += [
        ScheduledRequest(computed_tokens=computed, scheduled_tokens=scheduled.get(name), generated_tokens=output)
        for name, computed, output in zip(names, _counts(cached, "num_computed_tokens"), generated, strict=False)
    ]
    return tuple(found[:_MAX_REQUESTS])


def sampling_params(text: str) -> tuple[dict[str, str], ...]:
    """Return the SamplingParams of each new request in the failed step, with each value as it is written."""
    parts = text.split("sampling_params=SamplingParams(", _MAX_REQUESTS)[1:]
    return tuple(_keywords(part[:_LONGEST_PARAMS]) for part in parts)


def _keywords(text: str) -> dict[str, str]:
    """Return the keyword arguments of a call, from the text after its bracket. One that is cut off is left out."""
    found = {}
    depth = 0
    start = 0
    for piece in _PIECE.finditer(text):
        if piece[0] in "([{":
            depth += 1
        elif piece[0] in ")]}":
            depth -= 1
        if depth < 0 or (depth == 0 and piece[0] == ","):
            name, _, value = text[start : piece.start()].strip().partition("=")
            if name.isidentifier():
                found[name] = value
            start = piece.end()
        if depth < 0:
            break
    return found


def _items(text: str, opening: str, closing: str) -> list[str]:
    """Return the items of the first list or mapping that starts with `opening`, up to its end or the text's."""
    start = re.search(rf"\b{re.escape(opening)}", text)
    return text[start.end() :].partition(closing)[0].split(",") if start else []


def _counts(text: str, name: str) -> list[int]:
    """Return the numbers of the list `name`. Return none if it is cut off, or holds anything else."""
    found = re.search(rf"\b{name}=\[((?:{_COUNT},? ?)*+)\]", text)
    return [int(count) for count in re.findall(r"\d+", found[1])] if found else []
