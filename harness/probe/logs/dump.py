"""Reads the scheduler dump that vLLM logs when a step fails."""

import re

from harness.probe.failure import ScheduledRequest

MARKER = "Dumping scheduler output"

_NEW = re.compile(r"req_id=([^,]+),\s*prompt_token_ids_len=(\d+).*?num_computed_tokens=(\d+)")
_MOST_REQUESTS = 64


def scheduled_requests(text: str) -> tuple[ScheduledRequest, ...]:
    """The requests of the failed step. A dump that was cut off gives what is left of it."""
    new, _, cached = text.partition("scheduled_cached_reqs=")
    counts = _between(text, r"\bnum_scheduled_tokens=\{([^}]*)")
    scheduled = {name: int(count) for name, count in re.findall(r"([^\s,'{]+)'?: (\d+)", counts)}
    found = [
        ScheduledRequest(computed_tokens=int(computed), scheduled_tokens=scheduled.get(name), prompt_tokens=int(length))
        for name, length, computed in _NEW.findall(new)
    ]
    names = re.findall(r"'([^']+)'", _between(cached, r"\breq_ids=\[([^\]]*)"))
    computed = re.findall(r"\d+", _between(cached, r"num_computed_tokens=\[([^\]]*)\]"))
    generated = re.findall(r"\d+", _between(cached, r"num_output_tokens=\[([^\]]*)\]")) or [0] * len(names)
    found += [
        ScheduledRequest(computed_tokens=int(done), scheduled_tokens=scheduled.get(name), generated_tokens=int(output))
        for name, done, output in zip(names, computed, generated, strict=False)
    ]
    return tuple(found[:_MOST_REQUESTS])


def _between(text: str, pattern: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
