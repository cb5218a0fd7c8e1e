"""A scan that is planned ahead sends what the search would have asked for, one probe at a time."""

import pytest

from harness.records.problem import Problem
from harness.search.ahead import scan
from harness.search.evidence.tally import read_evidence
from harness.search.probes import NextProbe, Score
from tests.simulation import REJECT, simulate

FAULTS = {
    "none": lambda value, server: None,
    "every tenth": lambda value, server: "bug" if value % 10 == 0 else None,
    "some are refused": lambda value, server: REJECT if value > 25 else None,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_plan_is_what_the_search_asks_for(fault):
    problem = Problem(tuple(range(1, 31)), scan=True, repeats=3)
    seen, longest = simulate(problem, FAULTS[fault]).probes, 0
    for index, now in enumerate(seen):
        evidence = read_evidence(problem, seen[:index], live=not now.fresh)
        planned = scan.following(evidence, NextProbe(now.value, now.purpose, fresh=now.fresh))
        for before, probe, sent in zip(seen[index:], planned, seen[index + 1 :], strict=False):
            if before.outcome != Score.PASS:
                break
            assert (probe.value, probe.purpose) == (sent.value, sent.purpose)
        longest = max(longest, len(planned))
    assert longest > 40
