"""Checks that a server still speculates as it did. A patch that stops drafting cures any crash in the draft."""

from collections.abc import Mapping

from harness.scenario.schema import Server
from harness.scenario.speculative import always_drafts

GAUGE_TOKENS = 32  # a request that generates fewer says too little of its drafts
# Acceptance differs from prompt to prompt, and with length, but not by this much.
_COLLAPSED_BELOW = 0.25
_FEWEST_EXPECTED = 8  # drafts or accepted tokens; fewer could be missing by chance


def can_tell(counts: Mapping[str, float]) -> bool:
    """Return True if enough tokens were generated to judge the drafting by these counters."""
    return counts.get("generated", 0) - counts.get("first_tokens", 0) >= GAUGE_TOKENS - 1


def collapse(before: Mapping[str, float], after: Mapping[str, float], server: Server) -> str | None:
    """Return how drafting has collapsed since `before`, or None if it has not. `server` is from before the change."""
    if not can_tell(after):
        return None
    if not can_tell(before):
        return "nothing is drafted" if always_drafts(server.draft) and not after.get("drafted") else None
    scale = after["generated"] / before["generated"]
    for name, what in (("drafts", "drafts were made"), ("accepted", "draft tokens were accepted")):
        expected, found = before.get(name, 0) * scale, after.get(name, 0)
        if expected >= _FEWEST_EXPECTED and found < expected * _COLLAPSED_BELOW:
            return f"{found:.0f} {what} in {after['generated']:.0f} tokens, where there used to be {expected:.0f}"
    return "nothing is drafted" if before.get("drafted") and not after.get("drafted") else None
