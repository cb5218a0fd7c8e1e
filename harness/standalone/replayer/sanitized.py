"""Judges a probe by what the server's sanitizer saw while it was sent."""

from __future__ import annotations

from harness.standalone.replayer.replay import REJECTED, WRONG, Replayer, TroubleError


def ask_sanitizer(replayer: Replayer, check: str, ending: TroubleError | None) -> None:
    """Raise TroubleError if the sanitizer saw a fault, or cannot show that there was none.

    `check` is the one that must have looked. `ending` is how the probe failed, if it did. A fault comes before that,
    which may follow from it.
    """
    try:
        seen = replayer.ask("/sanitizer", {"take": True})
    except TroubleError as trouble:
        raise ending or TroubleError(trouble.ending, f"the sanitizer does not answer: {trouble}") from None
    if fault := seen["fault"]:
        raise TroubleError(WRONG, f"the sanitizer saw a fault:\n{fault['excerpt']}")
    if not ending and (seen["troubles"] or not seen["looked"].get(check)):
        raise TroubleError(REJECTED, " ".join([f"the sanitizer did not check the {check}.", *seen["troubles"]]))
