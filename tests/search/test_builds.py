"""The search over a range of builds, of which some have no wheel and some do not start."""

import random

import pytest

from harness.records.problem import Problem
from tests.simulation import ABSENT, DIES_AT_BOOT, REFUSE, simulate


def search(fault, count=200, **options):
    """Return the verdict, and the builds that were installed."""
    found = simulate(Problem((0, count - 1), needs_boot=True, versions=True), lambda value, _: fault(value), **options)
    return found.verdict, {probe.value for probe in found.probes if not probe.absent}


@pytest.mark.parametrize("is_fix", [False, True])
@pytest.mark.parametrize("first", range(4, 196, 13))
def test_with_a_tenth_of_the_wheels_missing_it_takes_at_most_12_installs(first, is_fix):
    missing = set(random.Random(first).sample(range(200), 20))
    verdict, installs = search(lambda n: ABSENT if n in missing else "bug" if (n >= first) != is_fix else None)
    present = sorted(set(range(200)) - missing)
    sides = [max(n for n in present if n < first), min(n for n in present if n >= first)]
    assert (sorted([verdict.passes_at, verdict.fails_at]), verdict.confirmed) == (sides, True)
    assert len(installs) <= 12


def test_wheels_that_lag_the_last_commit_cost_nothing():
    verdict, installs = search(lambda n: ABSENT if n > 190 else "bug")
    assert (verdict.conclusion, installs) == ("always-fails", {0, 190})


@pytest.mark.parametrize("trouble", [REFUSE, DIES_AT_BOOT])
@pytest.mark.parametrize("is_broken", [lambda n: n >= 150, lambda n: n < 60], ids=["late", "early"])
def test_many_builds_that_do_not_start_are_bisected_past(trouble, is_broken):
    verdict, installs = search(lambda n: trouble if is_broken(n) else "bug" if n >= 120 else None, look_for="bug")
    assert (verdict.passes_at, verdict.fails_at, verdict.confirmed) == (119, 120, True)
    assert len(installs) <= 14


def test_a_death_at_boot_is_found_like_any_failure():
    verdict, installs = search(lambda n: DIES_AT_BOOT if n >= 77 else None)
    assert (verdict.passes_at, verdict.fails_at, len(installs) <= 10) == (76, 77, True)


def test_a_fix_that_is_a_refusal_confirms_the_last_build_that_fails():
    verdict, installs = search(lambda n: REFUSE if n >= 77 else "bug")
    assert (verdict.passes_at, verdict.fails_at, verdict.confirmed, len(installs) <= 10) == (None, 76, True, True)


@pytest.mark.parametrize(("trouble", "installs"), [(REFUSE, 3), (ABSENT, 0)])
def test_it_gives_up_if_no_build_answers(trouble, installs):
    verdict, installed = search(lambda n: trouble, count=900)
    assert (verdict.conclusion, len(installed)) == ("inconclusive", installs)
