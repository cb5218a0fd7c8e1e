"""The reference that output is compared with. It comes from the control: the same server without speculation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from harness.probe.reply import as_text, well_formed
from harness.records.outcome import Output
from harness.standalone.replayer.replay import Data

_WIDEST_TIE = 4.0  # in log-probability; a token further below the best is not recorded
_COMPARED = 8  # requests at each end of a part


def is_compared(number: int, requests: int) -> bool:
    """Return True if the control keeps its output for the request with this number, of a part's `requests`."""
    return number < _COMPARED or number >= requests - _COMPARED


def output_of(token_ids: Sequence[int], events: Iterable[Data]) -> Output:
    """Return the tokens that a reply generated, with how far each alternative to each token scored below the best.

    The alternatives come from the `logprobs` in the reply's events. Only the first choice is read.
    """
    with well_formed():
        choices = (choice for event in events for choice in event.get("choices") or () if not choice.get("index"))
        alternatives = [options for choice in choices for options in _alternatives(choice.get("logprobs") or {})]
        gaps = [_gaps({as_text(token): float(score) for token, score in options.items()}) for options in alternatives]
    return Output(ids=tuple(token_ids), near=tuple(gaps))


def _alternatives(logprobs: Data) -> Iterator[Data]:
    """Yield the likeliest tokens at each position with their scores, from the `logprobs` of a completion or a chat."""
    for options in logprobs.get("top_logprobs") or ():
        yield options or {}
    for entry in logprobs.get("content") or ():
        yield {each["token"]: each["logprob"] for each in entry.get("top_logprobs") or ()}


def _gaps(logprobs: Mapping[str, float]) -> dict[int, float]:
    """Return how far each token's log-probability is below the best, by token id."""
    best = max(logprobs.values(), default=0)
    gaps = {name.removeprefix("token_id:"): best - logprob for name, logprob in logprobs.items()}
    return {int(name): round(gap, 3) for name, gap in gaps.items() if name.isdecimal() and gap <= _WIDEST_TIE}


def reference(first: Mapping[str, Output], second: Mapping[str, Output], margin: float) -> dict[str, Any]:
    """Return the expected `tokens` and the allowed `ties` of each request, from two runs of the control.

    A request is left out if a run lacks it, if it lacks log-probabilities, or if the runs differ at its first token.
    """
    usable = (name for name in first if name in second and 0 < len(first[name].ids) == len(first[name].near))
    agreements = {name: _agreement(first[name], second[name], margin) for name in usable}
    return {name: each for name, each in agreements.items() if each["tokens"]}


def _agreement(first: Output, second: Output, margin: float) -> dict[str, Sequence[Any]]:
    """Return the `tokens` on which two runs of one request agree from the start, and the `ties` allowed for each.

    `near` holds, for each position, how far each likely token scored below the best. A tie is a token within `margin`
    of the best, plus twice the noise: the largest difference between the two runs in any such figure.
    """
    agreed = [
        token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first.ids, second.ids, strict=False))
    ]
    pairs = zip(first.near[: len(agreed)], second.near, strict=False)
    noise = max((abs(x[token] - y[token]) for x, y in pairs for token in x.keys() & y.keys()), default=0)
    ties = [[token for token, gap in near.items() if gap <= margin + 2 * noise] for near in first.near[: len(agreed)]]
    return {"tokens": agreed, "ties": ties}
