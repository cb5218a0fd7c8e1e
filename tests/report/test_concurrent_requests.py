"""How a report describes a probe of several requests."""

import pytest

from harness.records.failure import ScheduledRequest
from harness.report.causes import describe_scheduled
from harness.report.facts import each_probe


def test_requests_that_were_equally_far_share_a_sentence():
    decoding = ScheduledRequest(computed_tokens=32, generated_tokens=1, scheduled_tokens=4)
    new = ScheduledRequest(computed_tokens=0, scheduled_tokens=32)
    assert list(describe_scheduled([new, decoding, decoding, decoding])) == [
        "In the step that failed, a request had 0 tokens computed and 0 generated, with 32 more scheduled.",
        "In the step that failed, 3 requests each had 32 tokens computed and 1 generated, with 4 more scheduled.",
    ]


@pytest.mark.parametrize(("workload", "ending"), [({}, "ignore_eos=true"), ({"requests": 3}, "requests=3")])
def test_a_ladder_of_concurrency_gives_the_number_of_requests_only_if_it_is_set(rig, workload, ending):
    result = rig.run(ladder={"concurrency": [1, 2]}, workload=workload)
    assert each_probe(result, result.findings[0]).endswith(ending)
