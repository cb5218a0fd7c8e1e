"""Exploring on a server that recovers: it saves boots, and only stock servers give evidence."""

from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from harness.records.problem import Problem
from tests.simulation import PROBLEM, simulate, threshold

RUNGS = Problem((100, 400, 700, 1000))


def answer(search):
    return search.verdict.conclusion, search.verdict.passes_at, search.verdict.fails_at, search.verdict.confirmed


@given(st.sampled_from([RUNGS, PROBLEM, Problem((1, 393_216))]), st.floats(0, 1))
def test_a_boundary_takes_at_most_four_boots_whatever_the_range(problem, share):
    low, high = problem.rungs[0] + 1, problem.rungs[-1]
    first = round(low + share * (high - low))
    search = simulate(problem, threshold(first), recovers=True)
    assert (answer(search), search.boots <= 4) == (("boundary", first - 1, first, True), True)
    assert len({probe.boot for probe in search.probes if probe.value == first}) >= 2
    assert any(probe.fresh for probe in search.probes if probe.value == first - 1)


@given(st.integers(405, 700), st.integers(405, 2000))
def test_a_changed_server_with_another_edge_does_not_move_the_answer(first, on_changed):
    search = simulate(
        RUNGS, lambda v, server: threshold(on_changed if server.boot == 2 else first)(v, server), recovers=True
    )
    assert (answer(search), bool(search.explored)) == (("boundary", first - 1, first, True), True)


def test_a_window_that_exploring_shows_is_found_on_stock_servers_too():
    search = simulate(RUNGS, lambda value, server: "bug" if 350 <= value <= 450 else None, recovers=True)
    assert (search.verdict.failing_ranges, search.verdict.confirmed) == (((350, 450),), True)
    assert search.boots == 5  # the first failure, exploring, one for each edge, and the confirmation


def test_small_values_that_fail_are_explored_too():
    search = simulate(RUNGS, lambda value, server: "bug" if value < 250 else None, recovers=True)
    assert (answer(search), bool(search.explored)) == (("boundary", 250, 249, True), True)


@pytest.mark.parametrize("changes", [{"midpoint": True}, {"limits": (550,)}, {"needs_boot": True}, {"fresh": True}])
def test_nothing_is_explored_where_it_cannot_help_or_is_not_wanted(changes):
    search = simulate(replace(RUNGS, **changes), threshold(550), recovers=True)
    assert (answer(search), search.explored) == (("boundary", 549, 550, True), [])
