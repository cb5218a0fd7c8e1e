"""The reader of the scheduler dump that vLLM logs when a step fails."""

import re

from harness.probe.failure import ScheduledRequest

MARKER = "Dumping scheduler output"

_NEW_REQUEST = re.compile(r"req_id=([^,]+),\s*prompt_token_ids_len=(\d+).*?num_computed_tokens=(\d+)")
_MAX_REQUESTS = 64


def scheduled_requests(text: str) -> tuple[ScheduledRequest, ...]:
    """Return the requests of the failed step. If the dump was cut off, return those that are left in it."""
    new, _, cached = text.partition("scheduled_cached_reqs=")
    counts = _first_group(text, r"\bnum_scheduled_tokens=\{([^}]*)")
    scheduled = {name: int(count) for name, count in re.findall(r"([^\s,'{]+)'?: (\d+)", counts)}
    found = [
        ScheduledRequest(computed_tokens=int(computed), scheduled_tokens=scheduled.get(name), prompt_tokens=int(length))
        for name, length, computed in _NEW_REQUEST.findall(new)
    ]
    names = re.findall(r"'([^']+)'", _first_group(cached, r"\breq_ids=\[([^\]]*)"))
    computed = re.findall(r"\d+", _first_group(cached, r"num_computed_tokens=\[([^\]]*)\]"))
    generated = re.findall(r"\d+", _first_group(cached, r"num_output_tokens=\[([^\]]*)\]")) or [0] * len(names)
    found += [
        ScheduledRequest(computed_tokens=int(done), scheduled_tokens=scheduled.get(name), generated_tokens=int(output))
        for name, done, output in zip(names, computed, generated, strict=False)
    ]
    return tuple(found[:_MAX_REQUESTS])


def _first_group(text: str, pattern: str) -> str:
    """Return the first group of the pattern's first match, or an empty string."""
    match = re.search(pattern, text)
    return match[1] if match else ""
