"""No token or key reaches a file or the terminal, even when the server prints it."""

from pathlib import Path

import pytest

import harness
from harness.base.redact import Redactor
from harness.runtime.log import Log
from tests.support import command

SECRETS = ("login-from-file", "key-in-a-flag", "secret-from-the-shell", "p4ss'w0rd-typed")


def test_a_whole_run_shows_no_secret(rig, monkeypatch, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text(SECRETS[0])
    monkeypatch.setenv("OUTER", SECRETS[2])
    env = {"MY_TOKEN": "${OUTER}", "MY_DB_PASSWORD": SECRETS[3]}
    monkeypatch.setenv("HF_PRINTED_BY_THE_SERVER", SECRETS[0])
    rig.write("prompt >= 120", server={"args": {"api-key": SECRETS[1]}}, env=env)

    runs = [command("run", rig.file, "--out", rig.out), command("check", rig.file), command("report", rig.out)]
    assert [done.returncode for done in runs] == [1, 0, 0], "the key was still sent to the server"
    assert rig.seen("boot")[0]["env"]["MY_TOKEN"] == SECRETS[2]
    shown = [done.stdout + done.stderr for done in runs] + [
        file.read_text(errors="replace") for file in rig.out.rglob("*.*")
    ]
    assert [secret for secret in (*SECRETS, "w0rd") if any(secret in text for text in shown)] == []

    for name, secret in zip(("API_KEY", "MY_TOKEN", "MY_DB_PASSWORD"), SECRETS[1:], strict=True):
        monkeypatch.setenv(name, secret)
    assert harness.load_scenario(rig.out / "scenario.yaml") == harness.load_scenario(rig.file)


def test_a_password_that_is_one_of_our_own_words_breaks_nothing(rig, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "failure")
    assert rig.find("prompt >= 120").confirmed


@pytest.mark.parametrize("name", ["MY_API_KEYS", "MY_KEY_2", "MY_PASS", "MY_TOKENS", "OTEL_EXPORTER_OTLP_HEADERS"])
def test_a_variable_with_a_secret_word_anywhere_in_its_name_is_masked(name):
    assert Redactor([(name, "abcdefgh")]).text("it is abcdefgh") == f"it is ${{{name}}}"


def test_a_secret_split_between_two_reads_is_masked():
    log = Log(Path("log"), Redactor([("HF_TOKEN", "abcdefgh")]))
    log.follow([b"token abcd", b"efgh here\nand abcdefgh"])
    log.close()
    assert Path("log").read_text() == "token ${HF_TOKEN} here\nand ${HF_TOKEN}\n"


@pytest.mark.parametrize(
    "text",
    [
        "hf_" + "Zq" * 17,
        "Authorization: Bearer ZqZqZqZq",
        "non-default args: {'api_key': ['Zq'], 'port': 1}",
        "vllm serve m --api-key Zq",
        "VLLM_API_KEY=Zq",
        "Authorization=Basic ZqZqZqZq",
        "https://user:Zq@mirror.invalid/simple",
    ],
)
def test_what_looks_like_a_secret_is_masked_unasked(text):
    assert "Zq" not in Redactor().text(text)


def test_settings_that_only_sound_like_secrets_are_left_alone():
    text = "max_tokens=131072 hf_token=None eos_token=<|im_end|> tokenizer=org/name"
    names = [("MAX_TOKENS", "131072"), ("eos_token", "<|im_end|>"), ("tokenizer", "org/name")]
    assert Redactor(names).text(text) == text
