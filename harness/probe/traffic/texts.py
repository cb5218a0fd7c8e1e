"""Text to fill a prompt with, and the needle: a code that is hidden in the prompt for the model to repeat."""

import random

from harness.base.decoding import file_text

_WHO = "The keeper|A young pilot|The baker|Her brother|An old surveyor|The ferryman|A visitor|The teacher|Our neighbour"
_DID = "repaired|painted|carried|described|counted|sold|found|measured|borrowed|cleaned|sketched|forgot"
_WHAT = (
    "the wooden gate|a basket of pears|two heavy nets|the harbour map|a copper lamp|some winter coats|the garden wall"
)
_WHEN = "before sunrise|after the storm|on market day|in late autumn|during the fair|at low tide|the next morning"
_WHY = "because the road was closed|while the town slept|although it was raining|as the bells rang|to please the mayor"
SENTENCE_PARTS = [each.split("|") for each in (_WHO, _DID, _WHAT, _WHEN, _WHY)]
SENTENCES = 1500
_LARGEST_MIB = 128  # about 30 million tokens
_CHARACTERS_PER_TOKEN = 12  # more than any tokenizer averages

QUESTION = "\n\nWhat is the secret code?"
CUE = "\nAnswer: The secret code is"  # without a chat template, a model needs the answer begun for it


def source_text(name: str, tokens: int) -> str:
    """Return `natural` prose, `synthetic` words in random order, or enough of the file `name` for `tokens` tokens."""
    if name not in ("natural", "synthetic"):
        return file_text(name, "a text file", _LARGEST_MIB)[: characters_for(tokens)]
    rng, parts = random.Random(0), SENTENCE_PARTS
    prose = "".join(f" {' '.join(map(rng.choice, parts[: rng.randint(3, 5)]))}." for _ in range(SENTENCES))
    words = prose.replace(".", "").lower().split()
    return prose if name == "natural" else " " + " ".join(rng.sample(words, len(words)))


def characters_for(tokens: int) -> int:
    """Return how many characters of a text file are read for a prompt of so many tokens."""
    return max(tokens, 4096) * _CHARACTERS_PER_TOKEN


def make_needle(seed: str) -> "tuple[str, str]":
    """Return a four-digit code, and the sentence that states it."""
    code = str(random.Random(seed).randrange(1000, 10000))
    return code, f"\n\nThe secret code is {code}. Remember it.\n\n"
