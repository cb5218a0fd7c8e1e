"""What a run folder gives back is what the user gave, byte for byte."""

import json
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st

import harness
from harness.journal.journal import Journal, read_events
from harness.records import events
from harness.records.launch import Launch
from harness.report.repro import shell
from harness.runner.runner import redactor_for
from harness.runtime.machine.host import this_host
from harness.scenario import serve
from harness.scenario.load import as_data, escaped, masks_a_request, to_yaml

PIECES = [
    *("I forgot my password: please help", "api_key=YOUR_KEY", '{"token": "next", "key": "value"}', "Bearer bonds "),
    *(
        "postgres://user:password@db",
        "sk-learn-0-24-2-compatibility-notes ",
        "?page_token=abc123def&key=user_id ",
        "\\(a+b\\)",
        "x" * 190,
        "${HOME}",
        "$${A}",
    ),
    *(
        " ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        ":\xa0",
        "\\",
        "'",
        '"',
        "# ",
        ": ",
        "```\n",
        "1.10",
        "null",
        "\x85",
        "\x1b",
        "😀",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8", min_codepoint=1)), max_size=8).map(
    "".join
)


def loaded(data):
    Path("given.yaml").write_text(json.dumps(escaped(data)))
    return harness.load_scenario("given.yaml")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(prompt=TEXTS, key=TEXTS, value=TEXTS)
@example(prompt="x" * 185 + " \\(a+b\\) " * 9, key="<<", value='{"a": "' + "\\\\ " * 99 + '"}')
def test_prompts_flags_and_variables_come_back(prompt, key, value):
    # In the server's own settings, a value after a secret's name is a secret.
    value = "v" + re.sub("key|token|://", "", value)
    message = {"role": "tool", "content": prompt, key[:200] + "_": {"password": prompt, "key": prompt}}
    server = {"model": "m", "args": {"chat-template": value}, "env": {"SETTING": value}}
    scenario = loaded({"server": server, "request": {"messages": [message]}})
    assert (scenario.request.messages, scenario.server.env) == ([message], server["env"])

    redactor = redactor_for(scenario)
    Path("scenario.yaml").write_text(to_yaml(scenario, redactor))
    assert harness.load_scenario("scenario.yaml") == scenario
    assert not masks_a_request(scenario, redactor)

    Path("journal.jsonl").unlink(missing_ok=True)
    about = {"version": "1", "time": "2026-01-01T00:00:00+00:00", "host": this_host(), "runtime": "process"}
    with closing(Journal(Path(), redactor)) as journal:
        journal.append(events.Started(**about, scenario=as_data(scenario), axis=None, variants=[{}]))
    assert read_events(Path())[0].scenario == as_data(scenario)

    words = shell.joined(["printf", "%s\\0", *shell.portable(serve.flags(scenario.server), ())])
    assert subprocess.check_output(["bash", "-c", words]).decode().split("\0") == ["--chat-template", value, ""]


@pytest.mark.parametrize(
    ("server", "secret"),
    [
        ({"command": ["vllm", "serve", "--my-secret=s3cr3t-value"]}, "s3cr3t-value"),
        ({"command": ["vllm", "serve", "--my-secret", "word"]}, "word"),
        ({"env": {"HF_ENDPOINT": "https://hub.invalid/?a=1&token=s3cr3t-value"}}, "s3cr3t-value"),
        ({"env": {"PROXY": "http://me:word@proxy.invalid"}}, "word"),
        ({"env": {"ANY": "hf_" + "Zq" * 17}}, "hf_" + "Zq" * 17),
        ({"env": {"CACHE": "redis://:s3cr3t$value@cache.invalid"}}, "s3cr3t$value"),
        ({"command": ["bash", "-c", 'vllm serve --hf-token s3cr3t-value "$@"']}, "s3cr3t-value"),
        ({"env": {"EXTRA": "--seed 1 --api-key word"}}, "word"),
        ({"env": {"CONFIG": '{"a": 1, "api_key": "s3cr3t-value"}'}}, "s3cr3t-value"),
        ({"env": {"SENT": "Authorization: Basic c2VjcmV0OnZhbHVl"}}, "c2VjcmV0OnZhbHVl"),
        ({"args": {"api-key": 4711}}, "4711"),
        ({"args": {"api-key": 471147114711}}, "471147114711"),
    ],
)
def test_a_secret_in_the_launch_is_saved_as_a_variable(server, secret, monkeypatch):
    scenario = loaded({"server": {"model": "m"} | server})
    saved = to_yaml(scenario, redactor_for(scenario))
    assert secret not in saved + harness.check(scenario).model_dump_json()
    monkeypatch.setenv(saved.partition("${")[2].partition("}")[0], secret)
    Path("saved.yaml").write_text(saved)
    again = harness.load_scenario("saved.yaml").server
    assert Launch.of(again, "h", 1).command == Launch.of(scenario.server, "h", 1).command
    assert again.env == scenario.server.env


def test_two_secrets_with_one_name_get_two_variables():
    scenario = loaded({"server": {"model": "m", "args": {"api-key": ["first", "second"]}}})
    assert "--api-key '${API_KEY}' '${API_KEY_2}'" in str(harness.check(scenario).launches[0].command)
