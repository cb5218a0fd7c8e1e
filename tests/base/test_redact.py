"""Masking secrets in text."""

import pytest

from harness.base.redact import Redactor


@pytest.mark.parametrize("name", ["MY_API_KEYS", "MY_KEY_2", "MY_PASS", "MY_TOKENS", "OTEL_EXPORTER_OTLP_HEADERS"])
def test_a_variable_with_a_secret_word_anywhere_in_its_name_is_masked(name):
    assert Redactor([(name, "abcd3fgh")]).text("it is abcd3fgh") == f"it is ${{{name}}}"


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
        "GET /file?x=1&token=Zq HTTP/1.1",
        "https://bucket.invalid/a?X-Amz-Signature=0Zq0Zq0Zq",
        "--my-secret=Zq",
        "\u0130 DB_PASSWORD: Zq",
    ],
)
def test_what_looks_like_a_secret_is_masked_unasked(text):
    assert "Zq" not in Redactor().text(text)


def test_settings_that_only_sound_like_secrets_are_left_alone():
    text = "max_tokens=131072 hf_token=None eos_token=<|im_end|> tokenizer=org/name"
    names = [("MAX_TOKENS", "131072"), ("eos_token", "<|im_end|>"), ("tokenizer", "org/name")]
    assert Redactor(names).text(text) == text


def test_a_secret_that_is_an_ordinary_word_is_masked_only_next_to_its_name():
    redactor = Redactor([("DB_PASSWORD", "sunshine")])
    assert redactor.text("sunshine {'DB_PASSWORD': 'sunshine'}") == "sunshine {'DB_PASSWORD': '${DB_PASSWORD}'}"
    assert redactor.text("I forgot my password: please help") == "I forgot my password: please help"


@pytest.mark.parametrize(
    ("secret", "printed", "masked"),
    [
        ("correcthorse", "bad key correcthorse; Bearercorrecthorse", "bad key ${API_KEY}; Bearer${API_KEY}"),
        ("hunter", "hunter, but no hunters", "${API_KEY}, but no hunters"),
        ("123456", "pin 123456 of 91234567", "pin ${API_KEY} of 91234567"),
        ("8192", "got '8192', limit 8192", "got '${API_KEY}', limit 8192"),
        ("vllm", 'File "/lib/vllm/x.py"', 'File "/lib/vllm/x.py"'),
    ],
)
def test_a_weak_secret_is_masked_in_what_a_server_prints(secret, printed, masked):
    assert Redactor([("api-key", secret)]).output(printed) == masked


@pytest.mark.parametrize(
    "name", ["PGPASSWORD", "REDIS_PWD", "GITLAB_PAT", "secretKey", "AccountKey", "SENTRY_DSN", "SLACK_WEBHOOK_URL"]
)
def test_a_secrets_name_may_be_spelt_in_any_way(name):
    assert "abcd3fgh" not in Redactor([(name, "abcd3fgh")]).text("it is abcd3fgh")


def test_the_working_folder_is_no_password():
    assert Redactor([("PWD", "/srv/run1"), ("OLDPWD", "/srv/run1")]).output("/srv/run1") == "/srv/run1"


def test_a_token_is_masked_as_a_key_too():
    assert Redactor().data({"hf_" + "Zq" * 17: 1}) == {"***": 1}
