"""Masking the names of the user and the machine."""

import socket

import pytest

from harness.base import privacy


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("vllm serve /opt/vllm/x", "vllm serve /opt/vllm/x"),
        ("tcp://vllm:29500 and me@vllm", "tcp://HOST:29500 and me@HOST"),
        ("node7:123:456 [0] NCCL INFO", "HOST:123:456 [0] NCCL INFO"),
        ("-I/srv/me/include /srv/meadow /home/vllm/.cache", "-I~/include /srv/meadow /home/vllm/.cache"),
        ("http://127.0.0.1:80 cublas==12.4.5.8", "http://127.0.0.1:80 cublas==12.4.5.8"),
    ],
)
def test_masking_leaves_ordinary_words_alone(monkeypatch, text, masked):
    monkeypatch.setenv("HOME", "/srv/me")
    monkeypatch.setattr(socket, "gethostname", lambda: "vllm")
    assert privacy.Mask(privacy.fingerprints()).text(text) == masked


def test_a_deep_home_folder_is_masked(monkeypatch):
    monkeypatch.setenv("HOME", home := "/net/a/b/c/d/e/f/g/h/me")
    assert privacy.masked_here(f"{home}/x") == "~/x"
