"""Text to fill a prompt with, and a fact to hide in it."""

import random
from pathlib import Path

_WHO = "The keeper|A young pilot|The baker|Her brother|An old surveyor|The ferryman|A visitor|The teacher|Our neighbour"
_DID = "repaired|painted|carried|described|counted|sold|found|measured|borrowed|cleaned|sketched|forgot"
_WHAT = (
    "the wooden gate|a basket of pears|two heavy nets|the harbour map|a copper lamp|some winter coats|the garden wall"
)
_WHEN = "before sunrise|after the storm|on market day|in late autumn|during the fair|at low tide|the next morning"
_WHY = "because the road was closed|while the town slept|although it was raining|as the bells rang|to please the mayor"
_SENTENCES = 1500
_CHARACTERS_A_TOKEN = 12  # more than any tokenizer averages

QUESTION = "\n\nWhat is the secret code?"
CUE = "\nAnswer: The secret code is"  # without a chat template, a model needs the answer begun for it


def source(name: str, tokens: int) -> str:
    """`natural` prose, `synthetic` words in no order, or enough of a file for that many tokens."""
    if name not in ("natural", "synthetic"):
        with Path(name).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(max(tokens, 4096) * _CHARACTERS_A_TOKEN)
    chance, parts = random.Random(0), [each.split("|") for each in (_WHO, _DID, _WHAT, _WHEN, _WHY)]
    prose = "".join(f" {' '.join(map(chance.choice, parts[: chance.randint(3, 5)]))}." for _ in range(_SENTENCES))
    words = prose.replace(".", "").lower().split()
    return prose if name == "natural" else " " + " ".join(chance.sample(words, len(words)))


def needle(seed: str) -> "tuple[str, str]":
    """A code, and the sentence that gives it."""
    code = str(random.Random(seed).randrange(1000, 10000))
    return code, f"\n\nThe secret code is {code}. Remember it.\n\n"
