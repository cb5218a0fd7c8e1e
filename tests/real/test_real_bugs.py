"""The reported vLLM bugs that ship as scenarios, each through `crashladder demo`."""

import pytest

import harness
from harness.logs.bug import Bug
from harness.scenario import examples
from tests.support import boundary, command


def bug(name, mark, matches=None, most_boots=None):
    return pytest.param(name, matches, most_boots, marks=mark, id=name)


@pytest.mark.parametrize(
    ("name", "matches", "most_boots"),
    [
        bug("overlong-max-model-len", pytest.mark.real, "the target's 512 positions"),
        bug("prefix-lm-budget-hang", pytest.mark.real, "the token budget of 2048", most_boots=3),
        bug("dynamic-k-medusa", pytest.mark.long),
        bug("top-k-uninitialised", pytest.mark.long),
        bug("ngram-pipeline-parallel", pytest.mark.long),
        bug("embedding-at-max-length-hang", pytest.mark.long, "one less than max_model_len"),
        bug("null-block-hang", pytest.mark.long, "the 896 tokens that the KV pool has"),
    ],
)
def test_the_demo_finds_the_boundary_that_the_scenario_expects(cpu, tmp_path, name, matches, most_boots):
    done = command("demo", name, "--out", tmp_path / "run")
    assert done.returncode == 0, done.stdout + done.stderr
    result = harness.load_result(tmp_path / "run")
    (finding,), (expected,) = result.findings, harness.load_scenario(examples.find(f"cpu-{name}")).expect
    assert boundary(finding) == ("boundary", expected.passes_at, expected.fails_at, True)
    assert Bug(finding.failure).fits(expected.failure)
    assert finding.other_failures == []
    assert matches in finding.matches if matches else finding.matches is None
    if most_boots:
        assert result.boots <= most_boots
