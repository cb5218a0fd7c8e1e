"""The user's login goes to the user's own Hub, and to no other."""

import subprocess
import sys

import pytest

from harness.runtime.docker.container_spec import ContainerSpec, ImageConfig
from harness.scenario.schema import Server
from tests.forked import command, main_with_a_new_hub_client
from tests.hub import serving

LOGIN = "the-users-own-login"


@pytest.fixture(params=["file", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def _logged_in(request, tmp_path, monkeypatch):
    if request.param == "file":
        (tmp_path / "hf").mkdir()
        (tmp_path / "hf" / "token").write_text(LOGIN)
    else:
        monkeypatch.setenv(request.param, LOGIN)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    with serving() as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


def token_of_the_server(rig, **env):
    """Check and run a scenario. Return the token that Hugging Face's library finds in the server's environment."""
    file = rig.write(server={"model": "org/target"}, env=env, ladder=None)
    assert [command(verb, file, program=main_with_a_new_hub_client).returncode for verb in ("check", "run")] == [0, 0]
    ask = [sys.executable, "-c", "import huggingface_hub; print(huggingface_hub.get_token())"]
    return subprocess.run(
        ask, env=rig.seen("boot")[0]["env"], capture_output=True, text=True, check=True
    ).stdout.strip()


@pytest.mark.usefixtures("_logged_in")
@pytest.mark.processes
def test_a_scenarios_own_hub_gets_no_login(rig, hub):
    assert token_of_the_server(rig, HF_ENDPOINT=hub.url) == "None"
    assert hub.tokens == {None}


@pytest.mark.usefixtures("_logged_in")
@pytest.mark.processes
def test_the_users_hub_gets_it(rig, hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    assert token_of_the_server(rig, HF_ENDPOINT=hub.url) == LOGIN
    assert f"Bearer {LOGIN}" in hub.tokens


@pytest.mark.processes
def test_it_can_be_passed_on_by_name(rig, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", LOGIN)
    assert token_of_the_server(rig, HF_ENDPOINT=hub.url, HF_TOKEN="${HF_TOKEN}") == LOGIN
    assert f"Bearer {LOGIN}" in hub.tokens


OTHER = {"HF_ENDPOINT": "https://other.invalid"}


@pytest.mark.parametrize(
    ("settings", "of_image", "token"),
    [
        ({}, {}, LOGIN),
        ({"env": OTHER}, {}, ""),
        ({}, OTHER, ""),
        ({"command": ["env", "HF_ENDPOINT=https://other.invalid", "vllm", "serve"]}, {}, ""),
    ],
)
def test_a_container_gets_it_only_for_the_users_hub(monkeypatch, settings, of_image, token):
    monkeypatch.setenv("HF_TOKEN", LOGIN)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    server = Server(model="org/target", image="some/image", **settings)
    env = ContainerSpec(server, ImageConfig("sha256:1", env=of_image), 8123, False).options()["environment"]
    assert (env["HF_TOKEN"], env.get("HF_TOKEN_PATH")) == (token, None if token else "/dev/null")
