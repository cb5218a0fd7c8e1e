"""What is launched is what was asked for, and is saved."""

import pytest

import harness
from tests.forked import command
from tests.support import AT_120

NEEDS_IT = "prompt >= 120 and env.get('VLLM_ATTENTION_BACKEND') == 'FLASHINFER'"


@pytest.fixture
def exported(rig, monkeypatch):
    """A run whose crash needs a variable that only the shell had."""
    with monkeypatch.context() as shell:
        shell.setenv("VLLM_ATTENTION_BACKEND", "FLASHINFER")
        shell.setenv("VLLM_CACHE_ROOT", "/on/this/host")
        return rig.run(NEEDS_IT, ladder=AT_120)


@pytest.mark.processes
def test_a_variable_from_the_shell_is_saved_and_repeated(rig, exported):
    saved = harness.load_scenario(rig.out / "scenario.yaml").server.env
    assert (saved["VLLM_ATTENTION_BACKEND"], "VLLM_CACHE_ROOT" in saved) == ("FLASHINFER", False)
    assert "VLLM_ATTENTION_BACKEND=FLASHINFER" in exported.findings[0].launch
    assert rig.repro().returncode == 1
    assert harness.verify(rig.out).proofs[0].ruling == "still-fails"


@pytest.mark.processes
def test_a_saved_run_is_repeated_without_the_variables_of_another_shell(rig, monkeypatch):
    rig.run("prompt >= 120 and 'VLLM_HIDES_IT' not in env", ladder=AT_120)
    monkeypatch.setenv("VLLM_HIDES_IT", "1")
    assert harness.verify(rig.out).proofs[0].ruling == "still-fails"


@pytest.mark.processes
def test_minimize_really_drops_a_variable_that_the_shell_has(rig, monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASHINFER")
    found = rig.find(NEEDS_IT, ladder=AT_120, options={"minimize": True}).minimized
    assert {each.name: each.effect for each in found.settings}["VLLM_ATTENTION_BACKEND=FLASHINFER"] == "served"


@pytest.mark.parametrize("written", ["image", "venv", "vllm"])
@pytest.mark.parametrize("typed", ["image", "venv", "vllm"])
def test_the_last_choice_of_build_wins(rig, written, typed):
    builds = {"image": "vllm:old", "venv": "/opt/venv", "vllm": "0.29.0"}
    server = harness.load_scenario(rig.write(server={written: builds[written]}), {typed: builds[typed]}).server
    assert [name for name in builds if getattr(server, name)] == [typed]


@pytest.mark.parametrize(
    ("server", "arguments", "said"),
    [
        ({"image": "vllm:old", "venv": "/opt/venv"}, [], "keep one, or choose with --runtime"),
        ({}, ["--runtime", "process", "--set", "image=vllm:new"], "give only one"),
        ({}, ["--url", "http://127.0.0.1:1", "--yes", "--set", "vllm=nightly"], "cannot change a server"),
    ],
)
def test_a_build_that_would_not_run_is_refused(rig, server, arguments, said):
    done = command("run", rig.write(server=server), *arguments)
    assert (done.returncode, said in done.stderr, rig.seen("boot")) == (2, True, [])
