"""From a ladder to a problem for the search."""

import pytest

import harness
from harness.commands.run.plan import numeric_rungs, plan
from harness.records.problem import Hint
from harness.runner.options import Job, Options
from tests.support import DRAFT


@pytest.mark.parametrize(
    ("values", "longest", "known_failing", "rungs"),
    [
        ([100, 900], None, [], [100, 900]),
        ([100, 900], 2000, [], [100, 900]),
        ([100, 900], 500, [], [100, 500, 900]),
        ([100, "max"], 500, [], [100, 500]),
        (["max"], None, [], [1]),
        ([100, 900], None, [300, 950, None], [100, 300, 900]),
    ],
)
def test_the_rungs_of_an_axis_of_numbers(values, longest, known_failing, rungs):
    assert numeric_rungs(values, longest, known_failing) == rungs


def planned(rig, ladder, resolved=None, **options):
    scenario = harness.load_scenario(rig.write(server=DRAFT, ladder=ladder))
    return plan(Job(scenario, Options(**options)), 0, resolved)


@pytest.mark.parametrize(
    ("ladder", "expected"),
    [
        ({"prompt_tokens": [10, 20]}, {"rungs": (10, 20), "needs_boot": False, "reaches": (79, 1, 0), "tolerance": 5}),
        ({"num_speculative_tokens": [1, 8]}, {"rungs": (1, 8), "needs_boot": True, "reaches": ()}),
        ({"tensor_parallel_size": [1, 2, 8]}, {"rungs": (0, 1, 2), "needs_boot": True, "tolerance": 1}),
        ({"requests": [1, 50]}, {"accumulates": True, "needs_boot": False}),
        ({"venv": ["a", "b"]}, {"rungs": (0, 1), "versions": True}),
        (None, {"rungs": (0,), "needs_boot": False}),
    ],
)
def test_what_each_kind_of_axis_is_like(rig, ladder, expected):
    problem = planned(rig, ladder, tolerance=5).problem
    assert {name: getattr(problem, name) for name in expected} == expected


def test_a_suspected_boundary_is_the_first_place_to_look(rig):
    hint = planned(rig, {"prompt_tokens": [10, 20]}, suspected=(14, 15)).problem.last_boundary
    assert (hint.above, hint.at_most) == (14, 15)


def test_a_length_is_planned_again_once_the_servers_limit_is_known(rig):
    before, after = (planned(rig, {"prompt_tokens": [10, "max"]}, said) for said in (None, {"max_model_len": 1000}))
    assert (before.provisional, after.provisional, after.problem.rungs) == (True, False, (10, 936))


@pytest.mark.parametrize(("confirmed", "hint"), [(True, Hint(14, 15)), (False, None)])
def test_the_last_runs_failure_is_a_rung_and_its_confirmed_boundary_a_hint(rig, confirmed, hint):
    ends = {"passes_at": 14, "fails_at": 15, "confirmed": confirmed}
    last = harness.Finding(variant={}, axis="prompt_tokens", conclusion="boundary", **ends)
    problem = planned(rig, {"prompt_tokens": [10, 20]}, earlier=(last,)).problem
    assert (problem.rungs, problem.last_boundary) == ((10, 15, 20), hint)
