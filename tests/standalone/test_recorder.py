"""The recorder keeps what a replay needs, within its bounds, and never costs a request."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.base.credentials import is_secret
from harness.importer.recording import files
from harness.standalone import recorder
from tests.recording import FOLDER, USAGE, recorded_text
from tests.support import command

MINUTE, DAY = 60, 24 * 3600


def starts():
    return files.read(FOLDER)[0]


def prompts():
    return [request.read()["body"]["prompt"] for start in starts() for request in start.requests]


def endings():
    return [json.loads(line) for line in recorded_text().splitlines() if '"end"' in line]


def assert_passes_through(production, body=b'{"prompt": "a"}'):
    exchange = production.serve([body[:5], body[5:]])
    assert b"".join(message["body"] for message in exchange.got) == body
    assert (exchange.sent[0]["status"], exchange.sent[1]["body"]) == (200, USAGE)


def test_the_printed_file_needs_only_the_standard_library():
    Path("recorder.py").write_text(command("recorder").stdout)
    done = subprocess.run([sys.executable, "-S", "-E", "-c", "import recorder; recorder.Recorder(None)"], check=False)
    assert (done.returncode, Path("recorder.py").read_text()) == (0, Path(recorder.__file__).read_text())


def test_a_request_is_on_disk_before_it_is_answered_however_its_json_is_laid_out(production):
    body = json.dumps({"prompt": "é\n\t\u2028"}, indent="\t", ensure_ascii=False).encode()
    production.start().begin([body[:16], body[16:]])
    assert prompts() == ["é\n\t\u2028"]


def test_an_ending_has_the_status_the_token_counts_and_any_hang_up(production):
    production.start().serve({"prompt": "a"})
    production.begin({"prompt": "b"}).answer(200, [b"data: {}", b'data: {"error": {"code": 500}}', b"data: [DONE]"])
    production.begin({"prompt": "c"}).answer(200, [b'data: {"error": {"code": 400}}', b"data: [DONE]"])
    production.begin({"prompt": "d"}).hang_up()
    seen = [(each["status"], each["failed"], bool(each["hung_up"])) for each in endings()]
    assert seen == [(200, False, False), (500, True, False), (400, False, False), (0, False, True)]
    assert (endings()[0]["prompt_tokens"], endings()[0]["output_tokens"]) == (7, 3)


@pytest.mark.parametrize("scope", [{"method": "GET"}, {"path": "/v1/load_lora_adapter"}, {"path": "/tokenize"}])
def test_a_request_that_does_not_run_the_model_is_passed_on_and_not_kept(production, scope):
    assert production.start().serve({"prompt": "private"}, **scope).sent[0]["status"] == 200
    assert "private" not in recorded_text()


def test_no_header_credential_or_reply_is_kept_and_only_the_owner_can_read(production, monkeypatch):
    for name in ("VLLM_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "NCCL_PLUGIN_TOKEN", "TEAM"):
        monkeypatch.setenv(name, "swordfish")
    monkeypatch.setenv("VLLM_STORE", "redis://me:swordfish@store")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    Path("c.yaml").write_text("api-key:\n- swordfish\nmax-num-seqs: 4\nhf_token: swordfish\n")
    flags = [
        "--api-key",
        "swordfish",
        "swordfish2",
        "--api_k=swordfish",
        "--hf-token",
        "swordfish",
        "--config",
        "c.yaml",
    ]
    flags += ["--kv-transfer-config", '{"extra": {"secretKey": "swordfish"}}', "--max-num-batched-tokens", "64"]
    earlier = os.umask(0)
    try:
        exchange = production.start("tiny/model", *flags).begin(
            {"prompt": "a"}, headers=[(b"authorization", b"Bearer swordfish")], query_string=b"key=swordfish"
        )
    finally:
        os.umask(earlier)
    exchange.answer(200, [b"swordfish"])
    (start,) = starts()
    assert "swordfish" not in recorded_text()
    assert start.header.arguments[2:6] == ["--config", "c.yaml", "--max-num-batched-tokens", "64"]
    assert (start.header.config, start.header.variables["VLLM_USE_V2_MODEL_RUNNER"]) == ("max-num-seqs: 4\n", "1")
    assert {stat.S_IMODE(each.stat().st_mode) for each in [FOLDER, *FOLDER.rglob("*")]} == {0o700, 0o600}


def test_a_value_that_only_ends_like_the_name_of_a_credential_is_kept(production):
    words = ["org/monkey", "--served-model-name", "bypass", "--max-num-batched-tokens", "64", "--tokenizer", "author"]
    words += ["--long-prefill-token-threshold", "2048000", "-cc", '{"pass_config": {"fuse_norm_quant": true}}']
    words += ["--hf-overrides", '{"num_key_value_heads": 2, "eos_token": "<|end|>"}', "--enable-prompt-tokens-details"]
    production.start(*words).serve({"prompt": "a"})
    assert starts()[0].header.arguments[1:-2] == words


@pytest.mark.parametrize(
    ("folder", "cause"), [("", "CRASHLADDER_RECORD_DIR is not set"), ("/dev/null/below", "Not a directory")]
)
def test_a_missing_disk_costs_one_line_in_the_log(production, monkeypatch, caplog, folder, cause):
    monkeypatch.setenv("CRASHLADDER_RECORD_DIR", folder)
    production.start()
    for _ in range(3):
        assert_passes_through(production)
        production.wait(2 * MINUTE)
    assert [message.endswith(cause) for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("folder", "kind"),
    [("our share/a", "nfs4"), ("link/a", "nfs4"), ("bucket", "fuse.s3fs"), ("our share/local/a", ""), ("buckets", "")],
)
def test_a_network_disk_is_never_written_to(production, monkeypatch, caplog, folder, kind):
    mounts = {"": "ext4", "our\\040share": "nfs4", "our\\040share/local": "xfs", "bucket": "fuse.s3fs"}
    Path("mounts").write_text("".join(f"a {Path.cwd() / place} {each} rw 0 0\n" for place, each in mounts.items()))
    Path("link").symlink_to("our share")
    monkeypatch.setattr(recorder, "_MOUNTS", Path("mounts"))
    monkeypatch.setenv("CRASHLADDER_RECORD_DIR", folder)
    assert_passes_through(production.start())
    production.wait(2 * MINUTE)
    assert Path(folder).exists() == (not kind)
    assert [f"is on {kind}, which could hold the server up" in each for each in caplog.messages] == [True] * bool(kind)


@pytest.mark.parametrize("has_some_room", [False, True])
def test_after_a_full_disk_it_goes_on_and_counts_what_was_lost(production, monkeypatch, caplog, has_some_room):
    write = os.write

    def full(descriptor, data):
        if has_some_room:
            return write(descriptor, data[:9])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    production.start().serve({"prompt": "before"})
    with monkeypatch.context() as patched:
        patched.setattr(os, "write", full)
        assert_passes_through(production)
        production.wait(3 * MINUTE)
    production.wait(2 * MINUTE)
    production.serve({"prompt": "after"})
    assert (prompts(), len(caplog.messages), starts()[0].lost > 0) == (["before", "after"], 1, True)


def test_it_goes_on_after_its_folder_has_been_deleted(production):
    production.start().serve({"prompt": "before"})
    production.wait(2 * MINUTE)
    shutil.rmtree(FOLDER)
    production.wait(MINUTE + 1)
    production.begin({"prompt": "after"})
    assert prompts() == ["after"]


def test_a_slow_disk_is_left_alone_for_a_while(production, monkeypatch, caplog):
    writes = []

    def slow(descriptor, data):
        production.now += 1
        writes.append(data)
        return len(data)

    production.start().serve({"prompt": "a"})
    monkeypatch.setattr(os, "write", slow)
    for _ in range(20):
        assert_passes_through(production)
    assert (len(writes), "the disk is slow" in caplog.text) == (1, True)


def test_a_huge_body_is_served_and_left_out(production, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "LARGEST_BODY", 100)
    production.start()
    for _ in range(2):
        assert_passes_through(production, json.dumps({"prompt": "private" * 100}).encode())
    assert ("private" in recorded_text(), len(endings()), len(caplog.messages)) == (False, 2, 1)


@pytest.mark.parametrize("part", ["_Request.as_line", "_Request.ending", "_Files.tidy", "_Files.write", "_launch"])
def test_its_own_bug_costs_one_line_that_quotes_no_request(production, monkeypatch, caplog, part):
    def broken(*arguments, **options):
        raise ValueError("private")

    production.start()
    with monkeypatch.context() as patched:
        patched.setattr(f"{recorder.__name__}.{part}", broken)
        for _ in range(3):
            assert_passes_through(production)
            production.wait(2 * MINUTE)
    assert [message.endswith("it has a bug (ValueError)") for message in caplog.messages] == [True]


def test_an_idle_server_deletes_a_request_after_ten_to_twelve_minutes(production):
    production.start().serve({"prompt": "private"})
    production.wait(10 * MINUTE - 1)
    assert prompts() == ["private"]
    production.wait(2 * MINUTE + 2)
    assert "private" not in recorded_text()


def test_a_request_is_kept_for_as_long_as_it_is_in_flight(production):
    long = production.start().begin({"prompt": "long"})
    for _ in range(30):
        production.serve({"prompt": "short"})
        production.wait(MINUTE)
        assert prompts()[0] == "long"
    long.answer()
    production.wait(12 * MINUTE + 1)
    assert prompts() == []


@pytest.mark.parametrize("ending", ["error", "hang-up"])
def test_a_server_that_serves_no_more_keeps_what_led_up_to_that_for_a_week(production, ending):
    production.start().serve({"prompt": "before"})
    last = production.begin({"prompt": "last"})
    last.answer(500) if ending == "error" else last.hang_up()
    production.begin({"prompt": "refused"}).answer(400)
    production.wait(60 * MINUTE)
    assert prompts() == ["before", "last", "refused"]
    production.now += 7 * DAY
    production.wait(MINUTE)
    assert prompts() == []


def test_the_bytes_are_bounded_and_the_newest_are_kept(production, monkeypatch):
    monkeypatch.setattr(recorder, "KEPT_BYTES", 160_000)
    production.start().begin({"prompt": "in flight"})
    for number in range(600):
        production.serve({"prompt": f"{number:01000}"})
    first, *others = prompts()
    assert (first, list(map(int, others))) == ("in flight", list(range(600 - len(others), 600)))
    assert 120_000 < len(recorded_text()) < 180_000


def test_a_stopped_servers_files_go_after_a_week_and_nothing_else_does(production):
    production.start().begin({"prompt": "killer"})
    (FOLDER / "mine").mkdir()
    (FOLDER / "mine/notes.jsonl").touch()
    production.start().serve({"prompt": "a"})
    production.wait(60 * MINUTE)
    assert prompts() == ["killer"]
    production.now += 7 * DAY
    production.wait(MINUTE)
    assert (prompts(), (FOLDER / "mine/notes.jsonl").exists()) == ([], True)


def test_a_crash_loop_does_not_fill_the_disk(production, monkeypatch):
    monkeypatch.setattr(recorder, "KEPT_OF_STOPPED_BYTES", 50_000)
    for number in range(12):
        production.start().begin({"prompt": f"{number:20000}"})
        for file in recorder._folder().iterdir():
            os.utime(file, (production.now, production.now))
    assert [int(prompt.strip()) for prompt in prompts()] == [8, 9, 10, 11]


@pytest.mark.parametrize(
    "name",
    [
        "API_KEY_2",
        "API_KEY_OLD",
        "SECRET_VALUE",
        "REDIS_PWD",
        "GITHUB_PAT",
        "SENTRY_DSN",
        "SSL_PASSPHRASE",
        "TOKEN_OF_CI",
        "WEBHOOK_URL",
        "AUTH_BASIC",
        "CREDENTIALS",
        "SECRETS",
        "PASSWD",
        "X_COOKIES",
        "CONNECTION_STRING",
        "AUTHORIZATION",
        "APIKEY",
    ],
)
def test_what_crashladder_takes_for_a_secret_is_withheld_in_every_form(production, monkeypatch, name):
    assert is_secret(f"VLLM_{name}", "swordfish")
    monkeypatch.setenv(f"VLLM_{name}", "swordfish")
    monkeypatch.setenv("VLLM_UPSTREAM", "sk-swordfish" + "1" * 20)
    flag = "my-" + name.lower().replace("_", "-")
    Path("c.yaml").write_text(f"seed: 1\n# {flag}: swordfish\n{flag}: swordfish\n")
    nested = json.dumps({"extra": {f"my_{name.lower()}": "swordfish"}})
    flags = [f"--{flag}", "swordfish", f"--{flag}=swordfish", "--additional-config", nested, "--config", "c.yaml"]
    production.start("tiny/model", *flags).serve({"prompt": "a"})
    assert ("swordfish" in recorded_text(), starts()[0].header.config) == (False, "seed: 1\n")


def test_on_a_disk_that_stays_full_the_text_is_still_deleted_and_no_files_pile_up(production, monkeypatch):
    production.start().begin({"prompt": "of a stopped server"})
    production.start().serve({"prompt": "private"})
    production.begin({"prompt": "private, and in flight"})
    monkeypatch.setattr(os, "write", lambda descriptor, data: 0)
    production.wait(15 * MINUTE)
    assert prompts() == ["of a stopped server"]
    production.now += 7 * DAY
    production.wait(3 * MINUTE)
    assert (recorded_text(), len(list(FOLDER.glob("*/*")))) == ("", 1)


def test_a_replay_in_a_running_servers_folder_goes_after_a_week(production):
    production.start().serve({"prompt": "private"})
    harness.import_launch(*FOLDER.iterdir())
    production.wait(60 * MINUTE)
    assert "private" in recorded_text()
    production.now += 7 * DAY
    production.wait(MINUTE)
    assert "private" not in recorded_text()
