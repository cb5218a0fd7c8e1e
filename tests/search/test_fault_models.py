"""A seeded sample of the faults that `make bench` runs in full, and what the search says of each kind."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from statistics import median

import pytest

from harness.records.problem import Hint, KnownFailure, Problem
from harness.search.confidence.rules import CONFIDENCE
from tests.fault_models import LENGTH, MODELS, K, bug, grade, is_cleared, run
from tests.simulation import Late, simulate, threshold

MOST_BOOTS = {
    "16 of every 128 lengths fail": 21,
    "200 commits; 30% of boots are immune": 32,
}


@pytest.mark.parametrize("name", MODELS)
def test_each_fault_gets_its_answer_and_is_not_then_called_gone(name):
    runs = (run(name, seed) for seed in range(20))
    met = list(islice((each for each in runs if grade(*each) != "unseen"), 3))
    grades = [grade(planted, search) for planted, search in met]
    assert "wrong" not in grades
    assert "right" in grades
    assert median(search.boots for _, search in met) <= MOST_BOOTS.get(name, 16)
    for planted, search in met:
        assert not is_cleared(planted, search.verdict)
        if name.startswith("Only a first request"):
            assert_lone_value_is_shown(search)
        else:
            assert not search.verdict.confirmed or search.verdict.confidence >= CONFIDENCE


def assert_lone_value_is_shown(search):
    """A lone value has no edge to state a confidence in, so it is confirmed by counting boots."""
    verdict = search.verdict
    tries = [(probe.value - verdict.fails_at, probe) for probe in search.probes]
    below = {probe.boot for gap, probe in tries if gap < 0 and probe.fresh}
    above = {probe.boot for gap, probe in tries if gap > 0 and probe.fresh}
    used = {probe.boot for gap, probe in tries if gap == 0 and not probe.fresh}
    assert (verdict.confirmed, verdict.confidence) == (True, None)
    assert min(verdict.failures, len(below), len(above), len(used)) >= 3


def sides(search):
    """Return on how many boots each side was seen, and whether each was a server's first request."""
    verdict = search.verdict
    ends = [[probe for probe in search.probes if probe.value == end] for end in (verdict.passes_at, verdict.fails_at)]
    return [(len({probe.boot for probe in end}), any(probe.fresh for probe in end)) for end in ends]


def test_a_predicted_device_fault_takes_two_boots_with_each_side_fresh_and_the_lower_rungs_tried():
    search = simulate(replace(LENGTH, limits=(200_000,)), threshold(200_000), steady=False)
    assert (search.boots, search.verdict.confirmed, sides(search)) == (2, True, [(1, True), (2, True)])
    assert {probe.value for probe in search.probes} == {8_000, 120_000, 150_000, 199_999, 200_000}


def test_on_a_server_axis_a_device_fault_must_pass_on_three_boots():
    search = simulate(replace(K, last_boundary=Hint(11, 12)), threshold(12), steady=False)
    assert (search.boots, search.verdict.confirmed, sides(search)) == (5, True, [(3, True), (2, True)])


def test_one_stray_at_the_lowest_rung_is_reported_beside_the_threshold():
    once = ["bug"]
    search = simulate(Problem((100, 400, 700)), lambda v, server: once.pop() if once else threshold(500)(v, server))
    verdict = search.verdict
    assert (verdict.conclusion, verdict.fails_at, verdict.confirmed, verdict.strays) == ("boundary", 500, True, (100,))


def test_an_engine_that_dies_after_the_last_reply_is_found_only_by_waiting():
    def fault(value, server):
        return Late(seconds=5) if value >= 110 else None

    assert simulate(Problem((100, 120)), fault, max_tokens=1).verdict.conclusion == "no-failure"
    verdict = simulate(Problem((100, 120), linger=8), fault, max_tokens=1).verdict
    assert (verdict.conclusion, verdict.passes_at, verdict.fails_at, verdict.confirmed) == ("boundary", 109, 110, True)


def test_a_search_ends_after_its_spare_boots_and_says_how_to_go_on():
    search = simulate(replace(LENGTH, spare_boots=3), threshold(200_000))
    verdict = search.verdict
    assert (search.boots, verdict.conclusion, "--resume" in verdict.reason) == (4, "inconclusive", True)
    assert verdict.passes_at < 200_000 <= verdict.fails_at


@pytest.mark.parametrize(("sufficient", "conclusion"), [(True, "no-failure"), (False, "inconclusive")])
def test_a_known_failure_must_pass_on_as_many_boots_as_its_rate_needs(sufficient, conclusion):
    search = simulate(Problem((100, 120), known=KnownFailure(120, 3, 4, sufficient)), lambda value, server: None)
    passes = [sum(probe.value == 120 and probe.boot == boot for probe in search.probes) for boot in (1, 2, 3)]
    assert (search.boots, min(passes), search.verdict.conclusion) == (3, 4, conclusion)


@pytest.mark.parametrize("seed", [2, 7, 11])
def test_a_narrow_ramp_costs_no_boots_far_above_it(seed):
    planted, search = run("Accepted drafts blur the edge by up to k", seed)
    assert grade(planted, search) == "right"
    assert sum(probe.value == LENGTH.rungs[-1] for probe in search.probes) <= 2


@pytest.mark.parametrize("seed", range(3))
def test_the_failing_end_of_a_band_fails_on_most_boots(seed):
    edges = cycle([300_000, 308_000, 303_000, 306_400, 301_600][seed:] + [300_000, 308_000][:seed])
    edge_of = defaultdict(lambda: next(edges))
    verdict = simulate(LENGTH, lambda v, server: bug(v >= edge_of[server.boot]), steady=False).verdict
    assert (verdict.conclusion, verdict.always_fails_from >= 306_400) == ("band", True)
