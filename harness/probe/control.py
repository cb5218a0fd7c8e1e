"""What a control's outputs allow: the tokens on which it agrees with itself, and the near ties among them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from pydantic import BaseModel

from harness.probe.traffic.reply import Answer

_WIDEST_TIE = 4.0  # of log-probability; nothing further from the best is worth recording


class Output(BaseModel, frozen=True):
    ids: tuple[int, ...]
    near: tuple[dict[int, float], ...]  # at each, how far the likeliest tokens lie below the best

    @classmethod
    def of(cls, answer: Answer) -> "Output":
        near = []
        for options in answer.alternatives:
            best = max((options or {}).values(), default=0)
            gaps = {name.removeprefix("token_id:"): best - logprob for name, logprob in (options or {}).items()}
            near.append(
                {int(name): round(gap, 3) for name, gap in gaps.items() if name.isdecimal() and gap <= _WIDEST_TIE}
            )
        return cls(ids=tuple(answer.token_ids), near=tuple(near))


def reference(first: Mapping[str, Output], second: Mapping[str, Output], margin: float) -> dict[str, Any]:
    """For each request that both runs of the control have, with the likelihood of every token."""
    usable = (name for name in first if name in second and 0 < len(first[name].ids) == len(first[name].near))
    allowed = {name: _allowed(first[name], second[name], margin) for name in usable}
    return {name: each for name, each in allowed.items() if each["tokens"]}


def _allowed(a: Output, b: Output, margin: float) -> dict[str, Sequence[Any]]:
    steady = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a.ids, b.ids, strict=False))]
    pairs = zip(a.near[: len(steady)], b.near, strict=False)
    wobble = max(
        (abs(gap - other[token]) for own, other in pairs for token, gap in own.items() if token in other), default=0
    )
    ties = [[token for token, gap in near.items() if gap <= margin + 2 * wobble] for near in a.near[: len(steady)]]
    return {"tokens": steady, "ties": ties}
