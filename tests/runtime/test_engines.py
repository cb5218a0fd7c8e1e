"""Docker 29, Podman and rootless Docker, as mocks of their replies."""

import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness
from harness.base.errors import UntestableError
from harness.runner.site import load_site
from harness.runtime.cluster import sameness
from harness.runtime.cluster.roster import candidates
from harness.runtime.docker.container_spec import ContainerSpec, ImageConfig
from harness.runtime.docker.runtime import DockerRuntime
from harness.scenario.schema import Server
from harness.standalone.supervisor.containers import describe_image
from tests import docker29
from tests.forked import command

ID, COMMIT = "sha256:" + "a" * 64, "c0ffee" + "1" * 34
IMAGE = {"Id": ID, "RepoTags": ["me/my-vllm:latest"], "Config": {"User": ""}, "RootFS": {"Layers": ["sha256:1"]}}
DENIED = (404, {"message": "pull access denied for my-vllm, repository does not exist or may require 'docker login'"})
# The `docker` of two nodes. The head has the image. The other must pull it, which it cannot do by an id.
CLIENT = """#!/bin/bash
name=${{*: -1}}
[ "$1" = pull ] && {{ [[ $name = *@* ]] && echo "$name" >{folder}/pulled; exit; }}
[[ $* = *--format* ]] && {{ echo 'map has no entry for key "User"' >&2; exit 1; }}
[ -e {folder}/is-head ] || [ "$name" = "$(cat {folder}/pulled)" ] || exit 1
echo '{reply}'
"""


@pytest.fixture
def engine(monkeypatch):
    with ExitStack() as stack:

        def start(replies):
            asked, folder = [], stack.enter_context(tempfile.TemporaryDirectory())
            monkeypatch.setenv("DOCKER_HOST", stack.enter_context(docker29.answering(f"{folder}/s", replies, asked)))
            return asked

        yield start


@pytest.mark.parametrize(
    ("image", "pull", "is_used"),
    [
        (docker29.as_in_29("images", IMAGE), DENIED, True),
        (docker29.as_in_29("images", IMAGE | {"RepoTags": ["my-vllm:latest"]}), (500, {}), True),
        (docker29.as_in_29("images", IMAGE) | {"Identity": {"Build": [{"Ref": "x"}]}}, (500, {}), True),
        (docker29.as_in_29("images", IMAGE), (500, {"message": "dial tcp: i/o timeout"}), False),
        (docker29.as_in_29("images", IMAGE) | {"Identity": {"Pull": [{"Repository": "x"}]}}, DENIED, False),
        (IMAGE | {"RepoDigests": ["my-vllm@sha256:" + "b" * 64]}, DENIED, False),
    ],
)
def test_a_night_takes_an_image_that_was_built_here_and_no_stale_one(engine, image, pull, is_used):
    engine({"GET /images/": (200, image), "POST /images/create": pull})
    if is_used:
        assert DockerRuntime({}).pin_image("my-vllm", None, print, refresh=True, here=True) == ID
    else:
        with pytest.raises(UntestableError, match="may be stale"):
            DockerRuntime({}).pin_image("my-vllm", None, print, refresh=True, here=True)


def test_another_node_pulls_by_the_registrys_digest_an_image_that_names_no_user(nodes, tmp_path, monkeypatch):
    digest = "vllm/vllm-openai@sha256:" + "b" * 64
    reply = json.dumps([docker29.as_in_29("images", IMAGE | {"RepoDigests": [digest]})])
    (client := tmp_path / "bin/docker").parent.mkdir()
    client.write_text(CLIENT.format(folder=tmp_path, reply=reply))
    client.chmod(0o755)
    monkeypatch.setenv("PATH", f"{client.parent}:{os.environ['PATH']}")
    head, other = (each.reach() for each in candidates(load_site().nodes, None, 2))
    Path("is-head").touch()
    asked_head = head.host.call(describe_image, [ID])
    Path("is-head").unlink()
    head = SimpleNamespace(host=SimpleNamespace(call=lambda *arguments, seconds: asked_head))
    assert sameness.same_image(head, other, ID) == (ID, "")
    assert Path("pulled").read_text() == f"{digest}\n"


PODMAN = {"GET /version": (200, {"ApiVersion": "1.41", "Components": [{"Name": "Podman Engine"}]})}


@pytest.mark.parametrize(
    ("replies", "info", "container", "said"),
    [
        (PODMAN, {"ServerVersion": "5.8.2"}, {"gpus": "all"}, "Podman 5.8.2 ignores Docker's request for GPUs"),
        ({}, {"SecurityOptions": ["name=rootless"]}, {"network_mode": "host"}, "cannot share this host's network"),
        ({}, {"SecurityOptions": ["name=rootless"], "ServerVersion": "29.5.0"}, {"network_mode": "host"}, None),
        ({}, {"SecurityOptions": ["name=rootless"]}, {}, None),
    ],
)
def test_an_engine_that_cannot_run_a_server_says_so_before_any_pull(engine, replies, info, container, said):
    info = {"ServerVersion": docker29.VERSION, "DockerRootDir": "/"} | info
    asked = engine(replies | {"GET /info": (200, info), "GET /containers/json": (200, [])})
    Path("s.yaml").write_text(json.dumps({"server": {"image": "v", "model": "org/m", "container": container}}))
    result = harness.run(harness.load_scenario("s.yaml"))
    pulled = any(each.startswith("POST /images") for each in asked)
    assert ((said or "could not pull") in result.findings[0].reason, pulled) == (True, not said)
    doctor = command("doctor", "s.yaml")
    assert not said or (doctor.returncode, said in " ".join(doctor.stdout.split())) == (1, True)


@pytest.mark.parametrize(
    ("config", "commit"),
    [
        ({"Labels": {"ai.vllm.build.commit": COMMIT}}, COMMIT),
        ({"Env": [f"VLLM_BUILD_COMMIT={COMMIT}"]}, COMMIT),
        ({"Labels": {"org.opencontainers.image.revision": COMMIT}}, COMMIT),
        ({"Labels": {"org.opencontainers.image.revision": COMMIT, "org.opencontainers.image.source": "x/y"}}, None),
        ({"Labels": {"ai.vllm.build.commit": "unknown"}}, None),
    ],
)
def test_an_images_commit_is_read_from_its_label(config, commit):
    assert ImageConfig.of(IMAGE | {"Config": config}).commit == commit


@pytest.mark.parametrize(("env", "value"), [({}, None), ({"VLLM_GPU_SYNC_CHECK": "error"}, "error")])
def test_the_check_of_gpu_syncs_in_an_image_of_vllms_ci_is_off_unless_it_is_asked_for(env, value):
    image = ImageConfig(id=ID, env={"VLLM_GPU_SYNC_CHECK": "error"})
    spec = ContainerSpec(Server(model="org/m", image="ci", env=env), image, 8000, has_gpu=False)
    assert [each["VLLM_GPU_SYNC_CHECK"] for each in (spec.options()["environment"], spec.launch().env)] == [value] * 2
