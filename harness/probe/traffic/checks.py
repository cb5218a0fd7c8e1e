"""What a reply's output must be. Each check raises TroubleError."""

import re
from collections.abc import Mapping
from typing import Any

from harness.probe.traffic.reply import Answer
from harness.probe.traffic.trouble import SHORT, WRONG, TroubleError

_LOOP = re.compile(r"(.{1,16}?)\1{5,}", re.DOTALL)  # matched against the text backwards
_SHORTEST_LOOP = 24  # characters; less could be a rule or an ellipsis
_FEWEST_TOKENS = 8
_SHOWN = 600


def _wrong(kind: str, detail: str, answer: Answer) -> TroubleError:
    return TroubleError(WRONG, detail, kind, f"The output of request {answer.name}:\n{answer.text[:_SHOWN]}")


def check_needle(answer: Answer, code: str) -> None:
    if code not in re.sub(r"(?<=\d)[, ](?=\d)", "", answer.text):
        raise _wrong("needle-missed", f"the output lacks the code {code} that the prompt gives", answer)


def is_too_short_to_judge(answer: Answer) -> bool:
    return answer.finish == "length" and answer.generated < _FEWEST_TOKENS


def check_degenerate(answer: Answer) -> None:
    text = answer.text
    if is_too_short_to_judge(answer):
        raise TroubleError(SHORT, f"fewer than {_FEWEST_TOKENS} output tokens cannot be seen to be degenerate")
    # It may have been cut in the middle of what it repeats, which reads as a loop backwards all the same.
    loop = _LOOP.match(text[::-1])
    if (
        loop
        and answer.generated >= _FEWEST_TOKENS
        and len(loop[0]) >= min(max(_SHORTEST_LOOP, len(text) // 2), len(text))
    ):
        raise _wrong("degenerate-output", f"the output ends by repeating {loop[1][::-1]!r}", answer)
    if not text.strip() or len(re.findall(r"[\ufffd\x00-\x08\x0e-\x1f]", text)) > len(text) / 4:
        raise _wrong("degenerate-output", "the output is blank, or is not text", answer)


def check_control(answer: Answer, reference: Mapping[str, Any]) -> None:
    """`reference` has the tokens on which the control agrees with itself, and the near ties at each."""
    if not answer.token_ids:
        raise TroubleError(SHORT, "the server returns no token ids, so its output cannot be compared")
    for place, (given, expected) in enumerate(zip(answer.token_ids, reference["tokens"])):  # noqa: B905
        if given != expected:
            if given in reference["ties"][place]:
                return  # rounding may tip a near tie either way, and all that follows differs by right
            detail = f"output token {place + 1} is {given}, where the control without speculation has {expected}"
            raise _wrong("differs-from-control", detail, answer)


def check_counters(counts: Mapping[str, float], wants: Mapping[str, Any], own_requests: int) -> None:
    """What only the growth of the server's counters over a whole probe can show."""
    hits = counts.get("cache_hits", counts.get("old_cache_hits"))
    # Only whole blocks hit, and speculation gives up the last.
    if wants["shared"] and (hits or 0) < wants["shared"] / 4:
        why = (
            "the server has no counter for that"
            if hits is None
            else "it may be shorter than a block, or sent only once"
        )
        raise TroubleError(SHORT, f"the shared prefix was not seen to hit the prefix cache; {why}")
    if wants["script"] and counts.get("first_tokens", 0) <= own_requests:
        raise TroubleError(SHORT, "the server's counters do not show that the script sent anything")
    if (floor := wants["min_acceptance"]) is None:
        return
    if "drafted" not in counts or counts.get("generated", 0) - counts.get("first_tokens", 0) < _FEWEST_TOKENS:
        raise TroubleError(SHORT, "acceptance cannot be measured: it needs vLLM's counters, and more output tokens")
    if not counts["drafted"] and wants["always_drafts"]:
        raise TroubleError(WRONG, "nothing was drafted", "low-acceptance")
    if counts["drafted"] < _FEWEST_TOKENS:
        raise TroubleError(SHORT, f"only {counts['drafted']:.0f} tokens were drafted, too few to measure acceptance")
    if (rate := counts["accepted"] / counts["drafted"]) < floor:
        raise TroubleError(WRONG, f"draft acceptance is {rate:.1%}, under the floor of {floor:.1%}", "low-acceptance")
