"""The checks on a reply's output and on the server's counters. Each raises TroubleError if it fails."""

import re
from collections.abc import Mapping
from typing import Any

from harness.probe.traffic.reply import Reply
from harness.probe.traffic.trouble import SHORT, WRONG, TroubleError

_LOOP = re.compile(r"(.{1,16}?)\1{5,}", re.DOTALL)  # matched against the text backwards
_SHORTEST_LOOP = 24  # characters; a shorter repeat could be a horizontal rule or an ellipsis
_MIN_TOKENS = 8
_EXCERPT_LENGTH = 600


def _wrong_output(kind: str, detail: str, reply: Reply) -> TroubleError:
    """Make the error for a failed check, with the start of the output as its excerpt."""
    return TroubleError(WRONG, detail, kind, f"The output of request {reply.name}:\n{reply.text[:_EXCERPT_LENGTH]}")


def check_needle(reply: Reply, code: str) -> None:
    """Check that the output contains the code that was hidden in the prompt."""
    if code not in re.sub(r"(?<=\d)[, ](?=\d)", "", reply.text):
        raise _wrong_output("needle-missed", f"the output lacks the code {code} that the prompt gives", reply)


def is_too_short_to_judge(reply: Reply) -> bool:
    """Return True if `max_tokens` cut the output off too early to tell whether it is degenerate."""
    return reply.finish == "length" and reply.generated < _MIN_TOKENS


def flaw_in(text: str, tokens: int) -> str:
    """Say how the text of so many tokens is degenerate: it ends in a loop, is blank or is no text. Return "" if not."""
    # The text is matched backwards, so a loop is found even if its last repeat was cut off.
    loop = _LOOP.match(text[::-1])
    shortest = min(max(_SHORTEST_LOOP, len(text) // 2), len(text))
    if loop and tokens >= _MIN_TOKENS and len(loop[0]) >= shortest:
        return f"ends by repeating {loop[1][::-1]!r}"
    if not text.strip() or len(re.findall(r"[\ufffd\x00-\x08\x0e-\x1f]", text)) > len(text) / 4:
        return "is blank, or is not text"
    return ""


def flaw_of(reply: Reply) -> "str | None":
    """Return the flaw at the end of a reply, or None if it has too few tokens to tell."""
    return None if reply.generated < _MIN_TOKENS else flaw_in(reply.tail, reply.generated)


def check_degenerate(reply: Reply) -> None:
    """Check that the output is text, is not blank, and does not end in a loop."""
    if is_too_short_to_judge(reply):
        raise TroubleError(SHORT, f"the check for degenerate output needs at least {_MIN_TOKENS} output tokens")
    if flaw := flaw_in(reply.text, reply.generated):
        raise _wrong_output("degenerate-output", f"the output {flaw}", reply)


def check_control(reply: Reply, reference: Mapping[str, Any]) -> None:
    """Check that the output has the same tokens as the control's, up to the first near tie that went the other way.

    `reference` has the `tokens` on which two runs of the control agree, and the near `ties` at each of them.
    """
    if not reply.token_ids:
        raise TroubleError(SHORT, "the server returns no token ids, so its output cannot be compared")
    for place, (given, expected) in enumerate(zip(reply.token_ids, reference["tokens"])):  # noqa: B905
        if given != expected:
            if given in reference["ties"][place]:
                return  # rounding can decide a near tie either way, and the tokens after it may then differ too
            detail = f"output token {place + 1} is {given}, where the control without speculation has {expected}"
            raise _wrong_output("differs-from-control", detail, reply)


def check_counters(counts: Mapping[str, float], wants: Mapping[str, Any], own_requests: int) -> None:
    """Check that a probe hit the prefix cache, that its script sent requests, and that enough drafts were accepted.

    `counts` is how much each of the server's counters grew during the probe, and `wants` says which checks apply.
    `own_requests` is how many requests crashladder sent to see whether the server was alive.
    """
    # Only whole blocks hit the cache, and speculation gives up the last block, so a quarter of the prefix is enough.
    hits = counts.get("cache_hits", counts.get("old_cache_hits"))
    if wants["shared"] and (hits or 0) < wants["shared"] / 4:
        why = "the server has no counter for that" if hits is None else "it may be shorter than a block, or sent once"
        raise TroubleError(SHORT, f"the shared prefix was not seen to hit the prefix cache; {why}")
    if wants["script"] and counts.get("first_tokens", 0) <= own_requests:
        raise TroubleError(SHORT, "the server's counters do not show that the script sent anything")
    if (floor := wants["min_acceptance"]) is None:
        return
    if "drafted" not in counts or counts.get("generated", 0) - counts.get("first_tokens", 0) < _MIN_TOKENS:
        raise TroubleError(SHORT, "acceptance cannot be measured: it needs vLLM's counters, and more output tokens")
    if not counts["drafted"] and wants["always_drafts"]:
        raise TroubleError(WRONG, "nothing was drafted", "low-acceptance")
    if counts["drafted"] < _MIN_TOKENS:
        raise TroubleError(SHORT, f"only {counts['drafted']:.0f} tokens were drafted, too few to measure acceptance")
    if (rate := counts["accepted"] / counts["drafted"]) < floor:
        raise TroubleError(WRONG, f"draft acceptance is {rate:.1%}, under the floor of {floor:.1%}", "low-acceptance")
