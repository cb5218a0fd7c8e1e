"""The search against simulated servers: the answer is true, and the boots are counted."""

import random
from dataclasses import replace
from statistics import median

import pytest
from hypothesis import given, settings, strategies as st

from harness.records.problem import Problem
from harness.search.prices import best_risk
from harness.search.probes import Score
from tests.simulation import (
    DIES_AT_BOOT,
    H200,
    LOSE,
    PROBLEM,
    REFUSE,
    REJECT,
    STUCK,
    by_position,
    search_by_chance,
    simulate,
    threshold,
)

RUNGS = (100, 400, 700, 1000)
# Where boots are cheap, the search risks more failures and needs far fewer probes. The answer must be the same.
QUICK = replace(H200, boot=5)
inside = st.integers(101, 1000)
axes = st.booleans()


def answer(search):
    verdict = search.verdict
    return verdict.conclusion, verdict.passes_at, verdict.fails_at, verdict.confirmed


def failing(condition, word="bug"):
    return lambda value, history: word if condition(value) else None


@given(inside, axes, st.integers(1, 9))
def test_a_threshold_is_found_exactly(first, needs_boot, repeats):
    search = simulate(Problem(RUNGS, needs_boot, repeats), threshold(first))
    assert answer(search) == ("boundary", first - 1, first, True)
    assert sum(probe.value == first - 1 for probe in search.probes) >= repeats


@given(inside, st.integers(1, 9))
def test_on_a_request_axis_only_failures_and_the_confirmation_cost_a_boot(first, repeats):
    search = simulate(Problem(RUNGS, repeats=repeats), threshold(first))
    assert search.boots <= 1 + sum(probe.outcome == Score.FAIL for probe in search.probes)


@given(st.integers(2, 16), st.integers(1, 9))
def test_on_a_server_axis_only_the_two_sides_are_booted_twice(first, repeats):
    search = simulate(Problem((1, 16), needs_boot=True, repeats=repeats), threshold(first))
    assert search.boots == 2 + len({probe.value for probe in search.probes}) <= 8


@given(st.integers(100, 999), axes)
def test_small_values_failing_is_a_boundary_the_other_way(last, needs_boot):
    search = simulate(Problem(RUNGS, needs_boot), failing(lambda value: value <= last), QUICK)
    assert answer(search) == ("boundary", last + 1, last, True)


@given(st.integers(101, 400), st.integers(400, 999), axes)
def test_a_window_that_a_rung_hits_is_reported_with_both_ends(first, last, needs_boot):
    verdict = simulate(
        Problem(RUNGS, needs_boot, spare_boots=30), failing(lambda value: first <= value <= last), QUICK
    ).verdict
    assert (verdict.conclusion, verdict.failing_ranges) == ("scattered", ((first, last),))


@given(st.integers(3, 12), st.integers(0, 11))
def test_a_scan_finds_every_failing_value_and_the_period(period, offset):
    rungs = tuple(range(1, 41))
    verdict = simulate(Problem(rungs, scan=True), failing(lambda value: (value + offset) % period == 0)).verdict
    expected = tuple((value, value) for value in rungs if (value + offset) % period == 0)
    assert (verdict.conclusion, verdict.failing_ranges, verdict.period) == ("scattered", expected, period)


def test_a_period_that_every_later_rung_hits_is_not_a_threshold():
    verdict = simulate(Problem((100, 256, 512)), failing(lambda value: value % 256 == 0)).verdict
    assert (verdict.conclusion, verdict.failing_ranges) == ("scattered", ((256, 256), (512, 512)))


@given(st.integers(2, 16), st.sets(st.integers(2, 15)))
def test_refused_values_are_stepped_around(first, refused):
    def fault(value, history):
        return REFUSE if value in refused else threshold(first)(value, history)

    testable = set(range(1, 17)) - refused
    expected = max(v for v in testable if v < first), min(v for v in testable if v >= first)
    assert answer(simulate(Problem((1, 16), needs_boot=True), fault)) == ("boundary", *expected, True)


@pytest.mark.parametrize(("rungs", "refused"), [((1, 64), range(33, 65)), ((1, 15), [1]), ((1, 15), range(1, 10))])
def test_a_refused_end_rung_does_not_hide_the_boundary(rungs, refused):
    def fault(value, history):
        return REFUSE if value in refused else threshold(12)(value, history)

    assert answer(simulate(Problem(rungs, needs_boot=True), fault)) == ("boundary", 11, 12, True)


