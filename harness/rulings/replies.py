"""Whether replies have turned to garbage, as they may when a bad read no longer faults.

A healthy model also loops on random tokens. So a flaw counts only beside other replies that do not have it: those of
the passing side, or those from before the change. With 6 prompts on each side, a healthy model that loops on half of
all prompts is taken for garbage about twice in 1,000 times.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from harness.records.followups import Reason, Ruling, Why

PROMPTS = 6  # on each side
_TOKEN_ZERO = "ends by repeating '!'"  # in most vocabularies, and what greedy sampling makes of NaN


@dataclass(frozen=True)
class Replies:
    """The flaw of each reply at one point, and of those that they are compared with. A sound reply has ""."""

    seen: Sequence[str]  # each to another prompt
    beside: Sequence[str]
    is_far: bool = False  # their prompts are much longer, and a healthy model may loop more on those
    is_literal: bool = False  # there is only one prompt
    at: Mapping[str, Any] = field(default_factory=dict)


def stand_out(replies: Replies) -> bool:
    """Return True if every reply at the tested point (`seen`) is flawed, unlike those it is compared with (`beside`).

    Each reply is given as its flaw, such as a loop, or as "" if it is sound. They stand out if they share one flaw that
    the others hardly have. They also do if there are enough others, to prompts of a like length, and nearly all of
    those are sound. With only one, literal prompt, both tests are stricter.
    """
    seen, beside = replies.seen, replies.beside
    if not seen or not all(seen) or len(beside) < 2:
        return False
    flaws_allowed = len(beside) // PROMPTS  # one for each full set of prompts
    # With a literal prompt, the only flaw that counts by itself is repeating token 0, as NaN in the logits does.
    is_one_flaw = len(set(seen)) == 1 and (not replies.is_literal or seen[0] == _TOKEN_ZERO)
    if is_one_flaw and beside.count(seen[0]) <= flaws_allowed:
        return True
    is_comparable = len(beside) >= PROMPTS and not replies.is_far
    return is_comparable and sum(map(bool, beside)) <= (0 if replies.is_literal else flaws_allowed)


def side_to_sample(replies: Replies, before: Sequence[str]) -> Literal["seen", "beside"] | None:
    """Return which reply to get next, to tell whether replies are garbage, or None if no more could decide.

    "seen" asks for one at the tested point, and "beside" for one to compare with. The two sides grow in turn, for as
    long as the tested replies could still stand out as flawed. `before` has the flaws of the old server's replies,
    which are a second thing to compare with.
    """
    if not replies.seen:
        return "seen"
    has_enough_seen = len(replies.seen) >= (1 if replies.is_literal else PROMPTS)
    missing_beside = PROMPTS - len(replies.beside)
    # Would the tested replies stand out if all the missing comparisons turned out to be sound?
    sound_replies = [""] * missing_beside
    may_stand_out = stand_out(replace(replies, beside=[*replies.beside, *sound_replies]))
    if may_stand_out and missing_beside and (has_enough_seen or len(replies.beside) <= len(replies.seen)):
        return "beside"
    if has_enough_seen:
        return None
    return "seen" if may_stand_out or stand_out(replace(replies, beside=before)) else None


def garbage(replies: Replies) -> Reason | None:
    """Return the objection to a fix if the replies after it are garbage, and otherwise None.

    They must be flawed where the replies that they are compared with are not. There must also be enough of them, unless
    the scenario has only one, literal prompt.
    """
    if not stand_out(replies) or (len(replies.seen) < PROMPTS and not replies.is_literal):
        return None
    flaw = replies.seen[0]
    numbers = {"replies": len(replies.seen), "beside": len(replies.beside), "alike": replies.beside.count(flaw)}
    return Reason(why=Why.GARBAGE, ruling=Ruling.GARBAGE, at=dict(replies.at), detail=flaw, numbers=numbers)
