"""Whether a server still speculates as it did. A change that stops drafting cures any crash in the draft."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.records.followups import Reason, Ruling, Why

GAUGE_TOKENS = 32  # a request that generates fewer says too little of its drafts
# Acceptance differs from prompt to prompt, and with length, but not by this much.
_COLLAPSED_BELOW = 0.25
_FEWEST_EXPECTED = 8  # drafts or accepted tokens; fewer could be missing by chance


@dataclass(frozen=True)
class Drafting:
    """How a server's counters grew over some requests, before and after a change."""

    before: Mapping[str, float]
    after: Mapping[str, float]
    always_drafts: bool = False  # its method drafts in every step, unlike n-grams
    switched_off: bool = False  # the change has removed the speculative config
    at: Mapping[str, Any] = field(default_factory=dict)


def can_tell(counts: Mapping[str, float]) -> bool:
    """Return True if enough tokens were generated to judge the drafting by these counters."""
    return counts.get("generated", 0) - counts.get("first_tokens", 0) >= GAUGE_TOKENS - 1


def collapse(seen: Drafting) -> Reason | None:
    """Return the objection to a fix if the server speculates far less after the change than before, or else None.

    `seen` has vLLM's counters of generated, drafted and accepted tokens from both times. Speculation that is switched
    off, or counters that have vanished, are objections too. With too few tokens to tell, return None.
    """
    before, after = seen.before, seen.after

    def collapsed(why: Why, **numbers: float) -> Reason:
        """Return the reason that drafting has collapsed, with the numbers that show it."""
        return Reason(why=why, ruling=Ruling.DRAFTING_COLLAPSED, at=dict(seen.at), numbers=numbers)

    if seen.switched_off:
        return collapsed(Why.SPECULATION_OFF)
    if not after:
        return Reason(why=Why.NO_COUNTERS) if before.get("drafted") else None
    if not can_tell(after):
        return None
    # The old counts are scaled to the number of tokens that were generated after the change.
    scale = after["generated"] / before["generated"] if can_tell(before) else 0
    for counter, why in (("drafts", Why.FEWER_DRAFTS), ("accepted", Why.FEWER_ACCEPTED)):
        expected = before.get(counter, 0) * scale
        found = after.get(counter, 0)
        if expected >= _FEWEST_EXPECTED and found < expected * _COLLAPSED_BELOW:
            return collapsed(why, found=found, expected=expected, generated=after["generated"])
    must_draft = before.get("drafted") if can_tell(before) else seen.always_drafts
    return collapsed(Why.NOTHING_DRAFTED) if must_draft and not after.get("drafted") else None
