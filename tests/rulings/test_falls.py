"""Which differences in acceptance and speed are marked falls."""

import pytest

from harness.records.result import Finding, ValueRow
from harness.rulings.falls import falls


def finding(drafts=50, seconds=2.0, value=100, **measures):
    counts = {"passes": 2, "failures": 0, "other_failures": 0, "restarts": 0}
    usual = {"acceptance_rate": 0.75, "tokens_per_second": 50, "ttft_seconds": 0.2}
    row = ValueRow(value=value, rung=True, seconds=seconds, note="", drafts=drafts, measures=usual | measures, **counts)
    return Finding(variant={}, axis="prompt_tokens", conclusion="no-failure", tested=[row])


@pytest.mark.parametrize(
    ("earlier", "now", "fallen"),
    [
        ([{}], {"acceptance_rate": 0}, ["acceptance_rate"]),
        ([{}], {"acceptance_rate": None, "drafts": 0}, ["acceptance_rate"]),
        ([{"drafts": None}], {"acceptance_rate": 0.4}, ["acceptance_rate"]),
        ([{}], {"acceptance_rate": 0.6}, []),
        ([{"acceptance_rate": 0.06}], {"acceptance_rate": 0}, []),
        ([{}], {"acceptance_rate": 0, "drafts": 3}, []),
        ([{"drafts": 3}], {"acceptance_rate": 0}, []),
        ([{}, {"acceptance_rate": 0}], {"acceptance_rate": 0}, []),
        ([{}], {"acceptance_rate": 0, "value": 200}, []),
        ([{}], {"tokens_per_second": 30}, ["tokens_per_second"]),
        ([{}], {"tokens_per_second": 40}, []),
        ([{}], {"tokens_per_second": 30, "seconds": 0.22}, []),
        ([{}, {"tokens_per_second": 90}], {}, []),
        ([{"ttft_seconds": 4}], {"ttft_seconds": 9, "seconds": 11}, ["ttft_seconds"]),
        ([{}], {"ttft_seconds": 0.6}, []),
    ],
)
def test_a_fall_is_large_well_measured_and_below_every_recent_run(earlier, now, fallen):
    assert [fall.figure for fall in falls([finding(**each) for each in earlier], finding(**now))] == fallen
