"""No token or key reaches a file or the terminal, even when the server prints it."""

import pytest

import harness
from tests.forked import command, main_with_a_new_hub_client
from tests.support import AT_120

SECRETS = ("login-from-file", "key-in-a-flag", "secret-from-the-shell", "p4ss'w0rd-typed")


@pytest.mark.processes
def test_a_whole_run_shows_no_secret(rig, monkeypatch, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text(SECRETS[0])
    monkeypatch.setenv("OUTER", SECRETS[2])
    env = {"MY_TOKEN": "${OUTER}", "MY_DB_PASSWORD": SECRETS[3]}
    monkeypatch.setenv("HF_PRINTED_BY_THE_SERVER", SECRETS[0])
    rig.write("prompt >= 120", server={"args": {"api-key": SECRETS[1]}}, env=env, ladder=AT_120)

    commands = [("run", rig.file, "--out", rig.out), ("check", rig.file), ("report", rig.out)]
    runs = [command(*words, program=main_with_a_new_hub_client) for words in commands]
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
    for number, word in enumerate(("failure", "process", "prompt_tokens", "python", "python-exception", "127.0.0.1")):
        monkeypatch.setenv(f"DB{number}_PASSWORD", word)
    assert rig.find("prompt >= 120", ladder=AT_120).confirmed
    assert not any("_PASSWORD}" in (rig.out / name).read_text() for name in ("journal.jsonl", "repro.sh", "report.md"))


def test_a_prompt_about_passwords_is_saved_whole_and_still_fails(rig):
    messages = [{"role": "user", "content": "I forgot my password: please help"}]
    rig.run("'please' in body['messages'][0]['content']", request={"messages": messages}, ladder=None)
    assert harness.verify(rig.out).proofs[0].ruling == "still-fails"
    assert rig.repro().returncode == 1


def test_a_request_with_a_masked_secret_gets_no_ruling(rig):
    token = "hf_" + "Zq" * 17
    messages = [{"role": "user", "content": f"use {token}"}]
    rig.run("'Zq' in body['messages'][0]['content']", request={"messages": messages}, ladder=None)
    assert not any(token in file.read_text(errors="replace") for file in rig.out.rglob("*.*"))
    boots, verified, repeated = len(rig.seen("boot")), harness.verify(rig.out), rig.repro()
    assert (verified.exit_status, verified.proofs[0].ruling, repeated.returncode) == (125, "not-tested", 125)
    assert "was masked" in verified.proofs[0].reason
    assert "was masked" in repeated.stdout
    assert len(rig.seen("boot")) == boots
    assert all("was masked" in (rig.out / name).read_text() for name in ("scenario.yaml", "report.md"))
    assert (
        "a mask where it had a secret" in command("run", rig.out / "scenario.yaml", "--out", rig.out, "--resume").stderr
    )
