"""The reference that output is compared with. It comes from the control: the same server without speculation."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from harness.probe.traffic.reply import Reply
from harness.records.outcome import Output

_WIDEST_TIE = 4.0  # in log-probability; a token further below the best is not recorded


def output_of(reply: Reply) -> Output:
    """Take the tokens and their alternatives from a reply."""
    return Output(ids=tuple(reply.token_ids), near=tuple(_gaps(options or {}) for options in reply.alternatives))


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


def _agreement(a: Output, b: Output, margin: float) -> dict[str, Sequence[Any]]:
    """Return the tokens up to the first at which two runs differ, and the near ties at each of them.

    A token is a near tie if it is within `margin` of the best, plus twice the noise between the two runs.
    """
    agreed = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a.ids, b.ids, strict=False))]
    pairs = zip(a.near[: len(agreed)], b.near, strict=False)
    noise = max((abs(x[token] - y[token]) for x, y in pairs for token in x.keys() & y.keys()), default=0)
    ties = [[token for token, gap in near.items() if gap <= margin + 2 * noise] for near in a.near[: len(agreed)]]
    return {"tokens": agreed, "ties": ties}
