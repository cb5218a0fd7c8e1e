"""What counts as the known bug, on a night and in a hunt."""

import pytest

from harness.records.hunt import Find, Span, Trigger
from harness.rulings.known import are_named, is_one_bug, rule_on_night
from harness.scenario.schema import FailurePattern
from tests.rulings.findings import DEVICE, RAISED, boundary, clean, row

ELSEWHERE = RAISED.model_copy(update={"function": "attend"})


def find(failure, length=None, options=()):
    trigger = length and Trigger(options=[list(options)], sizes={"prompt_tokens": length})
    met = {"number": 1, "variant": {}, "boot": 1, "requests": 1, "probing_seconds": 0, "traffic": {}}
    return Find(**met, failure=failure, trigger=trigger)


@pytest.mark.parametrize(
    ("old", "new", "known"),
    [
        (find(RAISED), find(RAISED), True),
        (find(DEVICE), find(DEVICE), False),
        (find(DEVICE, Span(low=17, high=17)), find(DEVICE, Span(low=49, high=49)), False),
        (find(DEVICE, Span(low=17)), find(DEVICE, Span(low=49, high=49)), True),
        (find(DEVICE, Span(low=17)), find(DEVICE, Span(low=17), ["top_k"]), False),
        (find(DEVICE, Span(low=17)), find(RAISED, Span(low=17)), False),
    ],
)
def test_where_the_logs_cannot_tell_only_the_same_traffic_makes_a_failure_known(old, new, known):
    assert is_one_bug(old, new) == known


NIGHTS = {
    "the first night": ([], boundary(1500), "known", None),
    "nothing has moved": ([boundary(1500)] * 2, boundary(1500), "known", None),
    "another bug fits the pattern": ([boundary(1500)], boundary(1500, ELSEWHERE), "different-failure", "another-bug"),
    "and it is still there": (
        [boundary(1500), boundary(1, ELSEWHERE)],
        boundary(1, ELSEWHERE),
        "different-failure",
        "another-bug",
    ),
    "the known one is alone again": ([boundary(1500), boundary(1, ELSEWHERE)], boundary(1500), "known", None),
    "it has spread": ([boundary(1500), boundary(900)], boundary(900), "boundary-moved", "worse"),
    "it has drawn back": ([boundary(1500)], boundary(2000), "boundary-moved", None),
    "and stays there": ([boundary(1500), boundary(2000)], boundary(2000), "known", None),
    "and spreads again": ([boundary(1500), boundary(2000)], boundary(1500), "boundary-moved", "worse"),
    "a device fault in its place": ([boundary(1500, DEVICE)], boundary(1500, DEVICE), "known", None),
    "a device fault elsewhere": ([boundary(1500, DEVICE)], boundary(3000, DEVICE), "different-failure", "another-bug"),
    "no pattern fits": ([], boundary(1500, known=False), "different-failure", None),
    "a rung was refused": ([], boundary(1500, untested=[9], tested=[row(9, passes=0)]), "not-tested", None),
    "it is gone": ([boundary(1500)], clean(1500), "fixed", None),
    "its value was not sent": ([boundary(1500)], clean(1000), "not-tested", None),
    "it stays gone": ([boundary(1500), clean(1500)], clean(1500), "as-expected", None),
    "it is back": ([boundary(1500), clean(1500), boundary(1500)], boundary(1500), "regressed", "returned"),
    "it was never shown to be gone": ([boundary(1500), clean(1000)], boundary(1500), "known", None),
}


@pytest.mark.parametrize(("earlier", "now", "outcome", "why"), NIGHTS.values(), ids=NIGHTS)
def test_a_night_is_ruled_as_the_table_says(earlier, now, outcome, why):
    ruled, reason = rule_on_night(earlier, now)
    assert (ruled, reason and reason.why) == (outcome, why)


def test_a_pattern_stands_for_one_bug():
    loose, narrow = FailurePattern(exception="TypeError"), FailurePattern(function="sample")
    both = [RAISED, ELSEWHERE]
    assert [are_named(both, patterns) for patterns in ([loose], [loose, narrow], [narrow, narrow])] == [
        False,
        True,
        False,
    ]
