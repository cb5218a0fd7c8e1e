"""Searches over a number of the launch, which start at the top rung and share their boundaries."""

from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, strategies as st

from harness.records.problem import Hint, KnownFailure, Problem
from tests.simulation import REFUSE, simulate, threshold

K = Problem((1, 15), needs_boot=True)
GUESSED = replace(K, neighbour=Hint(11, 12))


def booted(search):
    return list({probe.boot: probe.value for probe in search.probes}.values())


def answer(search):
    return search.verdict.conclusion, search.verdict.passes_at, search.verdict.fails_at, search.verdict.confirmed


def healthy(value, server):
    return None


def test_a_new_search_starts_at_the_top_and_needs_no_lowest_rung():
    assert booted(simulate(K, threshold(12), steady=False)) == [15, 8, 12, 10, 11, 11, 11, 12]


@pytest.mark.parametrize(("both_fail", "most"), [(True, 13), (False, 10)])
def test_two_variants_take_no_more_boots_than_the_target(both_fail, most):
    def boots(first):
        second = simulate(
            replace(K, neighbour=Hint(first - 1, first)), threshold(first) if both_fail else healthy, steady=False
        )
        assert answer(second) == (
            ("boundary", first - 1, first, True) if both_fail else ("no-failure", None, None, False)
        )
        return simulate(K, threshold(first), steady=False).boots + second.boots

    assert fmean(map(boots, range(2, 16))) <= most


@given(st.integers(2, 40), st.integers(2, 40), st.sampled_from([(1, 40), (1, 3, 7, 15, 40)]))
def test_a_wrong_guess_never_changes_the_answer(first, guess, rungs):
    search = simulate(Problem(rungs, needs_boot=True, neighbour=Hint(guess - 1, guess)), threshold(first))
    assert answer(search) == ("boundary", first - 1, first, True)


def test_the_top_rung_shows_a_window_that_starts_at_a_configs_limit():
    verdict = simulate(replace(K, limits=(5,)), lambda k, server: "bug" if 5 <= k <= 8 else None).verdict
    assert verdict.failing_ranges == ((5, 8),)


def test_a_passing_top_rung_alone_clears_no_small_value():
    assert answer(simulate(K, lambda k, server: "bug" if k < 4 else None)) == ("boundary", 4, 3, True)
    assert booted(simulate(K, healthy)) == [15, 1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, [12, 15]), ({"every_rung": True}, [12, 15, 1]), ({"known": KnownFailure(15, 1, 4)}, [12, 15, 1])],
)
def test_a_healthy_variant_skips_the_lowest_rung_once_large_values_have_failed_in_another(changes, expected):
    assert booted(simulate(replace(GUESSED, **changes), healthy)) == expected


def test_every_rung_tries_the_lowest_after_a_boundary():
    assert 1 in booted(simulate(replace(K, every_rung=True), threshold(12)))


def test_where_every_value_fails_a_wide_range_is_not_halved_to_its_end():
    search = simulate(Problem((256, 131_072), needs_boot=True), threshold(0))
    assert (search.verdict.conclusion, search.boots) == ("always-fails", 6)


def test_a_refused_value_on_the_way_down_is_stepped_over():
    search = simulate(K, lambda k, server: REFUSE if k == 8 else threshold(5)(k, server))
    assert answer(search) == ("boundary", 4, 5, True)


@pytest.mark.parametrize("changes", [{"midpoint": True}, {"listed": True}])
def test_the_baseline_and_a_list_still_climb(changes):
    assert booted(simulate(replace(K, **changes), threshold(12)))[:2] == [1, 15]
