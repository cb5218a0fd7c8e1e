"""Prompts of an exact length, as token ids."""

import random
from collections.abc import Sequence

# Each server tokenizes this once, which gives token ids that its model has and that are not special.
SAMPLE_TEXT = (
    "The keeper of a small lighthouse wrote down the weather every hour: wind from the west, light rain "
    "before noon, and a calm sea by evening. Ships passed with coal, grain or timber, and she counted each "
    "of them. In winter the nights were long, so she mended nets, baked bread and read about distant rivers."
)
# Printable ASCII in a byte-level vocabulary, and ordinary tokens in most others.
FALLBACK_TOKENS = tuple(range(33, 127))

# Tokens. No block of the prefix cache is shorter, and a block's hash covers all the blocks before it.
HEAD = 16
BODY_PERIOD = 4099  # a prime, so that the body never repeats in step with a block or chunk


def prompt(length: int, seed: str, tokens: Sequence[int]) -> list[int]:
    """Return `length` token ids: a head that differs with the seed, and then a fixed body.

    Because of the head, no two probes share a prefix. Because every prompt ends the same way, what the model generates,
    and so how many draft tokens it accepts, depends as little as possible on anything but the length.
    """
    head = random.Random(seed).choices(tokens, k=min(length, HEAD))
    rest = length - len(head)
    body = random.Random(0).choices(tokens, k=BODY_PERIOD) * (rest // BODY_PERIOD + 1)
    return head + body[len(body) - rest :]
