"""The workarounds that --minimize tries."""

from types import SimpleNamespace

import pytest

from harness.commands.run.minimize import _controls
from harness.scenario.schema import Server


@pytest.mark.parametrize(("version", "tried"), [("0.33.0", ["the V1 model runner"]), ("0.34.0", [])])
def test_no_boot_is_spent_on_a_model_runner_that_vllm_no_longer_has(version, tried):
    finding = SimpleNamespace(resolved={"vllm": version, "model_runner": "V2"})
    assert [name for name, _ in _controls(Server(model="m"), finding) if "runner" in name] == tried
