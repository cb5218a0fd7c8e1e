import pytest
from hypothesis import settings

from tests.real.engine import REFUSED
from tests.support import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _apart_from_the_user(request, tmp_path, monkeypatch):
    """No test reaches the Hub, the user's login, or a Docker engine that it did not start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # it may have read the variable already
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine.sock")
    for name in ("HF_TOKEN", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("CRASHLADDER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    assert rig.leftovers() == []


def pytest_terminal_summary(terminalreporter):
    reasons = {str(report.longrepr[2]) for report in terminalreporter.stats.get("skipped", ())}
    for reason in reasons:
        if REFUSED in reason:
            terminalreporter.write_line(reason[reason.index(REFUSED) :])
