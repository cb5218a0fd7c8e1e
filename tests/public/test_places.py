"""Hiding addresses, host names and home folders."""

import os
import socket

import pytest

from harness.public.door import Door
from harness.public.files import with_short_home


def posted(text):
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # it has the text, which would then be a value of the shell
    return with_short_home(Door({}).text(text))


@pytest.fixture(autouse=True)
def _this_host(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/me")
    monkeypatch.setattr(socket, "gethostname", lambda: "vllm")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("tcp://vllm:29500 and me@vllm", "tcp://HOST:29500 and me@HOST"),
        ("node7:123:456 [0] NCCL INFO", "HOST:123:456 [0] NCCL INFO"),
        ("-I/srv/me/include /srv/meadow /home/vllm/.cache", "-I~/include /srv/meadow /home/vllm/.cache"),
        ("input_value='/s...v/me/models/x'", "input_value='/s...~/models/x'"),
        ("/home/ada/models and /Users/ada", "~/models and ~"),
        ("peer 8.8.4.4:53, 192.168.1.20 and 100.64.0.9.", "peer HOST:53, HOST and HOST."),
        ("[fd00:1::7]:4000 fe80::1%eth0 2001:db8:0:1:2:3:4:5", "[HOST]:4000 HOST%eth0 HOST"),
        ("64:ff9b::a00:1 node-10.0.0.7", "HOST node-HOST"),
        ("heron:6379 GPU-X1:29500 api.acme.co", "HOST:6379 HOST:29500 HOST"),
        ("::ffff:10.1.2.3", "::ffff:HOST"),
        ("https://models.acme.io/team/x?key=1 failed", "https://HOST/... failed"),
        ("HTTPConnectionPool(host='store7', port=80)", "HTTPConnectionPool(host='HOST', port=80)"),
        ("ray-head.team.svc.cluster.local:6379 ip-10-0-3-4", "HOST:6379 HOST"),
        ("mail ada@acme.com", "mail USER@HOST"),
        ("/tmp/torchinductor_ada/x.py", "/tmp/torchinductor_USER/x.py"),
    ],
)
def test_a_place_is_hidden(text, masked):
    assert posted(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve /opt/vllm/x",
        "http://127.0.0.1:80 http://0.0.0.0:8000 [::1]:80 localhost:8000",
        "cublas==12.4.5.8 and version 12.4.5.8",
        "0.10.1.1 rocm/vllm:rocm6.4.1_vllm_0.10.0.1 /opt/cudnn-9.10.2.21/lib",
        "run(host=args.host) if config.local: on node model.layers.0.self_attn size:1024",
        "c10::cuda::add x[1::2] 03:04:05 cuda:1 core.py:1234",
        "https://docs.vllm.ai/en/latest https://github.com/vllm-project/vllm/issues/57941",
        "self.io and torch.distributed.net",
    ],
)
def test_what_only_looks_like_a_place_stays(text):
    assert posted(text) == text


def test_a_deep_home_folder_is_hidden_though_the_shell_has_a_part_of_its_path(monkeypatch):
    monkeypatch.setenv("HOME", home := "/net/lab-42x7k9/b/c/d/e/f/g/h/me")
    monkeypatch.setenv("ACCOUNT", "lab-42x7k9")
    assert posted(f"{home}/x of lab-42x7k9") == "~/x of ***"
