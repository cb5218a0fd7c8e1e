"""The built-in texts with which a prompt is filled."""

from __future__ import annotations

import random

SENTENCE_PARTS = (
    "The keeper|A young pilot|The baker|Her brother|An old surveyor|The ferryman|A visitor|The teacher|Our neighbour",
    "repaired|painted|carried|described|counted|sold|found|measured|borrowed|cleaned|sketched|forgot",
    "the wooden gate|a basket of pears|two heavy nets|the harbour map|a copper lamp|some winter coats|the garden wall",
    "before sunrise|after the storm|on market day|in late autumn|during the fair|at low tide|the next morning",
    "because the road was closed|while the town slept|although it was raining|as the bells rang|to please the mayor",
)


def prose(chance: random.Random | None = None) -> str:
    """Return 1,500 simple sentences, which are always the same."""
    chance, parts = chance or random.Random(0), [each.split("|") for each in SENTENCE_PARTS]
    return "".join(f" {' '.join(map(chance.choice, parts[: chance.randint(3, 5)]))}." for _ in range(1500))


def shuffled_words() -> str:
    """Return the words of the prose in an order that means nothing, and is always the same."""
    chance = random.Random(0)
    words = prose(chance).replace(".", "").lower().split()
    return " " + " ".join(chance.sample(words, len(words)))
