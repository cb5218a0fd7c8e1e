"""Which probe is blamed for each failure."""

import pytest
from hypothesis import given, strategies as st

from harness.records.problem import Problem, Purpose
from harness.search.axes.choose import axis_of
from harness.search.evidence.blame import Timeline, blame
from harness.search.probes import Score, ScoredProbe

ENDINGS = {"": (Score.PASS, True), "!": (Score.FAIL, False), "~": (Score.FAIL, True)}


def boots(text):
    """`w` marks a witness, `!` a probe that got nothing, `~` one that died after some tokens, and `|` a new boot."""
    return [
        [probe(word, boot, fresh=not place) for place, word in enumerate(words.split())]
        for boot, words in enumerate(text.split("|"), 1)
    ]


def probe(word, boot, fresh):
    outcome, served = ENDINGS[word.lstrip("w0123456789")]
    purpose = Purpose.WITNESS if word.startswith("w") else Purpose.BISECT
    return ScoredProbe(int(word.strip("w!~")), purpose, outcome, boot, fresh, seed=0, served=served)


def blamed(probes):
    return sorted((failure.value, failure.late) for failure in blame(Timeline(axis_of(Problem((100, 900))), probes)))


CASES = {
    "a probe that fails is to blame": ("100 w100 900!", [(900, False)]),
    "a witness that gets nothing blames the pass before it": ("100 900 w100!", [(900, True)]),
    "a witness that got tokens died by itself": ("100 900 w100~", [(100, False)]),
    "so did a witness whose value fails elsewhere": ("100 900 w100! | 100!", [(100, False), (100, False)]),
    "a repeat that gets nothing blames the first of the two": ("900 900!", [(900, True)]),
    "unless the value has left a server working": ("900 900 900!", [(900, False)]),
    "or has killed a new server unanswered": ("900 900! | 900!", [(900, False), (900, False)]),
    "a pass on another boot is never to blame": ("100 900 | w100!", [(100, False)]),
}


@pytest.mark.parametrize("rule", CASES)
def test_blame(rule):
    text, expected = CASES[rule]
    assert blamed([probe for boot in boots(text) for probe in boot]) == expected


@given(st.lists(st.sampled_from(sorted(CASES)), min_size=2, max_size=3), st.randoms())
def test_no_interleaving_of_boots_changes_the_blame(rules, dice):
    queues = boots(" | ".join(CASES[rule][0] for rule in rules))
    in_series = [probe for queue in queues for probe in queue]
    mixed = [dice.choice([queue for queue in queues if queue]).pop(0) for _ in in_series]
    assert blamed(mixed) == blamed(in_series)
