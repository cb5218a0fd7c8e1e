"""The reader of the scheduler dump that vLLM logs when a step fails."""

import re

from harness.records.failure import ScheduledRequest

_COUNT = r"\d{1,12}\b"  # a longer number is no count of tokens
_NEW_REQUEST = re.compile(rf"(?P<id>[^,]+),\s*prompt_token_ids_len=(?P<tokens>{_COUNT})")
_COMPUTED = re.compile(rf"num_computed_tokens=(?P<tokens>{_COUNT})")
_SCHEDULED = re.compile(rf"\s*'?(?P<id>[^\s']+)'?: (?P<tokens>{_COUNT})")
_MAX_REQUESTS = 64
_LONGEST_PARAMS = 20_000  # characters
_STRING_BRACKET_OR_COMMA = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[][(){},]""")


def is_in(line: str) -> bool:
    """Return True if a line of a log, without its prefix, has the dump or announces that the next line has it."""
    return "Dumping scheduler output" in line or line.startswith("SchedulerOutput(")


def scheduled_requests(text: str) -> tuple[ScheduledRequest, ...]:
    """Return the requests of the engine step that failed, from the scheduler dump that vLLM logs for it.

    The dump lists the new requests one by one, then the "cached" ones, which earlier steps began, as parallel lists.
    In mid-2025 those came one by one too. If it was cut off, the requests that are left in it are returned.
    A dump can be megabytes long. So it is split first, and each pattern is tried once on each part.
    """
    new_part, _, cached_part = text.partition("scheduled_cached_reqs=")
    entries = map(_SCHEDULED.match, _items(text, "num_scheduled_tokens={", "}"))
    scheduled_by_id = {entry["id"]: int(entry["tokens"]) for entry in entries if entry}
    requests = []
    for part in new_part.split("req_id=")[1:]:
        request = _NEW_REQUEST.match(part)
        computed_match = _COMPUTED.search(part)
        if request and computed_match:
            requests.append(
                ScheduledRequest(
                    computed_tokens=int(computed_match["tokens"]),
                    prompt_tokens=int(request["tokens"]),
                    scheduled_tokens=scheduled_by_id.get(request["id"]),
                )
            )
    cached_ids = [request_id.strip(" '") for request_id in _items(cached_part, "req_ids=[", "]")]
    generated = _counts(cached_part, "num_output_tokens") or [0] * len(cached_ids)
    requests += [
        ScheduledRequest(
            computed_tokens=computed, scheduled_tokens=scheduled_by_id.get(request_id), generated_tokens=output
        )
        for request_id, computed, output in zip(
            cached_ids, _counts(cached_part, "num_computed_tokens"), generated, strict=False
        )
    ]
    requests += [
        ScheduledRequest(computed_tokens=int(computed["tokens"]), scheduled_tokens=scheduled_by_id.get(request_id))
        for request_id, _, rest in (part.partition("'") for part in cached_part.split("CachedRequestData(req_id='")[1:])
        if (computed := _COMPUTED.search(rest))
    ]
    return tuple(requests[:_MAX_REQUESTS])


def sampling_params(text: str) -> tuple[dict[str, str], ...]:
    """Return the SamplingParams of each new request in the failed step, with each value as it is written."""
    parts = text.split("sampling_params=SamplingParams(", _MAX_REQUESTS)[1:]
    return tuple(_keywords(part[:_LONGEST_PARAMS]) for part in parts)


def _keywords(text: str) -> dict[str, str]:
    """Return the keyword arguments of a printed call, such as `{"n": "1"}` for `n=1)`. The values stay text.

    `text` starts just after the call's opening bracket. An argument that is cut off is left out.
    """
    arguments = {}
    depth = 0
    argument_start = 0
    for match in _STRING_BRACKET_OR_COMMA.finditer(text):
        token = match.group()  # a quoted string is one token, so the brackets and commas in it do not count
        if token in "([{":
            depth += 1
        elif token in ")]}":
            depth -= 1
        call_ends = depth < 0
        if call_ends or (depth == 0 and token == ","):
            name, _, value = text[argument_start : match.start()].strip().partition("=")
            if name.isidentifier():
                arguments[name] = value
            argument_start = match.end()
        if call_ends:
            break
    return arguments


def _items(text: str, opening: str, closing: str) -> list[str]:
    """Return the items of the first list or mapping that starts with `opening`, up to its end or the text's."""
    start = re.search(rf"\b{re.escape(opening)}", text)
    return text[start.end() :].partition(closing)[0].split(",") if start else []


def _counts(text: str, name: str) -> list[int]:
    """Return the numbers in `name=[1, 2]`. The list is empty if that is missing, cut off or holds anything else."""
    found = re.search(rf"\b{name}=\[((?:{_COUNT},? ?)*+)\]", text)
    return [int(count) for count in re.findall(r"\d+", found[1])] if found else []
