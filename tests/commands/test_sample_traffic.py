"""The sample of a probe is valid traffic, however far it is cut."""

import pytest

from harness.commands.shared.sample_traffic import Passed, plan_sample
from harness.records.outcome import Outcome
from harness.records.result import SavedProbe
from harness.scenario.schema import Point


@pytest.mark.parametrize("checks", [{"needle": True}, {"degenerate": True}, {"min_acceptance": 0.5}])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("part", [1, 0.3, 0])
def test_a_cut_leaves_the_scenarios_own_checks_what_they_need(checks, inside, part):
    server = {"model": "m", "speculative": {"method": "ngram", "num_speculative_tokens": 3}}
    point = Point(server=server, request={"prompt_tokens": 500, "max_tokens": 64}, checks=checks)
    passed = Passed(SavedProbe(position=0, value=None, seed=0), point, Outcome(status="pass", seconds=1))
    sample = plan_sample(passed, None, inside=inside, part_of_length=part).point
    assert sample.checks.consistent
    assert (sample.request.length < 500) == (inside or part < 1)
