"""Spare servers change how long a search takes, and never what is true."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st

from harness.records.problem import Hint, Problem, Purpose
from harness.search.ahead.spares import ahead, arrange
from harness.search.evidence.tally import read_evidence
from harness.search.probes import NextProbe
from harness.search.strategy import decide
from tests import fault_models
from tests.simulation import H200, PROBLEM, Fleet, Late, simulate

K = Problem((1, 15), needs_boot=True)


@settings(max_examples=12)
@given(st.integers(2, 4), st.randoms(use_true_random=True), st.booleans(), st.sampled_from(["bug", Late(requests=1)]))
def test_no_order_in_which_boots_finish_changes_the_blame_or_the_answer(servers, dice, by_k, answer):
    problem = replace(K, rungs=(1, 6)) if by_k else PROBLEM
    first = dice.randint(problem.rungs[0] + 1, problem.rungs[-1])
    fleet = Fleet(H200, servers, slowdown=lambda: dice.uniform(0.1, 5))
    search = simulate(problem, lambda value, server: answer if value >= first else None, steady=False, fleet=fleet)
    assert (search.verdict.passes_at, search.verdict.fails_at, search.verdict.confirmed) == (first - 1, first, True)
    assert all(failure.value >= first for failure in read_evidence(problem, search.probes, live=False).failures)


@settings(max_examples=12)
@given(st.sampled_from(sorted(fault_models.MODELS)), st.integers(0, 50))
def test_the_numbers_of_the_boots_do_not_change_a_verdict(name, seed):
    planted, search = fault_models.run(name, seed)
    numbers = random.Random(seed).sample(range(1, 1000), search.boots + 1)
    renumbered = [replace(probe, boot=numbers[probe.boot]) for probe in search.probes]
    verdict = decide(planted.problem, renumbered, live=search.probes[-1].outcome == "pass")
    assert replace(verdict, confidence=None) == replace(search.verdict, confidence=None)
    assert verdict.confidence == pytest.approx(search.verdict.confidence)


def test_the_first_spares_of_a_server_axis_are_the_middle_and_both_sides_of_it():
    middle, *sides = (
        value for value, _ in ahead(read_evidence(K, (), live=False), NextProbe(15, Purpose.RUNG), 3, None)
    )
    assert (middle, sorted(sides)) == (8, [4, 12])


def test_the_last_spares_confirm_the_two_sides_and_then_start_the_next_variant():
    problem = replace(K, last_boundary=Hint(11, 12))
    evidence = read_evidence(problem, (), live=False)
    wanted = ahead(evidence, decide(problem, (), live=False), 6, K)
    assert wanted[:4] == [(11, False), (11, False), (11, False), (12, False)]
    assert (12, True) in wanted


@pytest.mark.parametrize(
    ("have", "wanted", "room", "expected"),
    [
        ("", "aab", 2, ([], ["a", "a"])),
        ("xa", "a", 2, ([], [])),
        ("xa", "ab", 2, ([0], ["b"])),
        ("aa", "ba", 2, ([1], ["b"])),
    ],
)
def test_a_spare_is_stopped_only_when_its_room_is_needed(have, wanted, room, expected):
    assert arrange(have, wanted, room) == expected
