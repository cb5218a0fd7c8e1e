"""Tokens or words in random order, which is the default."""

import random
from collections.abc import Sequence

from harness.standalone.replayer.texts import shuffled_words
from harness.traffic.content.content import Content

# Each server tokenizes this once, which gives token ids that its model has and that are not special.
SAMPLE_TEXT = (
    "The keeper of a small lighthouse wrote down the weather every hour: wind from the west, light rain "
    "before noon, and a calm sea by evening. Ships passed with coal, grain or timber, and she counted each "
    "of them. In winter the nights were long, so she mended nets, baked bread and read about distant rivers."
)
# Printable ASCII in a byte-level vocabulary, and ordinary tokens in most others.
FALLBACK_TOKENS = tuple(range(33, 127))


# The head is as long as the shortest block of the prefix cache, so no two prompts share a prefix. Every prompt ends the
# same way, so what the model generates, and how many draft tokens it accepts, depends on little but the length. The
# period of the rest is a prime, so that it never repeats in step with a block or a chunk.
def random_ids(ids: Sequence[int], length: int, seed: str) -> list[int]:
    """Return `length` token ids: a head that differs with the seed, and then a fixed rest."""
    head = random.Random(seed).choices(ids, k=min(length, 16))
    # The period is a prime, so it never repeats in step with a block. Its end is used, so all prompts end alike.
    rest = random.Random(0).choices(ids, k=4099) * (length // 4099 + 1)
    return head + rest[len(rest) - length + len(head) :]


CONTENT = Content("synthetic", text=shuffled_words, draw=random_ids)
