import os
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.base.errors import UntestableError
from harness.base.files import cache_root, cpu_rig
from harness.commands import demo
from harness.scenario import examples
from tests.hub import fill_cache
from tests.real.engine import REFUSED, private_engine
from tests.real.users import USER, as_user
from tests.support import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_FILES = ["*.json", "*.safetensors", "*.txt"]


@pytest.fixture(scope="session")
def cpu():
    """The folder with the CPU build of vLLM and the tiny models."""
    try:
        demo.set_up(print)
    except UntestableError as error:
        pytest.skip(str(error))
    return cpu_rig()


@pytest.fixture(scope="session")
def smol(cpu):
    """A scenario's server for SmolLM2 with ngram speculation, which gives real text and real acceptance."""
    # In a process of its own: the library reads HF_HUB_OFFLINE once, and the tests set it.
    fetch = f"import huggingface_hub as hub; print(hub.snapshot_download({SMOL!r}, allow_patterns={SMOL_FILES}))"
    env = os.environ | {"HF_HUB_CACHE": str(cache_root() / "tests" / "hub")}
    done = subprocess.run([sys.executable, "-c", fetch], env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        pytest.skip(f"{SMOL} cannot be fetched: {done.stderr[-300:]}")
    model = done.stdout.strip()
    base = harness.load_scenario(examples.find("cpu-speculative-length-refusal")).server
    draft = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 4}
    args = base.args | {"max-num-seqs": 4}
    return {
        "vllm": base.vllm,
        "model": model,
        "max_model_len": 2048,
        "speculative": draft,
        "args": args,
        "env": base.env,
    }


@pytest.fixture(scope="session")
def _engine():
    with private_engine() as engine:
        yield engine


@pytest.fixture(params=["root", "user"])
def engine(request, _engine, monkeypatch, _apart_from_the_user):
    """The engine, with commands run as root or as an ordinary user of its group."""
    monkeypatch.setenv("DOCKER_HOST", _engine.address)
    yield _engine if request.param == "root" else request.getfixturevalue("_engine_of_a_user")
    assert _engine.client.containers.list(all=True) == []


@pytest.fixture
def _engine_of_a_user(_engine, tmp_path, tmp_path_factory, monkeypatch):
    """Root owns this user's model cache. It must stay as it is, and the user must be able to delete all else."""
    home, models, rig = tmp_path / "home", tmp_path / "hf", cpu_rig()
    fill_cache(models / "hub", "tiny/model")
    before = sorted(models.rglob("*"))
    (home / "cache").mkdir(parents=True)
    (home / "cache" / "cpu").symlink_to(rig)
    for folder in (tmp_path, home, home / "cache"):
        os.chown(folder, USER, USER)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("CRASHLADDER_CACHE", str(home / "cache"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    reached = [sys.base_prefix, sys.prefix, ROOT, tmp_path, _engine.socket, *filter(Path.exists, [rig])]
    engine = _engine.entered_by(*as_user(reached, tmp_path_factory.mktemp("stage")))
    yield engine
    assert sorted(models.rglob("*")) == before
    subprocess.run([*engine.enter, "rm", "-rf", home, "run", "results"], cwd=tmp_path, check=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skipped real test is a failure, unless the machine itself refuses."""
    report = yield
    if report.skipped and os.environ.get("CRASHLADDER_NO_SKIPS") and REFUSED not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"a real test may not be skipped here: {report.longrepr[2]}"
    return report
