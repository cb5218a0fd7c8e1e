"""Checks that a server still speculates as it did. A patch that stops drafting cures any crash in the draft."""

from collections.abc import Mapping

from harness.records.result import Finding, SavedProbe
from harness.scenario.schema import Server
from harness.scenario.speculative import always_drafts

GAUGE_TOKENS = 32  # a request that generates fewer says too little of its drafts
# Acceptance differs from prompt to prompt, and with length, but not by this much.
_COLLAPSED_BELOW = 0.25
_FEWEST_EXPECTED = 8  # drafts or accepted tokens; fewer could be missing by chance
SWITCHED_OFF = "speculation is off"
NO_COUNTERS = "the server gives no counters, so it was not checked that it still drafts"


def can_tell(counts: Mapping[str, float]) -> bool:
    """Return True if enough tokens were generated to judge the drafting by these counters."""
    return counts.get("generated", 0) - counts.get("first_tokens", 0) >= GAUGE_TOKENS - 1


def longer(saved: SavedProbe, finding: Finding) -> SavedProbe:
    """Return the probe with enough output to measure drafting, and a prompt that leaves room for it."""
    value, limit = saved.value, finding.resolved.get("max_model_len")
    if finding.axis == "prompt_tokens" and limit:
        value = min(value, limit - GAUGE_TOKENS)
    return saved.model_copy(update={"value": value, "max_tokens": GAUGE_TOKENS})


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
