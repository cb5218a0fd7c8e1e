"""The length of a prompt: a number, `max` or `max-N`, `k+N`, or a range to draw from."""

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from harness.scenario.section import MistakeError, Section
from harness.scenario.values import from_json, parse_count

LONGEST = "max"  # the longest value that the server accepts
MAX_PROMPT_TOKENS = 2**25  # beyond any model, and a prompt is built in memory


def below_longest(value: Any) -> int | None:
    """Return N for `max-N`, 0 for `max`, and None for any other value. Raise ValueError if N is not a number."""
    match = re.fullmatch(r"max(?: ?- ?(\d.*))?", value.strip()) if isinstance(value, str) else None
    return None if match is None else parse_count(match[1] or 0)


def above_k(value: Any) -> int | None:
    """Return N for `k+N`, -N for `k-N`, 0 for `k`, and None for any other value."""
    match = re.fullmatch(r"[kK]([+-][0-9]{1,6})?", value.replace(" ", "")) if isinstance(value, str) else None
    return None if match is None else int(match[1] or 0)


def is_relative(value: Any) -> bool:
    """Return True for `max` and `max-N`, which have a number only once a server is up."""
    return below_longest(value) is not None


def relative(below: int) -> str:
    """Return the standard spelling of `max-N`."""
    return f"{LONGEST}-{below}" if below else LONGEST


def number(value: int | str, longest: int) -> int:
    """Return a length as a number, given the longest that the server accepts. It is at least 1."""
    return value if isinstance(value, int) else max(longest - (below_longest(value) or 0), 1)


def _read_one(value: Any) -> int | str:
    """Parse one prompt length: a count, `max` or `max-N`. Raise ValueError if it is out of range."""
    if (below := below_longest(value)) is not None:
        return relative(below)
    if above_k(value) is not None:
        raise ValueError(f"a range takes numbers and `max`, not `{value}`")
    count = parse_count(value)
    if not 1 <= count <= MAX_PROMPT_TOKENS:
        raise ValueError(f"must be from 1 to {MAX_PROMPT_TOKENS}")
    return count


OneLength = Annotated[int | str, BeforeValidator(_read_one)]


class Lengths(Section):
    """A range from which each request's length is drawn."""

    min: OneLength = 1
    max: OneLength = LONGEST

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        """Refuse a range whose ends are the wrong way round. `max` and `max-N` count as larger than any number."""
        longest = 2 * MAX_PROMPT_TOKENS  # a stand-in for `max`, so high that `max-N` too is above any allowed number
        if number(self.min, longest) > number(self.max, longest):
            raise ValueError("min is larger than max")
        return self


def _read(value: Any) -> Any:
    """Parse `prompt_tokens`, which is one length, a range of lengths, or None."""
    value = from_json(value)
    if isinstance(value, dict | Lengths):
        return Lengths.model_validate(value)
    if (above := above_k(value)) is not None:
        return f"k{above:+}" if above else "k"
    return None if value is None else _read_one(value)


Length = Annotated[int | str | Lengths | None, BeforeValidator(_read)]


def with_k_counted(settings: dict[str, Any], k: int | None) -> dict[str, Any]:
    """Return the settings of a request, a workload or a part, with a number for each length such as `k+1`.

    The number is at least 1. Raise MistakeError if there is such a length, and `k` is None.
    """
    counted = dict(settings)
    for key in ("steps", "mix"):
        if settings.get(key):
            counted[key] = [with_k_counted(part, k) for part in settings[key]]
    if (above := above_k(written := settings.get("prompt_tokens"))) is not None:
        if k is None:
            cause = f"`{written}` needs server.speculative.num_speculative_tokens, which may be 0"
            raise MistakeError(cause, "request", "prompt_tokens")
        counted["prompt_tokens"] = max(k + above, 1)
    return counted


def fitted(length: int | str | Lengths | None, longest: int) -> int | dict[str, int] | None:
    """Return a length, as data, with a number for each `max` and `max-N`. `longest` is what `max` stands for."""
    if isinstance(length, Lengths):
        low, high = number(length.min, longest), number(length.max, longest)
        return {"min": min(low, high), "max": high}  # `max` may turn out to be below a fixed lower end
    return None if length is None else number(length, longest)
