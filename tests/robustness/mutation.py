"""Seeded damage to data and to text, for the tests that expect only crashladder's own errors."""

import copy
import os
import random

# Set CRASHLADDER_MUTATIONS to a number to try that many times as many.
EFFORT = int(os.environ.get("CRASHLADDER_MUTATIONS", 1))
MARKUP = "<img src=x>\nrm planted"
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 7, 10**30, 1.5, -0.0, 1e308, float("nan"), float("inf")),
    *("", " ", "max", "~", "~nobody/x", "a\0b", "\ud83d", "é😀", "${", "${UNSET}", "9" * 5000, "/dev/zero", MARKUP),
    *([], [None], [[]], ["a", 1], {}, {"": None}, {"a": {"b": []}}, '{"a": NaN}', "{'", "a " * 300),
]
ODD_TEXT = [
    *("\0", "\t", "\r", "\n", "\xa0", "\ufeff", "\x85", "\u2028", "😀", "\\", "'", '"', "`", "$(", "${", "#", " - "),
    *(
        "&a ",
        "*a",
        "<<: ",
        "!!binary ",
        "? ",
        "|",
        "[",
        "]",
        "{",
        "}",
        ",",
        ": ",
        "=",
        "--",
        "---\n",
        "%YAML 1.3\n---\n",
    ),
    *('"\\U00110000"', '"\\ud83d"', "9" * 5000, "1e999", "0x", ".inf", "~x", "²", "٣", "[" * 100, "<<EOF\n"),
]


def places(data, path=()):
    """Yield the path of every value inside JSON-like data."""
    inner = data.items() if isinstance(data, dict) else enumerate(data[:3]) if isinstance(data, list) else ()
    for key, value in inner:
        yield (*path, key)
        yield from places(value, (*path, key))


def replaced(data, path, value):
    """Return a copy of the data with a value at a path. `...` deletes what is there."""
    data = holder = copy.deepcopy(data)
    for key in path[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return data


def damaged_data(data, dice):
    """Return the data with one value replaced or deleted."""
    return replaced(data, dice.choice(list(places(data))), dice.choice([*ODD_VALUES, ..., ..., ...]))


def damaged_text(text, dice):
    """Return the text with up to three pieces inserted, deleted or repeated."""
    for _ in range(dice.randint(1, 3)):
        gaps = [place for place, char in enumerate(text) if char in " \n"] or [0]
        start = dice.choice([dice.choice(gaps) + 1, dice.randrange(len(text) + 1)])
        end = start + dice.choice([0, 0, 1, 5, 40])
        text = text[:start] + dice.choice([dice.choice(ODD_TEXT), "", text[start:end] * 3]) + text[end:]
    return text


def seeds(count):
    """Yield seeded dice, and print each seed so that a failure shows its own."""
    for seed in range(count * EFFORT):
        print("seed", seed)
        yield random.Random(seed)