@pytest.mark.parametrize("start", range(20_000, 340_000, 64_000))
def test_a_period_that_every_round_rung_hits_is_not_a_boundary(start):
    search = simulate(PROBLEM, failing(lambda value: value > start and value % 16 == 0))
    assert search.verdict.conclusion == "scattered"


def test_a_wide_stretch_that_is_rejected_is_left_as_a_gap():
    def fault(value, history):
        return "bug" if value > 90_000 else REJECT if value > 20_000 else None

    search = simulate(Problem((1000, 100_000)), fault)
    assert answer(search) == ("boundary", 20_000, 90_001, True)
    assert len(search.probes) < 200


@given(inside, inside)
def test_the_failure_that_borders_the_passes_is_the_subject(bug, memory):
    def fault(value, history):
        return "memory" if value >= memory else "bug" if value >= bug else None

    search = simulate(Problem(RUNGS), fault, QUICK)
    first = min(bug, memory)
    assert answer(search) == ("boundary", first - 1, first, True)
    assert search.verdict.failure.signature == fault(first, [])


@given(st.integers(101, 999))
def test_the_failure_looked_for_is_found_below_another(first):
    def fault(value, history):
        return "memory" if value == 1000 else "bug" if value >= first else None

    assert answer(simulate(Problem((100, 1000)), fault, QUICK, look_for="bug")) == ("boundary", first - 1, first, True)


def test_the_failure_looked_for_is_found_above_another():
    def fault(value, history):
        return "bug" if value >= 800 else "other" if 390 <= value <= 410 else None

    search = simulate(Problem(RUNGS), fault, look_for="bug")
    assert (search.verdict.passes_at, search.verdict.fails_at) == (799, 800)


@given(inside, axes)
def test_a_pass_that_leaves_the_engine_stuck_does_not_stand(first, needs_boot):
    search = simulate(Problem(RUNGS, needs_boot), failing(lambda value: value >= first, STUCK), QUICK)
    assert answer(search) == ("boundary", first - 1, first, True)
    assert search.verdict.failure.late


@settings(max_examples=10)
@given(st.integers(3, 25))
def test_a_failure_of_the_nth_request_is_cumulative(n):
    search = simulate(Problem(RUNGS, repeats=9), lambda value, history: "bug" if len(history) + 1 == n else None)
    assert (search.verdict.conclusion, search.verdict.passes_at) == ("cumulative", None)
    assert len(search.verdict.history) == n


@settings(max_examples=10)
@given(st.integers(1200, 4000))
def test_a_failure_after_so_many_tokens_is_cumulative(budget):
    def fault(value, history):
        return "bug" if sum(history) + value > budget else None

    verdict = simulate(Problem(RUNGS), fault).verdict
    assert verdict.conclusion == "cumulative"
    assert sum(verdict.history) > budget


def test_a_failure_seen_once_does_not_hide_a_real_boundary():
    once = ["glitch"]

    def fault(value, history):
        return once.pop() if value == 400 and once else threshold(800)(value, history)

    assert answer(simulate(Problem(RUNGS), fault)) == ("boundary", 799, 800, True)


def test_a_failure_seen_once_and_never_again_is_no_boundary():
    once = ["glitch"]
    search = simulate(Problem(RUNGS), lambda value, history: once.pop() if value == 700 and once else None)
    assert answer(search) == ("flaky", None, 700, False)
    assert search.boots <= 5


@pytest.mark.parametrize("seed", range(10))
def test_failing_everywhere_by_chance_is_no_boundary(seed):
    verdict = simulate(Problem(RUNGS, repeats=9), threshold(0, 0.5, seed)).verdict
    assert verdict.conclusion in {"flaky", "always-fails"}
    assert verdict.passes_at is None


@pytest.mark.parametrize("rate", [0.3, 0.5, 0.8])
def test_a_threshold_that_fails_by_chance_is_found(rate):
    searches = [search_by_chance(rate, seed) for seed in range(4)]
    exact = [(search.verdict.passes_at, search.verdict.fails_at) == (first - 1, first) for first, search in searches]
    assert all(exact)
    assert not any(search.verdict.confirmed and not right for (_, search), right in zip(searches, exact, strict=True))
    assert median(search.boots for _, search in searches) <= 14


def test_a_boot_that_fails_is_a_try_of_its_own():
    search = simulate(Problem((1, 8), needs_boot=True), failing(lambda value: value >= 5, DIES_AT_BOOT))
    assert answer(search) == ("boundary", 4, 5, True)
    assert len({probe.boot for probe in search.probes if probe.value == 4}) == 2


