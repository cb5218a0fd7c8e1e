"""From the step that an engine died in, to the values that would reach that step."""

from harness.search.model import Hint


def from_prefill(prompt: int, computed: int, scheduled: int, max_tokens: int, k: int) -> Hint | None:
    """The scheduler dump names the chunk that died."""
    # A fault that has nothing to do with position also dies in the first chunk or the last.
    if not computed or computed + scheduled >= prompt:
        return None
    return Hint(computed - max_tokens - k - 1, computed + scheduled + 1)


def from_decode(prompt: int, generated: int, stride: int, max_tokens: int) -> Hint | None:
    """A sweep got `generated` tokens, at up to `stride` a step, and then died."""
    survived = prompt + generated - max_tokens
    return Hint(survived, survived + stride) if survived >= prompt else None


def from_count(sent: int, in_flight: int) -> Hint:
    """Those that had ended did no harm that showed."""
    return Hint(sent - in_flight, sent)
