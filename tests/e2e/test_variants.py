"""Named variants in a matrix."""

import pytest

import harness
from tests.support import AT_120, boundary

LAYOUTS = {"tp8": {"tensor-parallel-size": 8}, "dp8": {"data_parallel_size": 8, "args.enable-expert-parallel": True}}


def test_a_named_variant_changes_several_settings(rig):
    expect = [{"variant": "dp8", "conclusion": "boundary"}, {"variant": "tp8", "conclusion": "no-failure"}]
    fault = "flags.get('data-parallel-size') == '8' and 'enable-expert-parallel' in flags and prompt >= 120"
    result = rig.run(fault, matrix={"variant": LAYOUTS}, expect=expect, ladder=AT_120)
    tp, dp = result.findings
    assert (tp.variant, tp.conclusion, boundary(dp)) == ({"variant": "tp8"}, "no-failure", ("boundary", 119, 120, True))
    assert result.exit_status == 0
    assert harness.load_scenario(rig.out / "scenario.yaml") == harness.load_scenario(rig.file)
    one = harness.check(harness.load_scenario(rig.file, {"variant": "dp8", "data_parallel_size": 2}))
    assert ["--data-parallel-size 2 --enable-expert" in launch.command for launch in one.launches] == [True]


@pytest.mark.parametrize(
    ("matrix", "said"),
    [
        ({"variant": {"a": {"tensor_paralel_size": 2}}}, "did you mean 'tensor_parallel_size'"),
        ({"variant": {"a": {"prompt_tokens": 2}}}, "prompt_tokens is varied twice"),
        ({"variant": ["a"]}, "unknown variant"),
    ],
)
def test_a_mistake_in_a_named_variant_is_named(rig, matrix, said):
    with pytest.raises(harness.ScenarioError, match=said):
        harness.load_scenario(rig.write(matrix=matrix))
