"""Real vLLM on the CPU goes on after an exception in its step, and stock boots confirm what it shows."""

import pytest

import harness
from harness.scenario import examples
from tests.support import boundary, journal

pytestmark = pytest.mark.usefixtures("cpu")
WIDE = {"ladder.prompt_tokens": [100, 1500], "checks.consistent": False, "expect": []}


def case(name, example, fails_at, mark=pytest.mark.long, **settings):
    return pytest.param(example, settings, fails_at, marks=mark, id=name)


@pytest.mark.parametrize(
    ("example", "settings", "fails_at"),
    [
        case("the V2 runner", "cpu-short-draft", 497, pytest.mark.real),
        case("the V1 runner", "cpu-overlong-max-model-len", 510),
        case("two ranks", "cpu-overlong-max-model-len", 510, tensor_parallel_size=2),
        case("async scheduling", "cpu-short-draft", 497, gpu_paths=True),
        case(
            "an old release",
            "cpu-overlong-max-model-len",
            510,
            vllm="0.20.0",
            **{"env.VLLM_CPU_OMP_THREADS_BIND": "auto"},
        ),
    ],
)
def test_a_boundary_without_hints_takes_four_boots(tmp_path, example, settings, fails_at):
    scenario = harness.load_scenario(examples.find(example), WIDE | settings)
    result = harness.run(scenario, out="run", config_hints=False)
    assert (*boundary(result.findings[0]), result.boots) == ("boundary", fails_at - 1, fails_at, True, 4)
    outcomes = [event["outcome"] for event in journal(tmp_path / "run") if event["event"] == "outcome"]
    assert sum(each["recovered"] for each in outcomes) >= 3
    assert [boot.boot for boot in result.boot_log if boot.purpose.endswith("recover")] == [2]
    assert result.findings[0].boot > 2
