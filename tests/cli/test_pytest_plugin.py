"""Scenarios as pytest tests."""

import pytest

from tests.forked import command


def test_the_pytest_plugin_collects_scenarios_only_when_asked(rig):
    rig.add("healthy")
    rig.add("broken", "True", ladder=None)
    rig.add("elsewhere", needs={"gpus": 64})

    def pytest_says(*arguments):
        return command("-q", "-p", "no:cacheprovider", "suite", *arguments, program=pytest.main).stdout

    assert "no tests ran" in pytest_says()
    said = pytest_says("--crashladder")
    assert "1 failed, 1 passed, 1 skipped" in said
    assert "regressed\nAlways fails" in said
