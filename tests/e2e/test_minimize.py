"""`--minimize` finds the settings that a failure needs."""

import pytest

import harness
from tests.support import DRAFT


def test_minimize_sorts_thirty_settings_in_far_fewer_boots(rig):
    args = {f"flag-{n}": n for n in range(24)} | {"compilation-config.level": 3, "enforce-eager": True}
    faults = [
        {"when": "'MY_BOOT' not in env", "do": "die at boot", "log": "type"},
        {"when": "k and 'flag-7' in flags and 'enforce-eager' not in flags", "log": "assert"},
        "k and 'flag-7' in flags and env.get('VLLM_USE_V2_MODEL_RUNNER') != '1'",
    ]
    env = {"MY_BOOT": "1", "MY_IDLE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    server = DRAFT | {"args": args, "tensor_parallel_size": 2}
    # The stand-in's own variables are what plants the faults, so they come from outside the scenario.
    with pytest.MonkeyPatch.context() as outside:
        for name, value in rig.env(*faults).items():
            outside.setenv(name, value)
        result = rig.run(*faults, server=server, env=env, ladder=None, options={"minimize": True})
        again = rig.run(*faults, server=server, env=env, ladder=None, options={"minimize": True, "resume": True})
        assert harness.run(harness.load_scenario(rig.out / "minimal.yaml"), out="minimal").findings[0].confirmed

    found = result.findings[0].minimized
    effects = {setting.name: setting.effect for setting in found.settings if not setting.name.startswith("STANDIN")}
    assert {name: effect for name, effect in effects.items() if effect != "same-failure"} == {
        "speculative": "served",
        "--flag-7 7": "served",
        "--enforce-eager": "other-failure",
        "MY_BOOT=1": "untested",
        "VLLM_HOST_IP=127.0.0.1": "untested",
    }
    assert {control.name: control.effect for control in found.controls} == {
        "no speculation": "served",
        "no prefix caching": "same-failure",
        "TP 1": "same-failure",
        "the V2 model runner": "served",
    }
    assert again.boots == result.boots <= 24
    assert all(boot["env"]["VLLM_HOST_IP"] == "127.0.0.1" for boot in rig.seen("boot"))
    assert harness.load_scenario(rig.out / "minimal.yaml").server.args == {"flag-7": 7, "enforce-eager": True}
    assert "| **`--flag-7 7`** | needed |" in harness.render(result)