def test_a_server_that_is_always_lost_ends_the_search():
    search = simulate(Problem(RUNGS), lambda value, history: LOSE)
    assert (search.verdict.conclusion, search.boots) == ("inconclusive", 3)


@given(st.randoms(use_true_random=True), axes, st.booleans())
def test_any_behaviour_at_all_ends_in_a_verdict(dice, needs_boot, can_restart):
    words = [None] * dice.randint(1, 9) + ["a", "b", REJECT, LOSE, STUCK]
    problem = Problem((1, 4, 9), needs_boot, can_restart=can_restart)
    assert simulate(problem, lambda value, history: dice.choice(words)).boots < 300


PREDICTED = Problem(RUNGS, limits=(550,))


def test_a_boundary_that_a_config_predicts_takes_two_boots():
    search = simulate(PREDICTED, threshold(550))
    assert (*answer(search), search.boots) == ("boundary", 549, 550, True, 2)


def test_on_a_server_axis_it_takes_four_and_one_for_the_top_rung():
    search = simulate(Problem((1, 15), needs_boot=True, limits=(12,)), threshold(12))
    assert (*answer(search), search.boots) == ("boundary", 11, 12, True, 5)


@given(inside, inside, axes)
def test_a_wrong_hint_never_changes_the_answer(first, hinted, needs_boot):
    search = simulate(Problem(RUNGS, needs_boot, limits=(hinted,), reaches=(79, 1, 0)), threshold(first))
    assert answer(search) == ("boundary", first - 1, first, True)


def test_a_hint_is_no_evidence():
    search = simulate(PREDICTED, lambda value, history: None)
    assert search.verdict.conclusion == "no-failure"
    assert {probe.value for probe in search.probes} >= set(RUNGS)
    assert simulate(PREDICTED, threshold(0)).verdict.conclusion == "always-fails"


def test_a_round_number_is_tried_first_where_passes_are_cheap():
    search = simulate(Problem((256, 1024), reaches=(16, 1, 0)), threshold(497), max_tokens=1)
    assert (*answer(search), search.boots) == ("boundary", 496, 497, True, 4)


@given(st.integers(20_000, 110_000))
def test_a_crash_that_shows_its_position_takes_four_boots(first):
    search = simulate(PROBLEM, threshold(first), shows=by_position(first, H200))
    assert (*answer(search), search.boots) == ("boundary", first - 1, first, True, 4)


@settings(max_examples=10)
@given(st.integers(20_000, 110_000), st.integers(9_000, 119_000))
def test_a_crash_that_points_elsewhere_never_changes_the_answer(first, elsewhere):
    search = simulate(PROBLEM, threshold(first), shows=by_position(elsewhere, H200))
    assert answer(search) == ("boundary", first - 1, first, True)


@given(st.integers(8_001, 350_000), st.sampled_from([100, 5000]))
def test_a_tolerance_stops_at_a_wider_bracket(first, tolerance):
    verdict = simulate(replace(PROBLEM, tolerance=tolerance), threshold(first)).verdict
    assert verdict.passes_at < first <= verdict.fails_at <= verdict.passes_at + tolerance
    assert verdict.confirmed


def test_a_wide_tolerance_takes_fewer_boots_than_an_exact_search():
    wide, exact = (simulate(replace(PROBLEM, tolerance=each), threshold(40_242)) for each in (5000, 1))
    assert (wide.verdict.confirmed, wide.boots < exact.boots) == (True, True)


def test_midpoint_halves_the_bracket_and_takes_no_hints():
    search = simulate(Problem((256, 1024), midpoint=True, limits=(497,)), threshold(497))
    assert [probe.value for probe in search.probes if probe.purpose == "bisect"][:3] == [640, 448, 544]
    assert answer(search) == ("boundary", 496, 497, True)


def test_the_search_leans_toward_the_cheaper_outcome():
    assert best_risk(1, 1) == pytest.approx(0.5, abs=1e-3)
    assert best_risk(1, 2) == pytest.approx((3 - 5**0.5) / 2, abs=1e-3)


@pytest.mark.parametrize("seed", [9, 11])
def test_a_server_that_has_passed_one_side_of_a_device_faults_edge_is_sent_the_other(seed):
    """The edge is drawn anew on each boot. With these draws, passes and failures of different boots look exact."""
    dice = random.Random(seed)
    fault = from_edges([dice.randint(500, 512) for _ in range(99)])
    search = simulate(Problem((256, 1024), linger=8), fault, replace(H200, boot=2), steady=False)
    assert search.verdict.conclusion == "band"


def from_edges(edges):
    return lambda value, server: "bug" if value >= edges[server.boot] else None
