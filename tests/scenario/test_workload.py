"""Mistakes in a scenario's request, workload and checks."""

import pytest

import harness


@pytest.mark.parametrize(
    ("blocks", "said"),
    [
        (
            {"workload": {"steps": [{"prompt_token": 1}]}},
            r"workload.steps\[0\].prompt_token: .*did you mean 'prompt_tokens'",
        ),
        ({"workload": {"steps": [{"prompt_tokens": 5}]}}, "prompt_tokens changes nothing"),
        ({"workload": {"steps": [{}]}, "ladder": {"workload.steps.1.rate": [1, 2]}}, "has no part 1"),
        ({"workload": {"duration": 5, "requests": 9}}, "duration sets the number"),
        ({"workload": {"mix": [{"idle": 1}]}}, "every part only waits"),
        ({"ladder": {"rate": [1, 9]}}, "rate changes nothing"),
        ({"workload": {"rate": 5, "requests": 9}, "ladder": {"concurrency": [1, 4]}}, "it has no concurrency"),
        ({"workload": {"script": ["x"]}, "ladder": {"extra_body.n": [1, 2]}}, "changes nothing"),
        ({"request": {"top_p": 0.5}}, "goes under extra_body"),
        ({"request": {"extra_body": {"max_tokens": 5}}}, "request.max_tokens"),
        ({"request": {"text": "naturel"}}, "synthetic, natural, repeated or a file"),
        ({"checks": {"control": True}}, "a server that speculates"),
        (
            {"workload": {"replay": "scenario.yaml"}, "ladder": None},
            "scenario.yaml:1: each line must be one JSON object",
        ),
    ],
)
def test_a_mistake_in_the_traffic_is_named_before_any_boot(rig, blocks, said):
    with pytest.raises(harness.ScenarioError, match=said):
        rig.run(**blocks)
    assert not rig.out.exists()
